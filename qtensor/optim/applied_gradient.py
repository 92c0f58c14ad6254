"""What `step_in_backward` leaves in `.grad`, so that code which needs the gradient fails instead of finding nothing."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from .._compat import TO_COPY, make_wrapper_subclass, private
from ..distributed.dtensor import local
from ..tensors.base import TensorSubclass, aten

SECOND_GRADIENT = (
    "A parameter got a second gradient before optimizer.step(), and step_in_backward has applied its first. That comes "
    "from gradient accumulation, a skipped optimizer.step(), or a module that runs twice under FSDP2 or reentrant "
    "checkpointing. Call optimizer.step() after every backward pass, checkpoint with use_reentrant=False, or remove() "
    "the handle."
)
NO_GRADIENT = (
    "step_in_backward has applied this gradient and freed it, so it cannot be read or changed. To clip, pass "
    "max_grad_norm to step_in_backward, in place of clip_grad_norm_ or the framework's own option. To log the norm, "
    "read the handle's grad_norm. Anything else, such as a second optimizer or DDP, needs stored gradients: remove() "
    "the handle."
)


class AppliedGradient(TensorSubclass):
    """A gradient's shape, dtype and device, with no memory. Any use of its values raises."""

    is_step_over = False  # whether optimizer.step() has been called since, after which the loop may reset it
    is_zeroed = False  # by zero_grad(set_to_none=False)

    @staticmethod
    def __new__(cls: type[Self], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        return make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def dense(self) -> NoReturn:
        raise RuntimeError(NO_GRADIENT)

    def _apply_view(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(NO_GRADIENT)

    def __iadd__(self, gradient: Tensor) -> Tensor:  # type: ignore[override, misc]
        """FSDP2 adds each new gradient to the last, and runs no hook beforehand that could clear it."""
        if not self.is_step_over:
            raise RuntimeError(SECOND_GRADIENT)
        return gradient

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a gradient of shape {list(self.shape)} that step_in_backward has applied>"


def applied_gradient_of(param: Tensor) -> AppliedGradient | None:
    shard = None if param.grad is None else local(param.grad)
    return shard if isinstance(shard, AppliedGradient) else None


@AppliedGradient.implements(aten.detach.default, TO_COPY)  # Module.to converts each gradient
def convert(
    grad: AppliedGradient, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> AppliedGradient:
    converted = AppliedGradient(grad.shape, dtype or grad.dtype, device or grad.device)
    vars(converted).update(vars(grad))
    return converted


@AppliedGradient.implements(aten.zero_.default)  # zero_grad(set_to_none=False)
def zero_(grad: AppliedGradient) -> AppliedGradient:
    if not grad.is_step_over:
        raise RuntimeError(NO_GRADIENT)
    grad.is_zeroed = True
    return grad


@AppliedGradient.implements(private("torch:ops.aten._foreach_zero_.default"))  # the same, with foreach or fused
def foreach_zero_(grads: list[Tensor]) -> None:
    for grad in grads:
        grad.zero_()
