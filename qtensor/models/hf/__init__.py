"""Low-level access to transformers, which is imported only when it is needed."""
