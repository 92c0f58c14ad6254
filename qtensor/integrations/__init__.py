"""A plug-in for each other library. It takes effect when that library is imported, and does not import it."""

from . import (
    accelerate,
    accelerate_optim,
    dcp,
    ddp,
    peft,
    pretrained,
    safetensors,
    torch_distributed,
    torch_export,
    torch_optim,
    torchao,
    torchao_optim,
)
from .diffusers import fusing, memory_hooks, model_methods, pipelines
from .transformers import experts, int8_models, registration
from .transformers.trainer import clipping
