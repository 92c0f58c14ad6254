"""What qtensor knows about the structure of a model."""
