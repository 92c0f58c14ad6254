from . import collectives, int8_ops, linear_modules  # noqa: F401  (they register handlers)
from .flat_view import FlatView
from .int8_weight import Int8Weight
from .optim_state import OptimState8bit

__all__ = ["FlatView", "Int8Weight", "OptimState8bit"]
