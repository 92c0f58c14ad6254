"""Choosing smoothing factors and scales from statistics."""
