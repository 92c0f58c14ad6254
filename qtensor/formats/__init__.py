"""Model files: qtensor's own format, those of serving engines, and per-rank shards."""
