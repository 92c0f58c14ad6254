"""The hyperparameters of the fused Adam step."""

from typing import NamedTuple

from torch import Tensor


class AdamOptions(NamedTuple):
    """The hyperparameters of one parameter group, named as in `torch.optim.Adam`."""

    lr: Tensor  # one element, on the CPU or on the parameters' device
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool
    maximize: bool
    stochastic_round: bool  # applies to 16-bit parameters
    block_size: int
    # From a GradScaler or from clipping, each one element: what divides the gradients, and whether to skip the step.
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
