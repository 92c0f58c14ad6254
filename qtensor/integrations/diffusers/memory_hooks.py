"""Int8 weights under diffusers' hooks that save memory: group offloading, and layerwise casting."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...quantization.selection import has_int8
from ...tensors.int8.weight import Int8Weight
from ..wrapping import wraps


@wraps("diffusers.hooks.group_offloading:_apply_group_offloading")
def _offload_groups(offload: Callable, module: nn.Module, config: Any) -> None:
    """diffusers refuses too, but only once the float groups before the first int8 one have lost their weights."""
    if config.offload_to_disk_path and has_int8(module):
        raise ValueError(
            f"This {type(module).__name__} has int8 weights, which diffusers cannot offload to disk. "
            "Leave out offload_to_disk_path, to keep them in host memory."
        )
    offload(module, config)


@wraps("diffusers.hooks.group_offloading:_apply_to_inner_tensors")
def _move_inner_tensors(move: Callable, tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """A weight also holds what lets `unfuse_lora` undo a merge, which is not among the tensors that it declares."""
    if not isinstance(tensor, Int8Weight):
        return move(tensor, function)
    moved = tensor._map_inner(function)
    return tensor.detach() if moved.codes is tensor.codes else moved


@wraps("diffusers.hooks.group_offloading:_swap_wrapper_tensor")
def _swap(swap: Callable, parameter: Tensor, source: Tensor) -> None:
    """After a swap the weight would be no `nn.Parameter`. Nor can one be swapped that autograd or Dynamo refers to."""
    if isinstance(parameter, Int8Weight):
        parameter.data = source
    else:
        swap(parameter, source)


@wraps("diffusers.hooks.layerwise_casting:apply_layerwise_casting", in_place=True)
def _cast_layerwise(cast: Callable, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    if has_int8(module):
        raise ValueError(
            f"This {type(module).__name__} has int8 weights, which layerwise casting cannot store in another dtype. "
            "They take one byte each already, so leave it out."
        )
    cast(module, *args, **kwargs)
