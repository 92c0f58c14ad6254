"""Quantizing, saving and loading through transformers' own `from_pretrained` and `save_pretrained`."""
