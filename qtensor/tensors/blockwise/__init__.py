"""`OptimState8bit`: blockwise 8-bit optimizer state."""
