"""Keeping PyTorch's optimizers, `GradScaler` and `dcp.load` from going wrong beside our optimizers."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._compat import tree_leaves
from ..distributed.dtensor import local
from ..optim.base import Optimizer8bit, float_state
from ..optim.clipping import SHARE, split_shares
from ..optim.in_backward import steppers
from ..optim.training_loop import NO_SCALER, current_backward_id, loop_checks, skip_watchers
from ..tensors.blockwise.state import OptimState8bit
from .wrapping import wraps

_scaled_backward_id: int | None = None  # of the last backward pass that began at a scaled loss


@wraps("torch.optim:Optimizer.load_state_dict")  # it would keep 8-bit state, and each step round its small changes away
def _load_as_floats(original: Callable[..., None], optimizer: Optimizer, state_dict: Any, **kwargs: Any) -> None:
    if not isinstance(optimizer, Optimizer8bit) and isinstance(state_dict, dict):
        state_dict, _ = split_shares(state_dict)  # it would cast them to each parameter's dtype, which may overflow
        leaves = tree_leaves(state_dict.get("state"))
        if any(isinstance(local(leaf), OptimState8bit) for leaf in leaves):
            state_dict = state_dict | {"state": float_state(state_dict["state"])}
    original(optimizer, state_dict, **kwargs)


@wraps("torch.distributed.checkpoint.default_planner:create_default_local_load_plan")  # it knows no optional key
def _plan_without_unsaved_shares(
    original: Callable[..., Any], state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any
) -> Any:
    unsaved = {key for key in state_dict if str(key).endswith(f".{SHARE}") and key not in metadata.state_dict_metadata}
    plan = original({key: value for key, value in state_dict.items() if key not in unsaved}, metadata, *args, **kwargs)
    for key in unsaved:
        state_dict[key].zero_()  # as before a first step
    return plan


@wraps("torch.amp:GradScaler._maybe_opt_step")  # it waits for the device, to read whether the gradients are finite
def _leave_skipping_to_the_kernel(
    original: Callable[..., Any], scaler: Any, optimizer: Any, state: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    found_inf, *on_other_devices = state["found_inf_per_device"].values()
    if found_inf.is_cpu or on_other_devices or not _may_skip_unseen(optimizer):
        return original(scaler, optimizer, state, *args, **kwargs)
    optimizer._has_met_scaler, optimizer.found_inf = True, found_inf
    try:
        return optimizer.step(*args, **kwargs)
    finally:
        del optimizer.found_inf


def _may_skip_unseen(optimizer: Any) -> bool:
    """Whether `step` may be called for a step that is skipped: no other code runs with it, or the user has agreed."""
    if not (isinstance(optimizer, Optimizer8bit) and optimizer._can_skip()):
        return False
    return optimizer._is_declared_fused() or not (
        optimizer._optimizer_step_pre_hooks  # `fuse_` has one, so counts never leave its buffer
        or optimizer._optimizer_step_post_hooks
        or inspect.unwrap(type(optimizer).step) is not inspect.unwrap(Optimizer8bit.step)
        or any(watches(optimizer) for watches in skip_watchers)
    )


@wraps("torch.amp:GradScaler.scale")  # a scaler meets the optimizer only after the backward pass
def _watch_scaled_loss(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    scaled = original(scaler, *args, **kwargs)
    if scaler.is_enabled() and steppers:
        for loss in tree_leaves(scaled):
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.register_hook(_record_backward_pass)
    return scaled


def _record_backward_pass(_: Tensor) -> None:
    global _scaled_backward_id
    _scaled_backward_id = current_backward_id()


def _refuse_scaler(_: Optimizer) -> None:
    if current_backward_id() == _scaled_backward_id:
        raise RuntimeError(NO_SCALER)


loop_checks.append(_refuse_scaler)
