"""Post-training quantization of linear layers to int8."""
