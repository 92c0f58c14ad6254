"""The forward pass of int8 experts, where transformers would copy an expert for each token and slot."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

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
    return functools.partial(_forward, forward, interface, experts_implementation)


def _forward(
    chosen: Callable,
    interface: Any,
    implementation: str,
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Leave float experts to the chosen function. Int8 ones take their ids if they can, and are grouped otherwise."""
    inputs = experts, hidden_states, top_k_index, top_k_weights
    # Reading a parametrized weight, such as one with a LoRA, would compute it.
    stacks = (getattr(experts, name, None) for name in _stack_names(experts) if not is_parametrized(experts, name))
    int8_stacks = [each for each in stacks if isinstance(each, Int8Weight)]
    if not int8_stacks:
        return chosen(*inputs)
    can_take_ids = _is_short_inference(top_k_index) and all(takes_ids(w, experts.is_transposed) for w in int8_stacks)
    if can_take_ids and (len(int8_stacks) == 2 or _gathers_floats(implementation, experts, hidden_states, top_k_index)):
        return _forward_by_ids(*inputs)
    return interface["grouped_mm"](*inputs)


def _stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _gathers_floats(implementation: str, experts: Any, hidden_states: Tensor, top_k_index: Tensor) -> bool:
    """A float stack follows transformers' choice, since its grouped matmul may synchronize."""
    from transformers.integrations import moe

    if implementation == "auto":
        implementation = moe.get_best_experts_implementation(experts, hidden_states, top_k_index)
    return implementation == "batched_mm"


def _forward_by_ids(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    (up_name, down_name), ids = _stack_names(experts), top_k_index.reshape(-1)
    rows = _project(experts, up_name, hidden_states, ids)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = _project(experts, down_name, rows, ids)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, _local_ids(experts, ids))
    weighted = rows.view(*top_k_index.shape, rows.shape[1]) * top_k_weights.unsqueeze(-1)
    return weighted.sum(dim=1).to(hidden_states.dtype)


def _project(experts: Any, name: str, x: Tensor, ids: Tensor) -> Tensor:
    """Give a row for each id. Each row of `x` serves an equal share of them."""
    weight = getattr(experts, name)
    with _compat.no_torch_function():
        dtype = weight.dtype
    if isinstance(weight, Int8Weight):
        rows = routed_linear(x.to(dtype), ids, weight)
    else:
        matrices = weight[_local_ids(experts, ids)]
        repeated = x.to(dtype).repeat_interleave(ids.shape[0] // max(x.shape[0], 1), dim=0)
        rows = torch.bmm(repeated[:, None], matrices if experts.is_transposed else matrices.mT)[:, 0]
    return rows.add_(getattr(experts, f"{name}_bias")[_local_ids(experts, ids)]) if experts.has_bias else rows


def _local_ids(experts: Any, ids: Tensor) -> Tensor:
    """With expert parallelism, an id past the last stands for an expert of another rank, and has a weight of zero."""
    return ids.clamp(max=experts.num_experts - 1)


def _is_short_inference(ids: Tensor) -> bool:
    if torch.is_grad_enabled() or _compat.is_forward_ad_active():
        return False
    if not torch.compiler.is_compiling():
        return not _compat.is_jit_tracing() and ids.numel() <= _MAX_IDS
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which imports SymPy

    return statically_known_true(ids.numel() <= _MAX_IDS)  # a guard would limit an exported program's sizes
