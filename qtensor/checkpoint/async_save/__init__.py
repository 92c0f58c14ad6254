"""Writing snapshots of the flat buffer from a worker process."""
