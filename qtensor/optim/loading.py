"""Loading an optimizer's state dict: all of it is checked first, and then copied into the optimizer's own memory."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed.dtensor import local
from . import foreign
from .checks import check_state_options
from .state import CORRECTIONS, Slot, State, StateSpec, lookup, store


class CheckedStateDict(NamedTuple):
    """A state dict that has passed its checks."""

    groups: list[dict[str, Any]]
    states: dict[Tensor, State]
    others: dict[Any, Any]  # entries that belong to no parameter, which torch.optim keeps too


def check(
    state_dict: dict[str, Any],
    groups: Sequence[dict[str, Any]],
    options: Sequence[str],
    slots: Sequence[Slot],
    needs_step: bool,
) -> CheckedStateDict:
    """Match a state dict to `groups`, which supply the `options` that another library's groups lack."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            f"This is not an optimizer's state dict: it has the keys {list(state_dict)[:4]}, not 'state' and "
            "'param_groups'. Pass the part of the checkpoint that optimizer.state_dict() gave."
        )
    sizes, saved_sizes = ([len(group["params"]) for group in side] for side in (groups, state_dict["param_groups"]))
    if sizes != saved_sizes:
        raise ValueError(
            f"The state dict has parameter groups of sizes {saved_sizes}, but this optimizer's are {sizes}. "
            "Build the optimizer with the same groups as the one that was saved."
        )
    saved = CheckedStateDict([], {}, dict(state_dict["state"]))
    for group, saved_group in zip(groups, state_dict["param_groups"], strict=True):
        kept = {key: value for key, value in saved_group.items() if key not in foreign.FOREIGN_GROUP_KEYS}
        check_state_options(kept)
        if len(kept.get("param_names", group["params"])) != len(group["params"]):  # of another split into parts
            del kept["param_names"]
        if kept.keys() <= {"params", "param_names"} and group["params"]:
            warnings.warn(
                f"Group {len(saved.groups)} of the state dict has no options, so it keeps this optimizer's rate and "
                "others. If several optimizers were saved together, load them together and in the same order.",
                stacklevel=2,
            )
        saved.groups.append({key: group[key] for key in options if key in group} | kept)
        for name, param in zip(saved_group["params"], group["params"], strict=True):
            try:
                if state := saved.others.pop(name, None):
                    state = foreign.translate(state, [slot.key for slot in slots])
                    saved.states[param] = _check_state(state, param, slots, needs_step)
            except ValueError as error:
                raise ValueError(
                    f"The saved state of parameter {name!r} cannot be loaded: {error}. "
                    "Load a checkpoint of this model and this kind of optimizer, with the parameters in the same order."
                ) from None
    return saved


def _check_state(state: State, param: Tensor, slots: Sequence[Slot], needs_step: bool) -> State:
    signed = {slot.key: slot.signed for slot in slots}
    # Older releases of torch.optim.SGD save None where there is no momentum.
    state = {key: value for key, value in state.items() if value is not None or key not in signed}
    required = ["step"] if needs_step else []
    required += [slot.key for slot in slots if slot.enabled_by is None]
    if not required and state.keys() - {"step", *CORRECTIONS}:  # it may be another optimizer's
        required = [slots[0].key]
    if missing := [key for key in required if state.get(key) is None]:
        raise ValueError(f"it has no {' or '.join(missing)}")
    step = state.get("step", 0)
    if not (step.numel() == 1 if isinstance(step, Tensor) else isinstance(step, int | float)) or not step >= 0:
        raise ValueError(f"its step count is {step!r}")
    for key in state.keys() & {*signed, *CORRECTIONS}:
        value = state[key].like if isinstance(state[key], foreign.FlatBlocks) else state[key]
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
            raise ValueError(f"its {key} {found}, and the parameter has shape {list(param.shape)}")
        if value is state[key] and not (value.is_floating_point() if key in signed else value.dtype == torch.int8):
            raise ValueError(f"its {key} is {value.dtype}")
        shard = local(value)
        has_values = type(shard) is Tensor and not shard.is_meta and shard.numel()
        if signed.get(key) is False and has_values and shard.min() < 0:
            raise ValueError(f"its {key} has negative values")
    return state


def fill(own: State, saved: State, param: Tensor, spec: StateSpec, slots: Sequence[Slot]) -> State:
    """Return the state that `param` has after loading. It reuses the storage of `own`, such as a flat buffer's."""
    keys = spec.keys(param)
    if any(key in saved and key not in keys for key in CORRECTIONS):
        warnings.warn(
            "The checkpoint's master weights have more bits than this optimizer keeps, and are rounded. "
            "Pass the master_weight_bits that it was saved with to keep them.",
            stacklevel=2,
        )
    state = {}
    for key, slot in keys.items():
        state[key] = own[key] if spec.matches(key, slot, own.get(key), param) else spec.zeros(key, slot, param)
        value = lookup(saved, key, slot)
        store(state[key], value.dequantize() if isinstance(value, foreign.FlatBlocks) else value)
    declared = {"step", *CORRECTIONS, *(slot.key for slot in slots)}
    return state | {key: value for key, value in saved.items() if key not in declared}
