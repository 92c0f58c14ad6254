"""Adam and AdamW with 8-bit moments."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..kernels.adam import AdamOptions
from ..ops.fused_step import FusedStep
from .base import Optimizer8bit
from .checks import check_betas, check_range
from .state import Slot


class Adam8bit(Optimizer8bit):
    """`torch.optim.Adam` with 8-bit moments, stepped by one fused kernel.

    Short vectors and parameters of under 4,096 elements keep fp32 moments, as does a group with `"state_bits": 32`.

    Args:
        params: The fp32, bf16 or fp16 parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of the running averages of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The L2 penalty.
        amsgrad: Whether to use the AMSGrad variant.
        maximize: Whether to maximize the objective instead of minimizing it.
        block_size: How many consecutive elements of a row share a scale. A power of two up to 2,048.
        bf16_stochastic_round: Whether to round bf16 and fp16 parameters stochastically, so that small updates add up.
        master_weight_bits: 24 or 32 keeps master weights of that precision for bf16 and fp16 parameters.
        foreach: Ignored. The step is always fused.
        fused: Whether a `GradScaler` never synchronizes, and so runs hooks and schedulers for skipped steps too.
        capturable: Whether to keep step counts on the device, so that a CUDA graph can capture the step.
        differentiable: Must be False.
        decoupled_weight_decay: Whether to decay the weights as `AdamW8bit` does.
    """

    _slots = (
        Slot("exp_avg", signed=True),
        Slot("exp_avg_sq", signed=False),
        Slot("max_exp_avg_sq", signed=False, enabled_by="amsgrad", starts_as="exp_avg_sq"),
    )
    _fused_step = FusedStep("adam_step", AdamOptions, moment_counts=(2, 3))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        block_size: int = 256,
        bf16_stochastic_round: bool = True,
        master_weight_bits: int | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, block_size, bf16_stochastic_round, master_weight_bits)

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        check_range("eps", "epsilon value", group["eps"])
        check_betas(group["betas"])

    def _kernel_options(self, group: dict[str, Any], **common: Any) -> AdamOptions:
        return AdamOptions(
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled_weight_decay=bool(group["decoupled_weight_decay"]),
            maximize=bool(group["maximize"]),
            **common,
        )


class AdamW8bit(Adam8bit):
    """`torch.optim.AdamW` with 8-bit moments, stepped by one fused kernel.

    Short vectors and parameters of under 4,096 elements keep fp32 moments, as does a group with `"state_bits": 32`.

    Args:
        params: The fp32, bf16 or fp16 parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of the running averages of the gradient and of its square.
        eps: Added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        amsgrad: Whether to use the AMSGrad variant.
        maximize: Whether to maximize the objective instead of minimizing it.
        block_size: How many consecutive elements of a row share a scale. A power of two up to 2,048.
        bf16_stochastic_round: Whether to round bf16 and fp16 parameters stochastically, so that small updates add up.
        master_weight_bits: 24 or 32 keeps master weights of that precision for bf16 and fp16 parameters.
        foreach: Ignored. The step is always fused.
        fused: Whether a `GradScaler` never synchronizes, and so runs hooks and schedulers for skipped steps too.
        capturable: Whether to keep step counts on the device, so that a CUDA graph can capture the step.
        differentiable: Must be False.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        block_size: int = 256,
        bf16_stochastic_round: bool = True,
        master_weight_bits: int | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            block_size=block_size,
            bf16_stochastic_round=bf16_stochastic_round,
            master_weight_bits=master_weight_bits,
            foreach=foreach,
            fused=fused,
            capturable=capturable,
            differentiable=differentiable,
            decoupled_weight_decay=True,
        )

    def _kernel_options(self, group: dict[str, Any], **common: Any) -> AdamOptions:
        return super()._kernel_options(group, **common)._replace(decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:  # load_state_dict calls it too
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
