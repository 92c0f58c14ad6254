"""qtensor's own format: any model or optimizer, exactly, as safetensors files and a JSON manifest."""
