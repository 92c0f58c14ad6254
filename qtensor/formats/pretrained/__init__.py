"""qtensor's own format for a transformers model: transformers' file names, with each int8 weight packed."""
