"""Per-rank files for vLLM's `sharded_state` loader."""
