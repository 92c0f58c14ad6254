"""Checks and times every kernel on a GPU. Run it with `python -m benchmarks.gpu`."""
