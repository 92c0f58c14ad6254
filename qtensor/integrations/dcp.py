"""Letting `torch.distributed.checkpoint` read the tensors that a checkpoint shares with a model's files."""

from collections.abc import Callable
from typing import Any

from .wrapping import wraps


@wraps("torch.distributed.checkpoint._extension:ExtensionRegistry.__init__")  # each reader has a registry of its own
def _register_raw_chunks(original: Callable[..., None], registry: Any, /, *args: Any, **kwargs: Any) -> None:
    from ..checkpoint.shared_tensors import RawChunk

    original(registry, *args, **kwargs)
    registry.register(RawChunk)
