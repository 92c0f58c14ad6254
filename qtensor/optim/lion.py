"""Lion with 8-bit momentum."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..kernels.momentum import MomentumOptions
from .checks import check_betas
from .momentum import MomentumOptimizer8bit
from .state import Slot


class Lion8bit(MomentumOptimizer8bit):
    """Lion (arXiv 2302.06675) with 8-bit momentum, stepped by one fused kernel.

    Each weight moves by the learning rate, against the sign of an average of its momentum and its gradient. Short
    vectors and parameters of under 4,096 elements keep fp32 momentum, as does a group with `"state_bits": 32`.

    Args:
        params: The fp32, bf16 or fp16 parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate, usually 3 to 10 times smaller than AdamW's.
        betas: The momentum's share of the average whose sign is taken, and the momentum's decay rate.
        weight_decay: The coefficient of decoupled weight decay.
        block_size: How many consecutive elements of a row share a scale. A power of two up to 2,048.
        bf16_stochastic_round: Whether to round bf16 and fp16 parameters stochastically, so that small updates add up.
        master_weight_bits: 24 or 32 keeps master weights of that precision for bf16 and fp16 parameters.
    """

    _slots = (Slot("exp_avg", signed=True),)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        block_size: int = 256,
        bf16_stochastic_round: bool = True,
        master_weight_bits: int | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, defaults, block_size, bf16_stochastic_round, master_weight_bits)

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        check_betas(group["betas"])

    def _kernel_options(self, group: dict[str, Any], **common: Any) -> MomentumOptions:
        beta1, beta2 = map(float, group["betas"])
        return MomentumOptions(
            beta=beta2,
            weight=1 - beta2,
            update_beta=beta1,
            update_weight=1 - beta1,
            use_sign=True,
            weight_decay=float(group["weight_decay"]),
            decoupled_weight_decay=True,
            **common,
        )
