"""The hyperparameters of the fused step that SGD, Lion and Muon share."""

from typing import NamedTuple

from torch import Tensor

# An fp32 parameter has no step count to advance its noise, so the square of its bits is added to that, times this
# odd number. Without the square, a weight that moves at some constant rates would get nearly constant noise.
PARAM_STRIDE = 0x61C8_8647


class MomentumOptions(NamedTuple):
    """The coefficients of a step with one moment, or with none, which then counts as zero.

    update = update_beta × momentum + update_weight × grad
    momentum = beta × momentum + weight × grad
    param -= lr × (sign(update) if use_sign else update)
    """

    lr: Tensor  # one element, on the CPU or on the parameters' device
    stochastic_round: bool  # applies to bf16 parameters
    block_size: int
    beta: float = 0.0
    weight: float = 1.0
    update_beta: float = 0.0
    update_weight: float = 1.0
    use_sign: bool = False
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    maximize: bool = False
