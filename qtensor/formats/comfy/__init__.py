"""ComfyUI's int8 format: one safetensors file, whose layers are rotated as ConvRot does it."""
