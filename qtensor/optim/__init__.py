"""Optimizers with 8-bit state, where users of torch.optim look for them."""

from .adam import Adam8bit, AdamW8bit
from .lion import Lion8bit
from .muon import Muon8bit
from .sgd import SGD8bit
