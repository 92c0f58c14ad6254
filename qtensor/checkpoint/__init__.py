from ..tensors.flat_view import FlatView
from .checkpointer import AsyncCheckpointer
from .flat_buffer import FlatBuffer, fuse_
from .folders import latest_checkpoint
from .mirror import HostMirror

__all__ = ["AsyncCheckpointer", "FlatBuffer", "FlatView", "HostMirror", "fuse_", "latest_checkpoint"]
