"""Checkpoints: our own format, those of serving engines, and per-rank shards."""

from .exporting import export
from .loading import from_pretrained, load
from .native import save
from .shard_folder import load_shard

__all__ = ["export", "from_pretrained", "load", "load_shard", "save"]
