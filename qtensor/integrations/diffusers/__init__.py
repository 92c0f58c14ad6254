"""Loading, saving and offloading int8 models with diffusers."""
