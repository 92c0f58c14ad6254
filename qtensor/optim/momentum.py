"""The base of SGD, Lion and Muon, which keep one signed moment and share one kernel."""

from ..kernels.momentum import MomentumOptions
from ..ops.fused_step import FusedStep
from .base import Optimizer8bit


class MomentumOptimizer8bit(Optimizer8bit):
    """An optimizer whose `_kernel_options` are `MomentumOptions`."""

    _fused_step = FusedStep("momentum_step", MomentumOptions, moment_counts=(0, 1), needs_steps=False)
