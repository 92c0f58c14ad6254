"""CPU kernels for 8-bit optimizer state."""
