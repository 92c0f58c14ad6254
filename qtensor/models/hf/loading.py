"""What a quantizer has to know of `from_pretrained`, beyond what it passes to it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..._compat import own_parameters
from .model import float32_keys, is_pretrained

QUANT_METHOD = "qtensor"

Place = tuple[nn.Module, str]  # a module, and the name of one of its tensors


def locate_tensor(model: nn.Module, key: str) -> Place:
    owner, _, name = key.rpartition(".")
    return model.get_submodule(owner), name


def tied_parameters(model: nn.Module) -> list[tuple[Place, Place]]:
    """The pairs of parameters that the transformers models in here declare to be tied, as (target, source)."""
    pairs = []
    for module in filter(is_pretrained, model.modules()):
        keys = getattr(module, "all_tied_weights_keys", None)
        if keys:
            names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
            pairs += [(locate_tensor(module, a), locate_tensor(module, b)) for a, b in keys.items() if {a, b} <= names]
    return list(dict.fromkeys(pairs))


@contextlib.contextmanager
def ties_applied(model: nn.Module) -> Iterator[None]:
    """Tie a model that is being loaded, which transformers does only at the end."""
    with contextlib.ExitStack() as undo:
        for (module, name), source in tied_parameters(model):
            undo.callback(own_parameters(module).__setitem__, name, getattr(module, name))
            own_parameters(module)[name] = getattr(*source)
        yield


def planned_dtypes(model: Any) -> dict[str, torch.dtype]:
    """The dtype in which transformers loads each tensor of an empty model. Some stay fp32 in a 16-bit model."""
    is_kept = float32_keys(model, model.config.dtype)
    return {key: torch.float32 if is_kept(key) else tensor.dtype for key, tensor in model.state_dict().items()}
