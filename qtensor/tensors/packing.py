"""Packing several tensors into one byte vector, so that one collective can move them."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor


def pack(tensors: Iterable[Tensor]) -> Tensor:
    # An empty or a one-element tensor can have any stride, and then cannot be viewed as bytes.
    flat = [tensor.contiguous().as_strided((tensor.numel(),), (1,)) for tensor in tensors]
    return torch.cat([tensor.view(torch.uint8) for tensor in flat])


def unpack(data: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return new tensors with the names, shapes and dtypes of those in `like`.

    If `data` is a stack of packed vectors, each tensor gets the same leading dimensions.
    """
    stack = data.shape[:-1]
    tensors = {}
    start = 0
    for name, template in like.items():
        tensors[name] = data.new_empty(stack + template.shape, dtype=template.dtype)
        if template.numel():
            tensors[name].view(*stack, -1).view(torch.uint8).copy_(data[..., start : start + template.nbytes])
        start += template.nbytes
    return tensors
