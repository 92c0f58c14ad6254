"""Loading a training checkpoint: every part is read or checked first, and only then is anything changed."""
