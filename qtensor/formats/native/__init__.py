"""qtensor's own format for optimizers and plain modules: safetensors files and a JSON manifest."""
