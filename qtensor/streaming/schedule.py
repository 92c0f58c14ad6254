"""Dividing a model into steps, each of which is read, run and written on its own."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..models.meta_model import MetaModel
from .dataflow import Dataflow
from .units import NotStreamableError, Unit


class ExpertGrouping(NamedTuple):
    """A module of experts whose stacks are held a group of experts at a time."""

    module: str
    stacks: list[str]  # the keys of its 3-D weights
    groups: list[range]
    copies: int  # of each token, in a call of the module


class Step(NamedTuple):
    """One block, or several units that cannot be parted.

    Attributes:
        name: The name of its first unit.
        is_block: Whether a block is among its units.
        reads: The keys of the tensors that it needs.
        writes: Those of them that it writes to the output. Each tensor belongs to one step.
        calls: The numbers of the calls that it runs. It is empty for units that text does not reach.
        needs: The earlier calls whose results those depend on.
        grouping: Its experts, if they are too large to be held at once.
    """

    name: str
    is_block: bool
    reads: list[str]
    writes: list[str]
    calls: range = range(0)
    needs: frozenset[int] = frozenset()
    grouping: ExpertGrouping | None = None


class Schedule(NamedTuple):
    steps: list[Step]
    units: list[Unit]
    calls: list[str]  # the unit of each call
    resident: list[str]  # the keys of the tensors that every call may need
    entry: str = ""  # the module that is called with a batch

    def needed_after(self, number: int) -> set[int]:
        """The calls whose results the steps after this one need."""
        return set().union(*(step.needs for step in self.steps[number + 1 :]))


def make_schedule(
    meta_model: MetaModel,
    units: Sequence[Unit],
    dataflow: Dataflow | None,
    quantized: Mapping[str, Collection[str]],
    together: Iterable[Collection[str]],
) -> Schedule:
    """Make the smallest steps that the model allows.

    Args:
        meta_model: The model.
        units: Its units.
        dataflow: How they run, or None if the model is not to be run.
        quantized: The names of each weight that is to be quantized as its layers know it, by its key.
        together: Groups of tensors' names. One step writes all of a group.
    """
    members = _members(meta_model, units)
    calls = dataflow.calls if dataflow else []
    called = {call.unit for call in calls}
    # A slot is a call, or a unit that is never called. The name "" holds the tensors that are in no unit.
    slots = [call.unit for call in calls] + [name for name in members if name not in called]
    reads = [dict.fromkeys(meta_model.keys[name] for name in members[unit]) for unit in slots]
    for number, call in enumerate(calls):
        reads[number] |= dict.fromkeys(sorted(meta_model.keys[name] for name in call.weights))

    homes: dict[str, list[int]] = {}  # by key: the slots that must be in the step that writes it
    for number, read in enumerate(reads):
        for key in read:
            homes.setdefault(key, [number])
    for key, names in quantized.items():  # not the lookups in a tied embedding, which see float weights
        users = [number for number, call in enumerate(calls) if key in reads[number] and _runs(call.unit, names)]
        homes[key] = users or homes[key]
    groups = [[meta_model.keys[name] for name in group] for group in together]
    if not calls:  # when nothing runs, a tensor can move to any slot
        for group in groups:
            home = homes[group[-1]]
            homes |= dict.fromkeys(group, home)
            reads[home[0]] |= dict.fromkeys(group)
    joined = _joined([*homes.values(), *([number for key in group for number in homes[key]] for group in groups)])

    steps = []
    blocks = {unit.name for unit in units if unit.is_block}
    starts = [number for number in range(len(slots)) if number not in joined]
    for start, stop in itertools.pairwise([*starts, len(slots)]):
        keys = list(dict.fromkeys(key for read in reads[start:stop] for key in read))
        writes = [key for key in keys if start <= homes[key][0] < stop]
        own = range(start, min(stop, len(calls)))
        needs = set[int]().union(*(calls[number].needs for number in own))
        if dataflow and own and own.stop == len(calls):
            needs |= dataflow.outside.needs
        if own or writes:
            is_block = not blocks.isdisjoint(slots[start:stop])
            earlier = frozenset(number for number in needs if number < start)
            steps.append(Step(slots[start] or writes[0], is_block, keys if own else writes, writes, own, earlier))
    resident = _resident(meta_model, dataflow, quantized) if dataflow else []
    return Schedule(steps, list(units), slots[: len(calls)], resident, dataflow.entry if dataflow else "")


def _members(meta_model: MetaModel, units: Sequence[Unit]) -> dict[str, list[str]]:
    """The names of each unit's tensors."""
    members: dict[str, list[str]] = {unit.name: [] for unit in units} | {"": []}
    for name in meta_model.keys:
        prefixes = itertools.accumulate(name.split("."), "{}.{}".format)
        members[next((prefix for prefix in prefixes if prefix in members), "")].append(name)
    return members


def _runs(unit: str, names: Collection[str]) -> bool:
    return any(name.startswith(f"{unit}.") for name in names)


def _joined(groups: Iterable[Sequence[int]]) -> set[int]:
    """The slots that must be in the same step as the slot before."""
    return {number for group in groups for number in range(min(group) + 1, max(group) + 1)}


def _resident(meta_model: MetaModel, dataflow: Dataflow, quantized: Mapping[str, Collection[str]]) -> list[str]:
    """The parameters that the model reads outside its units, and all stored buffers, whose uses are not traced."""
    read = {meta_model.keys[name] for name in dataflow.outside.weights}
    for key in sorted(read & quantized.keys()):
        if not any(_runs(call.unit, quantized[key]) for call in dataflow.calls):
            raise NotStreamableError(f"its forward uses {key} without calling the block that holds it")
    parameters = {name for name, _ in meta_model.model.named_parameters()}
    return [key for key in meta_model.specs if key in read or key not in parameters]
