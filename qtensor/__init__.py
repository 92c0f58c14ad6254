"""8-bit optimizers and int8 inference for PyTorch, as tensor subclasses that shard and checkpoint."""

from typing import TYPE_CHECKING

from .backend import backends
from .checkpoint import AsyncCheckpointer, FlatBuffer, HostMirror, fuse_, latest_checkpoint
from .formats import export, from_pretrained, load, load_shard, save
from .optim import Adam8bit, AdamW8bit
from .quantization import (
    Int8ColwiseParallel,
    Int8DynamicConfig,
    Int8MeasuredConfig,
    Int8RowwiseParallel,
    Int8SequenceParallel,
    Int8StaticConfig,
    ScaleRecorder,
    calibrate,
    load_scales,
    quantize_,
)
from .tensors import FlatView, Int8Weight, OptimState8bit

# Int8KVCache is public too. It is not listed, because `from qtensor import *` would then need transformers.
__all__ = [
    "Adam8bit",
    "AdamW8bit",
    "AsyncCheckpointer",
    "FlatBuffer",
    "FlatView",
    "HostMirror",
    "Int8ColwiseParallel",
    "Int8DynamicConfig",
    "Int8MeasuredConfig",
    "Int8RowwiseParallel",
    "Int8SequenceParallel",
    "Int8StaticConfig",
    "Int8Weight",
    "OptimState8bit",
    "ScaleRecorder",
    "backends",
    "calibrate",
    "export",
    "from_pretrained",
    "fuse_",
    "latest_checkpoint",
    "load",
    "load_scales",
    "load_shard",
    "quantize_",
    "save",
]

if TYPE_CHECKING:
    from .quantization.kv_cache import Int8KVCache as Int8KVCache
else:

    def __getattr__(name: str) -> type:
        if name != "Int8KVCache":
            raise AttributeError(f"module 'qtensor' has no attribute {name!r}")
        from .quantization.kv_cache import Int8KVCache

        return Int8KVCache
