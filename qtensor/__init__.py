"""8-bit optimizers and int8 inference for PyTorch, as tensor subclasses that shard and checkpoint."""

import importlib as _importlib
from typing import TYPE_CHECKING

from . import integrations
from .attention.recorder import ScaleRecorder
from .attention.scale_files import load_scales
from .backend import backends
from .checkpoint.async_save.checkpointer import AsyncCheckpointer
from .checkpoint.async_save.history import latest_checkpoint
from .checkpoint.buffer.flat_buffer import FlatBuffer, fuse_
from .checkpoint.buffer.mirror import HostMirror
from .checkpoint.resuming.restore import resume
from .distributed.styles import Int8ColwiseParallel, Int8RowwiseParallel, Int8SequenceParallel
from .formats.exporting import export
from .formats.loading import from_pretrained, load
from .formats.saving import save
from .formats.vllm_shards.shard_folder import load_shard
from .ops.backward import dequantized_backward
from .optim.adam import Adam8bit, AdamW8bit
from .optim.in_backward import step_in_backward
from .optim.lion import Lion8bit
from .optim.master import load_master_state_dict, master_state_dict
from .optim.muon import Muon8bit
from .optim.sgd import SGD8bit
from .quantization.api import quantize_
from .quantization.calibration.pipeline import calibrate
from .quantization.calibration.recording import record_inputs
from .quantization.config import Int8DynamicConfig, Int8StaticConfig
from .quantization.measured import Int8MeasuredConfig
from .tensors.blockwise.state import OptimState8bit
from .tensors.flat_view import FlatView
from .tensors.int8.weight import Int8Weight

# The names in _NEED_TRANSFORMERS are public too. Listing them would make `from qtensor import *` need transformers.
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
    "Lion8bit",
    "Muon8bit",
    "OptimState8bit",
    "SGD8bit",
    "ScaleRecorder",
    "backends",
    "calibrate",
    "dequantized_backward",
    "export",
    "from_pretrained",
    "fuse_",
    "latest_checkpoint",
    "load",
    "load_master_state_dict",
    "load_scales",
    "load_shard",
    "master_state_dict",
    "quantize_",
    "record_inputs",
    "resume",
    "save",
    "step_in_backward",
]

_NEED_TRANSFORMERS = {
    "Int8KVCache": ".integrations.transformers.kv_cache",
    "QTensorConfig": ".integrations.transformers.config",
    "compile_generate_": ".integrations.transformers.decoding",
    "set_trainer_checkpointer": ".integrations.transformers.trainer.checkpointer",
    "set_trainer_optimizer": ".integrations.transformers.trainer.optimizer",
}

if TYPE_CHECKING:
    from .integrations.transformers.config import QTensorConfig as QTensorConfig
    from .integrations.transformers.decoding import compile_generate_ as compile_generate_
    from .integrations.transformers.kv_cache import Int8KVCache as Int8KVCache
    from .integrations.transformers.trainer.checkpointer import set_trainer_checkpointer as set_trainer_checkpointer
    from .integrations.transformers.trainer.optimizer import set_trainer_optimizer as set_trainer_optimizer
else:

    def __getattr__(name: str) -> object:
        if name not in _NEED_TRANSFORMERS:
            raise AttributeError(f"module 'qtensor' has no attribute {name!r}")
        return getattr(_importlib.import_module(_NEED_TRANSFORMERS[name], __name__), name)
