"""Quantizing, converting and evaluating a checkpoint one block at a time, so that it need not fit in memory."""
