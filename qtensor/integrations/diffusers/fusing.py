"""`fuse_qkv_projections` on int8 layers. diffusers copies their values into a new float layer."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import nn

from ...models.packed_state import add_unpack_hooks
from ...quantization.selection import is_int8
from ..wrapping import for_each_subclass, wrap, wraps

_PARTS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


@wraps("diffusers.models.attention_processor:Attention.fuse_projections")
def _fuse_projections(fuse: Callable, attention: Any, /, *args: Any, **kwargs: Any) -> None:
    earlier = set(attention.children())
    fuse(attention, *args, **kwargs)
    made = {name: layer for name, layer in attention.named_children() if name in _PARTS and layer not in earlier}
    for name, layer in made.items():
        weights = [getattr(attention, part).weight.detach() for part in _PARTS[name]]
        if not any(map(is_int8, weights)):
            continue
        joined = torch.cat(weights)
        if not is_int8(joined):
            for each in made:
                delattr(attention, each)
            attention.fused_projections = False
            raise ValueError(
                f"{', '.join(_PARTS[name])} of a {type(attention).__name__} cannot be fused in int8: they are not all "
                "int8, or quantize their inputs differently. Leave them unfused, or fuse first and then quantize."
            )
        layer.weight = nn.Parameter(joined, requires_grad=False)
        add_unpack_hooks(layer)


def _wrap_fusion(attention_class: type) -> None:
    if "fuse_projections" in vars(attention_class):
        wrap(attention_class, "fuse_projections", _fuse_projections)


@wrapt.when_imported("diffusers.models.attention")
def _wrap_each_family(module: ModuleType) -> None:
    if hasattr(module, "AttentionModuleMixin"):
        for_each_subclass(module.AttentionModuleMixin, _wrap_fusion)
