"""Writing and reading files safely. Nothing here knows about quantization."""
