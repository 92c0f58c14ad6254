"""The hyperparameters of the fused Adam step."""

from typing import NamedTuple

from torch import Tensor


class AdamOptions(NamedTuple):
    lr: Tensor  # one element, on the CPU or on the parameters' device
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool
    maximize: bool
    stochastic_round: bool  # of bf16 parameters
    block_size: int
