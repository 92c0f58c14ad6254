"""8-bit optimizers and int8 inference for PyTorch, as tensor subclasses that shard and checkpoint."""

from .backend import backends
from .checkpoint import *  # noqa: F403
from .formats import *  # noqa: F403
from .optim import Adam8bit, AdamW8bit
from .quantization import *  # noqa: F403
from .tensors import Int8Weight, OptimState8bit

__all__ = ["Adam8bit", "AdamW8bit", "Int8Weight", "OptimState8bit", "backends"]
del __all__


def __getattr__(name: str) -> type:
    if name != "Int8KVCache":
        raise AttributeError(f"module 'qtensor' has no attribute {name!r}")
    from .quantization.kv_cache import Int8KVCache  # it is a subclass of one of transformers' classes

    return Int8KVCache
