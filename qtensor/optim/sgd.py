"""SGD with 8-bit momentum."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..distributed.dtensor import local
from ..kernels.commands import Command
from ..kernels.momentum import MomentumOptions
from ..tensors.base import as_dense
from .checks import check_range
from .momentum import MomentumOptimizer8bit
from .state import Slot, StateSpec
from .stepping import GroupStep


class SGD8bit(MomentumOptimizer8bit):
    """`torch.optim.SGD` with 8-bit momentum, stepped by one fused kernel.

    Short vectors and parameters of under 4,096 elements keep fp32 momentum, as does a group with `"state_bits": 32`.

    Args:
        params: The fp32, bf16 or fp16 parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        momentum: The momentum factor. At 0, no momentum is stored.
        dampening: The share of each gradient after the first that the momentum leaves out.
        weight_decay: The L2 penalty.
        nesterov: Whether to use Nesterov momentum.
        maximize: Whether to maximize the objective instead of minimizing it.
        block_size: How many consecutive elements of a row share a scale. A power of two up to 2,048.
        bf16_stochastic_round: Whether to round bf16 and fp16 parameters stochastically, so that small updates add up.
        master_weight_bits: 24 or 32 keeps master weights of that precision for bf16 and fp16 parameters.
        foreach: Ignored. The step is always fused.
        differentiable: Must be False.
        fused: Whether a `GradScaler` never synchronizes, and so runs hooks and schedulers for skipped steps too.
    """

    _slots = (Slot("momentum_buffer", signed=True, enabled_by="momentum"),)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        block_size: int = 256,
        bf16_stochastic_round: bool = True,
        master_weight_bits: int | None = None,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):  # as in torch.optim, a group may still turn momentum off
            raise ValueError("Nesterov momentum requires a momentum and zero dampening.")
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        self._started: set[Tensor] = set()  # so that a count on an accelerator is not read for every step
        super().__init__(params, defaults, block_size, bf16_stochastic_round, master_weight_bits)

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        check_range("momentum", "momentum value", group["momentum"])
        if not 0 <= group["dampening"] <= 1:
            raise ValueError(f"Invalid dampening value: {group['dampening']}. Use 0 to 1.")

    def _kernel_options(self, group: dict[str, Any], **common: Any) -> MomentumOptions:
        beta = float(group["momentum"])
        weight = 1 - float(group["dampening"]) if beta else 1.0
        update_beta, update_weight = (beta * beta, 1 + beta * weight) if group["nesterov"] else (beta, weight)
        return MomentumOptions(
            beta=beta,
            weight=weight,
            update_beta=update_beta,
            update_weight=update_weight,
            weight_decay=float(group["weight_decay"]),
            maximize=bool(group["maximize"]),
            **common,
        )

    def _can_skip(self) -> bool:
        """With dampening the first step differs, so the host must know whether that one is skipped."""
        dampened = (param for group in self.param_groups if group["dampening"] for param in group["params"])
        return not any(param.grad is not None and self._is_first_step(param) for param in dampened)

    def _prepare_step(self, step: GroupStep) -> Sequence[Command]:
        if not step.group["dampening"]:
            return super()._prepare_step(step)
        # A momentum starts as the whole gradient.
        first = [index for index in step.indices if self._is_first_step(step.param(index))]
        later = sorted({*step.indices} - {*first})
        common = {name: getattr(step.options, name) for name in ("lr", "stochastic_round", "block_size")}
        undampened = self._kernel_options(step.group | {"dampening": 0}, **common)
        return [
            *super()._prepare_step(step._replace(indices=first, options=undampened)),
            *super()._prepare_step(step._replace(indices=later)),
        ]

    def _is_first_step(self, param: Tensor) -> bool:
        state = self.state.get(param, {})
        if "momentum_buffer" not in state:
            return True
        if "step" not in state or param in self._started:
            return False
        # A momentum that was loaded from torch.optim has no count either.
        if not (as_dense(state["step"]).any() or as_dense(local(state["momentum_buffer"])).any()):
            return True
        self._started.add(param)
        return False

    def _initial_state_spec(self, number: int, param: Tensor) -> StateSpec:
        """With dampening and no step count, only the lack of a momentum marks the first step."""
        spec = self._state_spec(number)
        if self.param_groups[number]["dampening"] and "step" not in spec.keys(param):
            return spec._replace(slots=())
        return spec

    def __setstate__(self, state: dict[str, Any]) -> None:  # load_state_dict calls it too
        super().__setstate__(state | {"_started": set()})

    def state_dict(self) -> dict[str, Any]:
        """Return the state dict. As in `torch.optim.SGD`, its state is empty if no parameter has any."""
        if not any(self.state.values()):
            self.state.clear()
        return super().state_dict()
