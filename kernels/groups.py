"""The groups of a grouped matmul: consecutive rows of the input, each multiplied by one expert's weight."""

from collections.abc import Callable, Iterator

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
