"""The structure of a live model: its wrappers, adapters, linear layers, head and attention layers."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from .._compat import own_modules

_ADAPTED = ("base_model", "model", "base_layer")  # where PEFT's classes keep what they adapt


def unwrap(model: nn.Module, *, any_wrapper: bool = False) -> nn.Module:
    """Strip `torch.compile` and data parallelism, or with `any_wrapper` all that keeps its model in `.module`."""
    is_wrapper = any_wrapper or isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    inner = own_modules(model).get("_orig_mod")  # where torch.compile keeps it
    if inner is None and is_wrapper:
        inner = getattr(model, "module", None)
    return unwrap(inner, any_wrapper=any_wrapper) if isinstance(inner, nn.Module) else model


def is_peft(module: nn.Module) -> bool:
    """Whether PEFT added this module. Matching by package avoids importing it."""
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def adapter_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules of every adapter, active or not, and those that a trainable copy replaces."""
    if hasattr(module, "ln_tuning_layers"):  # its base layer never runs
        yield from module.modules()
        return
    is_wrapper = is_peft(module)
    for name, child in module.named_children():
        yield from child.modules() if is_wrapper and name not in _ADAPTED else adapter_modules(child)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is GPT-2's `[K, N]` linear layer. Matching by name avoids importing transformers."""
    return any(cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.") for cls in type(module).__mro__)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_block_list(module: nn.Module, kinds: Any = nn.ModuleList | nn.Sequential) -> bool:
    """Whether it lists modules that have several weight matrices each, unlike the layers of one MLP, or heads."""
    blocks = module.children() if isinstance(module, kinds) else ()
    return any(sum(weight.ndim > 1 for weight in block.parameters()) > 1 for block in blocks)


def output_head(model: nn.Module) -> nn.Module | None:
    """The result of the outermost `get_output_embeddings`, which wrappers such as DDP do not forward."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return next((getter() for getter in getters if callable(getter)), None)


def has_tied_head(model: Any) -> bool:
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def attention_layers(model: nn.Module) -> dict[str, Any]:
    """The innermost self-attention modules that have an index in the KV cache, by name."""

    def attends(module: nn.Module) -> bool:
        has_index = isinstance(getattr(module, "layer_idx", None), int)
        return has_index and "Attention" in type(module).__name__ and not getattr(module, "is_cross_attention", False)

    modules = model.named_modules()
    return {name: module for name, module in modules if attends(module) and sum(map(attends, module.modules())) == 1}


def key_channels(attention: nn.Module) -> int | None:
    """KV heads × head dim, if the module has a separate key projection."""
    projection = getattr(attention, "k_proj", None)
    return None if projection is None else projection.weight.shape[0]


def head_mesh(attention: nn.Module) -> Any:
    """The device mesh over which tensor parallelism shards the attention heads, or None."""
    weights = (weight for weight in attention.parameters() if isinstance(weight, DTensor))
    mesh = next((weight.device_mesh for weight in weights if weight.placements[-1].is_shard(1)), None)
    return mesh[mesh.mesh_dim_names[-1]] if mesh is not None and mesh.ndim > 1 and mesh.mesh_dim_names else mesh
