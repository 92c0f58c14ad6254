"""Hugging Face's `Trainer`: its optimizer, its checkpoints and its clipping."""
