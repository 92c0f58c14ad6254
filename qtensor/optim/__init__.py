"""Optimizers with 8-bit state."""

from .adam import Adam8bit, AdamW8bit  # where users of torch.optim look for them
