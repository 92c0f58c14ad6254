"""CPU kernels for the int8 linear layer."""
