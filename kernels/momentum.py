"""The hyperparameters of the fused step that SGD, Lion and Muon share."""

from typing import NamedTuple

from torch import Tensor

from .blocks import MIN_SCALE

# An fp32 parameter has no step count, and noise that stood still would round the same way for ever. So a block's noise
# also depends on its scale, whose low 12 bits each step sets to their last value × MULTIPLIER + INCREMENT. That visits
# all 4,096 values, and moves the scale by at most 2⁻¹² of itself, either way. Scales outside the range are left alone.
COUNTER_MASK, COUNTER_MULTIPLIER, COUNTER_INCREMENT = 4095, 2533, 867
COUNTER_SCALES = 2 * MIN_SCALE, 2.0**127


class MomentumOptions(NamedTuple):
    """The coefficients of a step with one moment, or with none, which then counts as zero.

    update = update_beta × momentum + update_weight × grad
    momentum = beta × momentum + weight × grad
    param -= lr × (sign(update) if use_sign else update)
    """

    lr: Tensor  # one element, on the CPU or on the parameters' device
    stochastic_round: bool  # applies to 16-bit parameters
    block_size: int
    beta: float = 0.0
    weight: float = 1.0
    update_beta: float = 0.0
    update_weight: float = 1.0
    use_sign: bool = False
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    maximize: bool = False
    # Each one element: what divides the gradients, and whether to skip the step.
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
