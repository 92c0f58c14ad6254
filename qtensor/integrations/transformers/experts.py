"""The forward pass of int8 experts, where transformers would copy an expert for each token and slot."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...tensors.int8.expert_ops import routed_linear, takes_ids
from ...tensors.int8.weight import Int8Weight
from ..wrapping import wraps

# `auto` may pick `batched_mm`. Before it existed, `generate` switched to that on any accelerator.
_COPYING = ("auto", "batched_mm")
_MAX_IDS = 2048  # beyond this, as for a prompt, the rows are better sorted once for both matmuls


@wraps("transformers.integrations.moe:ExpertsInterface.get_interface")
def _get_forward(get_forward: Callable, interface: Any, experts_implementation: str, default: Callable) -> Callable:
    forward = get_forward(interface, experts_implementation, default)
    if experts_implementation not in _COPYING:
        return forward
    return functools.partial(_forward, forward, interface["grouped_mm"])


def _forward(
    chosen: Callable, grouped: Callable, experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Leave float experts to the chosen function. Int8 ones take their ids if they can, and are grouped otherwise."""
    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    is_plain = not hasattr(experts, "parametrizations")  # reading a weight would compute one, such as LoRA's
    up, down = (getattr(experts, name, None) if is_plain else None for name in (up_name, "down_proj"))
    if not (isinstance(up, Int8Weight) and isinstance(down, Int8Weight)):
        return chosen(experts, hidden_states, top_k_index, top_k_weights)
    can_take_ids = takes_ids(up, experts.is_transposed) and takes_ids(down, experts.is_transposed)
    if not (can_take_ids and _is_short_inference(top_k_index)):
        return grouped(experts, hidden_states, top_k_index, top_k_weights)

    ids = top_k_index.reshape(-1)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    # With expert parallelism, an id past the last stands for an expert of another rank, and has a weight of zero.
    local_ids = ids.clamp(max=len(up.codes) - 1) if experts.has_bias or has_norm else ids
    with _compat.no_torch_function():
        dtype = up.dtype
    rows = routed_linear(hidden_states.to(dtype), ids, up)
    if experts.has_bias:
        rows += getattr(experts, f"{up_name}_bias")[local_ids]
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = routed_linear(rows.to(dtype), ids, down)
    if experts.has_bias:
        rows += experts.down_proj_bias[local_ids]
    if has_norm:
        rows = experts._apply_post_expert_norm(rows, local_ids)
    weighted = rows.view(*top_k_index.shape, rows.shape[1]) * top_k_weights.unsqueeze(-1)
    return weighted.sum(dim=1).to(hidden_states.dtype)


def _is_short_inference(ids: Tensor) -> bool:
    if torch.is_grad_enabled() or _compat.is_forward_ad_active():
        return False
    if not torch.compiler.is_compiling():
        return not _compat.is_jit_tracing() and ids.numel() <= _MAX_IDS
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which imports SymPy

    return statically_known_true(ids.numel() <= _MAX_IDS)  # a guard would limit an exported program's sizes
