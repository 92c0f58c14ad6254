"""Keeping PyTorch's optimizers, `GradScaler` and `dcp.load` from going wrong beside our optimizers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._compat import tree_leaves
from ..distributed.dtensor import local
from ..optim.base import Optimizer8bit, float_state
from ..optim.clipping import SHARE, split_shares
from ..optim.in_backward import steppers
from ..optim.training_loop import NO_SCALER, current_backward_id, loop_checks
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
