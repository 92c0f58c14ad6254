"""The ops of a mixture of experts: an int8 linear layer for each expert, with rows that are sorted or carry its id."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backend import kernel, planner
from ..kernels.activations import ActivationQuantizer
from .launch_cache import LaunchCache, needed_no_copy
from .library import FLOAT_DTYPES, FP32, INT8, INT32, define
from .linear import QUANTIZER_SCHEMA, check_in_features, check_rotation
from .validation import readable, readable_or_none

_EXPERTS_SCHEMA = f"{QUANTIZER_SCHEMA}, Tensor codes, Tensor scale"

_launches = LaunchCache(capacity=1 << 12, depth=4)  # by kernel and codes


def run_grouped_linear(x: Tensor, offsets: Tensor, *experts: Any) -> Tensor:
    """Apply expert `e` to the rows from `offsets[e - 1]` to `offsets[e]`, and give the remaining rows zeros.

    Every tensor but `x` has a leading dimension of experts. Bad offsets are refused on the CPU. Elsewhere that would
    synchronize, so the kernels clamp them.
    """
    launch, operands = _find_launch("int8_grouped_linear", _validate_offsets, x, offsets, *experts)
    check_offsets(operands[1], x.size(0))
    return launch(*operands)


def run_routed_linear(x: Tensor, ids: Tensor, *experts: Any) -> Tensor:
    """Give a row for each id: that expert's output, or zeros if it names none, as one of another rank does.

    Each row of `x` serves `len(ids) / len(x)` consecutive ids. This is for decoding: the ids are sorted on every call,
    and on a GPU in a time that grows with the square of their number.
    """
    launch, operands = _find_launch("int8_routed_linear", _validate_ids, x, ids, *experts)
    return launch(*operands)


int8_grouped_linear = define(
    f"int8_grouped_linear(Tensor x, Tensor offsets, {_EXPERTS_SCHEMA}) -> Tensor",
    lambda x, *operands: x.new_empty((x.shape[0], operands[-2].shape[1])),
)(run_grouped_linear)

int8_routed_linear = define(
    f"int8_routed_linear(Tensor x, Tensor ids, {_EXPERTS_SCHEMA}) -> Tensor",
    lambda x, ids, *operands: x.new_empty((ids.shape[0], operands[-2].shape[1])),
)(run_routed_linear)


def _find_launch(
    name: str, validate_routing: Callable[..., Tensor], x: Tensor, routing: Tensor, *experts: Any
) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """Return the launch that was planned for these operands, or a new one, and what to call it with."""
    smoothing, rotation, input_scale, zero_point, codes, scale = experts
    tensors = smoothing, input_scale, zero_point, codes, scale
    key, settings = (name, id(codes)), (rotation, input_scale is None)
    bound = [each for each in tensors if each is not None]
    launch = _launches.get(key, settings, bound, (x, routing))
    if launch is not None:
        return launch, (x, routing, ActivationQuantizer(smoothing, rotation, input_scale, zero_point), codes, scale)
    rows, quantizer, *weight = _validate(x, *experts)
    operands = rows, validate_routing(routing, x, len(codes)), quantizer, *weight
    plan = planner(name, x.device.type)
    launch = (plan and plan(*operands)) or torch.no_grad()(kernel(name, x.device.type))
    validated = *operands[:2], quantizer.smoothing, quantizer.input_scale, quantizer.zero_point, *weight
    if needed_no_copy(validated, (x, routing, *tensors)):
        _launches.put(key, settings, bound, (x, routing), launch)
    return launch, operands


def _validate(x: Tensor, *experts: Any) -> tuple[Tensor, ActivationQuantizer, Tensor, Tensor]:
    smoothing, rotation, input_scale, zero_point, codes, scale = experts
    if x.ndim != 2 or codes.ndim != 3:
        raise ValueError(f"A grouped matmul takes a 2-D input and a 3-D weight, not {x.ndim}-D and {codes.ndim}-D.")
    M, (E, N, K), device = x.size(0), codes.shape, x.device
    check_rotation(rotation)
    check_in_features(K)
    return (
        readable("the input", x, (M, K), FLOAT_DTYPES, device),
        ActivationQuantizer(
            readable("smoothing", smoothing, (E, K), FP32, device),
            rotation,
            readable_or_none("input_scale", input_scale, (E,), FP32, device),
            readable_or_none("zero_point", zero_point, (E,), INT32, device),
        ),
        readable("the weight", codes, (E, N, K), INT8, device),
        readable("the weight's scale", scale, (E, N), FP32, device),
    )


def _validate_offsets(offsets: Tensor, x: Tensor, experts: int) -> Tensor:
    return readable("offsets", offsets, (experts,), INT32, x.device)


def _validate_ids(ids: Tensor, x: Tensor, experts: int) -> Tensor:
    ids = readable("ids", ids, (ids.numel(),), (torch.int64, torch.int32), x.device)
    if len(ids) != len(x) and not (0 < len(x) < len(ids) and len(ids) % len(x) == 0):
        raise ValueError(f"The number of ids must be a multiple of the input's {len(x)} rows, but is {len(ids)}.")
    return ids


def check_offsets(offsets: Tensor, rows: int) -> None:
    ends = offsets.tolist() if offsets.is_cpu else []
    bounds = [0, *ends, rows]
    if bounds != sorted(bounds):
        raise ValueError(
            f"offsets must be the groups' cumulative ends, which never decrease and lie between 0 and the input's "
            f"{rows} rows, but are {ends}. Pass counts.cumsum(0)."
        )
