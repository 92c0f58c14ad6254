"""Several tensors as one run of bytes, so that one collective moves them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def pack(tensors: Sequence[Tensor]) -> Tensor:
    # An empty or a one-element tensor can have any stride, and then cannot be viewed as bytes.
    flat = [tensor.contiguous().as_strided((tensor.numel(),), (1,)) for tensor in tensors]
    return torch.cat([tensor.view(torch.uint8) for tensor in flat])


def unpack(data: Tensor, layout: Iterable[Tensor]) -> list[Tensor]:
    """New tensors with the shapes and dtypes of those in `layout`."""
    tensors, start = [], 0
    for like in layout:
        tensors.append(data.new_empty(like.shape, dtype=like.dtype))
        if like.numel():
            tensors[-1].view(-1).view(torch.uint8).copy_(data[start : start + like.nbytes])
        start += like.nbytes
    return tensors
