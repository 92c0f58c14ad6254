"""The flat buffer that holds all training state, and its host mirror."""
