"""Quantized tensors under DTensor, FSDP2 and tensor parallelism."""

from . import collectives, fsdp, routing  # they register handlers
