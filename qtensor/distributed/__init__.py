"""Quantized tensors under DTensor, FSDP2 and tensor parallelism."""
