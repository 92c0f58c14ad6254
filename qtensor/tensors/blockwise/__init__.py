"""`OptimState8bit`: blockwise 8-bit optimizer state."""

from . import writes  # it registers a handler
