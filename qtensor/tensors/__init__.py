import torch

from . import int8_ops  # noqa: F401  (registers handlers)
from .int8_weight import Int8Weight
from .optim_state import OptimState8bit

if torch.distributed.is_available():
    from . import collectives  # noqa: F401  (registers handlers)

__all__ = ["Int8Weight", "OptimState8bit"]
