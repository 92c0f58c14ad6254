"""Attention over an int8 cache."""
