"""Hugging Face's `Trainer`. This folder imports transformers, and is a layer above `checkpoint`."""
