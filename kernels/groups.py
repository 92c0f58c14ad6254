"""The groups of a grouped matmul: consecutive rows of the input, each multiplied by one expert's weight."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .activations import ActivationQuantizer


def group_rows(offsets: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """Yield each group that is not empty, with its rows. This synchronizes with the device.

    Every backend reads bad offsets this way: each is clamped between the end of the previous group and `rows`.
    """
    start = 0
    for group, offset in enumerate(offsets.tolist()):
        end = min(offset, rows)
        if end > start:
            yield group, slice(start, end)
            start = end


def group_quantizer(stacked: ActivationQuantizer, group: int) -> ActivationQuantizer:
    smoothing, rotation, *static = stacked
    input_scale, zero_point = (None if each is None else each[group : group + 1] for each in static)
    return ActivationQuantizer(smoothing[group], rotation, input_scale, zero_point)


def looped_linear(int8_linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Build an `int8_grouped_linear` that calls `int8_linear` for each group. Rows past the last group are zero."""

    def linear(x: Tensor, offsets: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor) -> Tensor:
        output = x.new_empty((len(x), codes.shape[1])).zero_()
        for group, rows in group_rows(offsets, len(x)):
            output[rows] = int8_linear(x[rows], group_quantizer(quantizer, group), codes[group], scale[group], None)
        return output

    return linear


def sorting_linear(int8_grouped_linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Build an `int8_routed_linear` that sorts the rows into groups. An id that names no expert gives zeros."""

    def linear(x: Tensor, ids: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor) -> Tensor:
        experts = torch.arange(len(codes), dtype=ids.dtype, device=ids.device)
        ordered, order = ids.masked_fill(ids < 0, len(codes)).sort()
        offsets = torch.searchsorted(ordered, experts, right=True, out_int32=True)
        rows = x.index_select(0, order // (len(ids) // len(x)) if 0 < len(x) < len(ids) else order)
        output = int8_grouped_linear(rows, offsets, quantizer, codes, scale)
        return torch.empty_like(output).index_copy_(0, order, output)

    return linear
