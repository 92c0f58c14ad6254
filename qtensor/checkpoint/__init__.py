"""Checkpoints that cost training one memory copy."""
