"""Bringing `extra` back whole, into the caller's own dict and objects."""

import contextlib
import functools
import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils import data

from ...kernels.commands import Command
from .. import pickles
from ..async_save.conflicts import some
from ..async_save.layout import expand_stateful, is_stateful
from ..async_save.rank_files import rank_and_world_size
from ..buffer.tensor_metadata import StateKey, fqn
from .sections import Sections
from .stored import StoredCheckpoint, is_empty, outline_of

Entries = dict[Any, tuple[str, Any]]  # by each top-level key of `extra`: DCP's name for it, and its outline

_GENERATORS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState
_OTHER_RANKS_REMEDY = "Use as many ranks, or leave that out of extra and set it yourself"


class ExtraLoad:
    """The load of `extra`. The constructor reads all of it, and changes nothing."""

    def __init__(self, stored: StoredCheckpoint, sections: Sections, extra: dict[Any, Any] | Stateful) -> None:
        self._stored = stored
        self._commands: list[Command] = []
        self._objects: list[tuple[str, Stateful, Any]] = []  # each with its name and its saved state
        self._undo: list[Command] = []
        own = extra if isinstance(extra, dict) else extra.state_dict()
        is_exact = stored.manifest is not None and stored.manifest.contents.extra is not None
        entries = _recorded_entries(stored, own) if is_exact else _flattened_entries(sections, own)
        values = {}
        for key, (name, outline) in entries.items():
            target: Any = own.get(key)
            # DCP asks a top-level Stateful for its state dict, even one that is also a dict or a list.
            is_loader = is_stateful(target) and (name == str(key) or not isinstance(target, Mapping | list | tuple))
            like = target.state_dict() if is_loader else expand_stateful(target, name)
            values[key] = stored.read_outlined(name, outline, like, is_exact=is_exact)
            if is_loader:
                values[key] = self._load_later(name, target, values[key])
            elif own is extra:
                values[key] = self._merge(name, target, values[key])
        self._check_absent({key: value for key, value in own.items() if key not in entries})
        if isinstance(extra, dict):
            self._commands.append(functools.partial(extra.update, values))
        else:
            self._load_later("extra", extra, values)

    def load_objects(self) -> None:
        """Load the `Stateful` objects. Only trying shows whether one takes its state, so this can be undone."""
        for name, own, state in self._objects:
            self._undo.append(functools.partial(own.load_state_dict, own.state_dict()))
            try:
                own.load_state_dict(state)
            except Exception as error:
                reason = f"the {type(own).__name__} in {name} refuses its saved state, with {error!r}"
                raise self._stored.mismatch(reason, "Build it as the saved run did, or leave it out") from error

    def undo_objects(self) -> None:
        for command in reversed(self._undo):
            with contextlib.suppress(Exception):  # the error that led here is the one to report
                command()

    def apply(self) -> None:
        """Load all the rest."""
        for command in self._commands:
            command()

    def _merge(self, name: str, own: Any, saved: Any) -> Any:
        """Return what takes the place of `own`: itself if it can be filled, since others may refer to it."""
        if isinstance(own, dict) and isinstance(saved, dict):
            self._refuse_statefuls({f"{name}.{key}": value for key, value in own.items() if key not in saved})
            merged = {key: self._merge(f"{name}.{key}", own.get(key), value) for key, value in saved.items()}
            self._commands += [own.clear, *(functools.partial(own.__setitem__, *item) for item in merged.items())]
            return own
        if isinstance(own, list | tuple) and type(saved) is type(own):
            self._refuse_statefuls({f"{name}.{index}": own[index] for index in range(len(saved), len(own))})
            known = dict(enumerate(own))
            items = [self._merge(f"{name}.{index}", known.get(index), item) for index, item in enumerate(saved)]
            if isinstance(own, tuple):
                return tuple(items) if type(own) is tuple else saved
            self._commands.append(functools.partial(own.__setitem__, slice(None), items))
            return own
        if isinstance(own, Tensor) and isinstance(saved, Tensor) and not own.is_meta:
            if (own.shape, own.dtype) != (saved.shape, saved.dtype):
                return saved.to(own.device)
            self._commands.append(functools.partial(own.detach().copy_, saved))
            return own
        if isinstance(own, _GENERATORS) and type(saved) is type(own):
            self._commands.append(functools.partial(_copy_random_state, own, saved))
            return own
        return self._load_later(name, own, saved) if is_stateful(own) else saved

    def _load_later(self, name: str, own: Stateful, state: Any) -> Stateful:
        if isinstance(own, nn.Module):  # such as an average of the weights
            shapes = [{key: getattr(each[key], "shape", None) for key in each} for each in (own.state_dict(), state)]
            different = {f"{name}.{key}" for key, _ in shapes[0].items() ^ shapes[1].items()}
            if different:
                raise self._stored.mismatch(f"{some(different)} is missing on one side, or has another shape")
            self._commands.append(functools.partial(own.load_state_dict, state))
            return own
        if isinstance(own, data.IterableDataset | data.DataLoader | data.Sampler):
            self._check_position(name, own)
        self._objects.append((name, own, state))
        return own

    def _check_position(self, name: str, source: Any) -> None:
        """Ranks that are equally far into their shares of the data save equal positions, which fit no other shares."""
        saved = self._stored.manifest.contents.world_size if self._stored.manifest else None
        if saved is None or self._stored.has_same_ranks:
            return
        cause = f"{name} is a position in the data of {saved} ranks, and this job has {rank_and_world_size()[1]}"
        if getattr(getattr(source, "dataset", source), "_distributed", None):  # set by datasets' split_dataset_by_node
            raise self._stored.mismatch(cause, _OTHER_RANKS_REMEDY)
        warnings.warn(f"{cause}. It is loaded, which is right only if it counts the whole job's data.", stacklevel=2)

    def _check_absent(self, absent: dict[Any, Any]) -> None:
        absent = {str(key): value for key, value in absent.items() if not is_empty(expand_stateful(value, str(key)))}
        self._refuse_statefuls(absent)
        if absent:
            warnings.warn(f"{self._stored.folder} has no {some(absent)}, so extra keeps what it had.", stacklevel=2)

    def _refuse_statefuls(self, absent: dict[str, Any]) -> None:
        expanded = {name: expand_stateful(value, name) for name, value in absent.items()}
        names = [name for name, state in expanded.items() if state is not absent[name] and not is_empty(state)]
        if names:
            raise self._stored.mismatch(
                f"it has no state for {some(names)}", "To start that anew, add it to extra later"
            )


def _copy_random_state(own: Any, saved: Any) -> None:
    if isinstance(own, np.random.Generator):
        own.bit_generator.state = saved.bit_generator.state
    elif isinstance(own, random.Random):
        own.setstate(saved.getstate())
    else:
        own.set_state(saved.get_state())


def _recorded_entries(stored: StoredCheckpoint, wanted: Mapping[Any, Any]) -> Entries:
    """Return this rank's own entries, and those on which all the ranks that had them agreed."""
    assert stored.manifest
    contents = stored.manifest.contents
    owners = contents.extra or {}
    rank, world_size = rank_and_world_size()
    outlines = dict(stored.rank_file(rank).outlines) if stored.has_same_ranks else {}
    for key, owner in owners.items():
        if key not in outlines and owner is not None:
            outlines[key] = stored.rank_file(owner).outlines[key]

    lost = owners.keys() - outlines.keys()
    if lost and not stored.has_same_ranks:
        cause = f"each of its {contents.world_size} ranks had its own {some(lost)}, and this job has {world_size}"
        if lost & set(map(str, wanted)):
            raise stored.mismatch(cause, _OTHER_RANKS_REMEDY)
        warnings.warn(f"Part of extra is not restored from {stored.folder}: {cause}.", stacklevel=2)

    entries = {}
    for text, archive in outlines.items():
        key, name, outline = pickles.loads(f"{text} in {stored.folder}", archive)
        entries[key] = name, outline
    return entries


def _flattened_entries(sections: Sections, wanted: Mapping[Any, Any]) -> Entries:
    """Return what DCP's paths tell. The keys beside the model's, and those under "extra", are the top-level ones."""
    some_path = next(iter(sections.model.values()), [()])[0]
    beside_model = some_path[: max(sections.model_depth - 1, 0)]
    paths: dict[StateKey, list[StateKey]] = {}
    for path in sections.rest:
        depth = len(beside_model) if path[: len(beside_model)] == beside_model else 0
        if path[depth] == "extra" and "extra" not in wanted and path[depth + 1 :] and isinstance(path[depth + 1], str):
            depth += 1
        paths.setdefault(path[: depth + 1], []).append(("", *path[depth + 1 :]))
    keys = {str(key): key for key in wanted}
    return {keys.get(str(root[-1]), root[-1]): (fqn(root), outline_of(below)[""]) for root, below in paths.items()}
