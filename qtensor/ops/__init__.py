"""The kernels as `torch.ops.qtensor`, which tracing and compiling can see. kernels/reference.py defines each.

Fast kernels work on raw pointers, so every shape, dtype and device is checked here first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import kernel, planner
from ..kernels.activations import ActivationQuantizer
from ..kernels.adam import AdamOptions
from ..kernels.blocks import MAX_BLOCK_SIZE, QMAPS, scale_shape
from ..kernels.hadamard import MAX_ROTATION
from ..kernels.optim import Launch, StepOperands

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_IN_FEATURES = 65_536  # this many products of 255 × 128 still fit in int32

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FP32, _INT32, _INT8, _UINT8 = (torch.float32,), (torch.int32,), (torch.int8,), (torch.uint8,)

# torch.library.custom_op would add about 15 µs a call, as long as a small layer takes.
_library = torch.library.Library("qtensor", "DEF")


def _define(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # no output is differentiable
    torch.library.register_fake(f"qtensor::{name}", fake, lib=_library)
    return getattr(torch.ops.qtensor, name).default


def _expect(
    name: str, tensor: Tensor | None, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if tensor is not None and (tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != device):
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}, "
            f"but must be {' or '.join(map(str, dtypes))} of shape {list(shape)} on {device}."
        )


def _check_has_memory(name: str, tensor: Tensor) -> None:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"The storage of {name} of shape {list(tensor.shape)} has been freed. Bring it back first.")


def check_block_format(qmap: str, block_size: int) -> None:
    if qmap not in QMAPS:
        raise ValueError(f"qmap={qmap!r} is not a code table. Use one of {', '.join(map(repr, QMAPS))}.")
    if type(block_size) is not int or not 1 <= block_size <= MAX_BLOCK_SIZE or block_size & (block_size - 1):
        raise ValueError(f"block_size={block_size!r} is not supported. Use a power of two up to {MAX_BLOCK_SIZE}.")


def check_rotation(rotation: int) -> None:
    if type(rotation) is not int or not 1 <= rotation <= MAX_ROTATION or rotation & (rotation - 1):
        raise ValueError(
            f"rotation={rotation!r} is not supported. Use a power of two up to {MAX_ROTATION}, or 1 for none."
        )


def _quantize_blocks(values: Tensor, qmap: str, signed: bool, block_size: int) -> tuple[Tensor, Tensor]:
    check_block_format(qmap, block_size)
    rows, columns = values.shape
    _expect("values", values, (rows, columns), FLOAT_DTYPES, values.device)
    return kernel("quantize_blocks", values.device.type)(values.detach(), qmap, signed, block_size)


def _fake_quantize_blocks(values: Tensor, qmap: str, signed: bool, block_size: int) -> tuple[Tensor, Tensor]:
    scale = values.new_empty(scale_shape(values.shape, block_size), dtype=torch.float32)
    return values.new_empty(values.shape, dtype=torch.uint8), scale


def _dequantize_blocks(codes: Tensor, scale: Tensor, qmap: str, signed: bool, block_size: int) -> Tensor:
    check_block_format(qmap, block_size)
    rows, columns = codes.shape
    _expect("codes", codes, (rows, columns), _UINT8, codes.device)
    _expect("scale", scale, scale_shape(codes.shape, block_size), _FP32, codes.device)
    return kernel("dequantize_blocks", codes.device.type)(codes, scale, qmap, signed, block_size)


def _check_adam_tensors(tensors: StepOperands, block_size: int) -> None:
    param = tensors.param
    shape, device = param.shape, param.device
    _expect("a parameter", param, shape, FLOAT_DTYPES[1:] if tensors.corrections else FLOAT_DTYPES, device)
    _expect("a gradient", tensors.grad, shape, FLOAT_DTYPES, device)
    _expect("a step count", tensors.step, (), _FP32, device if not tensors.step.is_cpu else tensors.step.device)
    _check_has_memory("a parameter", param)
    _check_has_memory("a gradient", tensors.grad)
    for name, state, state_shape, dtypes in (
        ("a moment", tensors.moments, shape, _UINT8 if tensors.scales else _FP32),
        ("a moment's scale", tensors.scales, tensors.scales and scale_shape(shape, block_size), _FP32),
        ("a correction", tensors.corrections, shape, _INT8),
    ):
        for tensor in state:
            _check_has_memory(name, tensor)
            _expect(name, tensor, state_shape, dtypes, device)  # type: ignore[arg-type]
            if not tensor.is_contiguous():
                raise ValueError(f"{name} of shape {list(tensor.shape)} must be contiguous.")


def _adam_step(
    params: list[Tensor],
    grads: list[Tensor],
    steps: list[Tensor],
    moments: list[Tensor],
    scales: list[Tensor],
    corrections: list[Tensor],
    noise_keys: list[int],
    *options: Any,
) -> None:
    """Each list holds one field of `StepOperands` for all parameters, then the next: all first moments, all second."""
    count, settings = len(params), AdamOptions(*options)
    if not count:
        return
    check_block_format("power", settings.block_size)
    if (
        not count == len(grads) == len(steps) == len(noise_keys) / 3
        or len(moments) not in (2 * count, 3 * count)
        or len(scales) not in (0, len(moments))
        or len(corrections) not in (0, count, 2 * count)
        or len({param.device for param in params}) > 1
    ):
        raise ValueError("adam_step takes parameters on one device, each with the same kinds of state.")
    batch = [
        StepOperands(
            params[i],
            grads[i],
            steps[i],
            moments[i::count],
            scales[i::count],
            corrections[i::count],
            *noise_keys[i::count],
        )
        for i in range(count)
    ]
    for tensors in batch:
        _check_adam_tensors(tensors, settings.block_size)
    with torch.no_grad():
        kernel("adam_step", params[0].device.type)(batch, settings)
    torch.autograd.graph.increment_version([*params, *moments, *scales, *corrections])


def adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> None:
    """Step parameters that are on one device and have the same kinds of state."""
    params, grads, steps, moments, scales, corrections, *noise_keys = zip(*batch, strict=True)
    state = [
        [tensor for field in zip(*kind, strict=True) for tensor in field] for kind in (moments, scales, corrections)
    ]
    _adam_step_op(params, grads, steps, *state, [key for field in noise_keys for key in field], *options)


def plan_adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> Launch | None:
    """The step of parameters on one device, checked once for many calls, if their backend and layout allow that."""
    plan = planner("adam_step", batch[0].param.device.type)
    if plan is None or not all(tensors.param.is_contiguous() and tensors.grad.is_contiguous() for tensors in batch):
        return None
    for tensors in batch:
        _check_adam_tensors(tensors, options.block_size)
    return plan(batch, options)


def is_observed() -> bool:
    """Whether a compiler or a dispatch mode is watching. If not, the dispatcher's microseconds can be saved."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _check_input(
    x: Tensor, smoothing: Tensor, rotation: int, input_scale: Tensor | None, zero_point: Tensor | None
) -> None:
    check_rotation(rotation)
    device = smoothing.device
    _expect("the input", x, (*x.shape[:-1], smoothing.numel()), FLOAT_DTYPES, device)
    _expect("smoothing", smoothing, x.shape[-1:], _FP32, device)
    _expect("input_scale", input_scale, (1,), _FP32, device)
    _expect("zero_point", zero_point, (1,), _INT32, device)


def _check_weight(depth: int, device: torch.device, codes: Tensor, scale: Tensor, bias: Tensor | None) -> None:
    if not 0 < depth <= MAX_IN_FEATURES:
        raise ValueError(f"An int8 product takes 1 to {MAX_IN_FEATURES} input features, not {depth}.")
    _expect("the weight", codes, (scale.numel(), depth), _INT8, device)
    _check_has_memory("the weight", codes)
    _expect("the weight's scale", scale, codes.shape[:1], _FP32, device)
    _expect("the bias", bias, codes.shape[:1], FLOAT_DTYPES, device)


def fits_int8_linear(x: Tensor, codes: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernel can be called as it is, given a valid weight and a bias of the right shape."""
    for tensor in (x,) if bias is None else (x, bias):
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in FLOAT_DTYPES or tensor.device != codes.device:
            return False
        if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_neg() or not tensor.data_ptr():
            return False
    return bool(x.ndim and x.shape[-1] == codes.shape[1] <= MAX_IN_FEATURES and codes.data_ptr())


def _quantize_activations(
    x: Tensor, smoothing: Tensor, rotation: int, input_scale: Tensor | None, zero_point: Tensor | None
) -> tuple[Tensor, Tensor]:
    _check_input(x, smoothing, rotation, input_scale, zero_point)
    if x.ndim != 2 or not x.shape[1]:
        raise ValueError(f"quantize_activations takes a matrix with at least one column, not {list(x.shape)}.")
    return kernel("quantize_activations", x.device.type)(
        x.detach(), ActivationQuantizer(smoothing, rotation, input_scale, zero_point)
    )


def _int8_matmul(
    x_codes: Tensor,
    x_scale: Tensor,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (tokens, depth), device = x_codes.shape, x_codes.device
    _expect("the input", x_codes, (tokens, depth), _INT8, device)
    _expect("the input's scale", x_scale, (tokens,), _FP32, device)
    _expect("zero_point", zero_point, (1,), _INT32, device)
    _check_weight(depth, device, codes, scale, bias)
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"An int8 product gives fp32, bf16 or fp16, not {dtype}.")
    with torch.no_grad():
        return kernel("int8_matmul", device.type)(x_codes, x_scale, zero_point, codes, scale, bias, dtype)


def _int8_linear(
    x: Tensor,
    smoothing: Tensor,
    rotation: int,
    input_scale: Tensor | None,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
) -> Tensor:
    _check_input(x, smoothing, rotation, input_scale, zero_point)
    _check_weight(x.shape[-1], x.device, codes, scale, bias)
    with torch.no_grad():
        return kernel("int8_linear", x.device.type)(
            x, ActivationQuantizer(smoothing, rotation, input_scale, zero_point), codes, scale, bias
        )


quantize_blocks = _define(
    "quantize_blocks(Tensor values, str qmap, bool signed, int block_size) -> (Tensor, Tensor)",
    _quantize_blocks,
    _fake_quantize_blocks,
)
dequantize_blocks = _define(
    "dequantize_blocks(Tensor codes, Tensor scale, str qmap, bool signed, int block_size) -> Tensor",
    _dequantize_blocks,
    lambda codes, scale, *_: scale.new_empty(codes.shape),
)
_adam_step_op = _define(
    "adam_step(Tensor(a!)[] params, Tensor[] grads, Tensor[] steps, Tensor(b!)[] moments, Tensor(c!)[] scales, "
    "Tensor(d!)[] corrections, int[] noise_keys, Tensor lr, float beta1, float beta2, float eps, float weight_decay, "
    "bool decoupled_weight_decay, bool maximize, bool stochastic_round, int block_size) -> ()",
    _adam_step,
    lambda *_: None,
    torch.Tag.cudagraph_unsafe,  # unless the step counts are on the device
)
quantize_activations = _define(
    "quantize_activations(Tensor x, Tensor smoothing, int rotation, Tensor? input_scale, Tensor? zero_point) "
    "-> (Tensor, Tensor)",
    _quantize_activations,
    lambda x, smoothing, *_: (x.new_empty(x.shape, dtype=torch.int8), smoothing.new_empty(x.shape[0])),
)
int8_matmul = _define(
    "int8_matmul(Tensor x_codes, Tensor x_scale, Tensor? zero_point, Tensor codes, Tensor scale, Tensor? bias, "
    "ScalarType dtype) -> Tensor",
    _int8_matmul,
    lambda x, x_scale, zero_point, codes, scale, bias, dtype: x.new_empty((x.shape[0], codes.shape[0]), dtype=dtype),
)
int8_linear = _define(
    "int8_linear(Tensor x, Tensor smoothing, int rotation, Tensor? input_scale, Tensor? zero_point, Tensor codes, "
    "Tensor scale, Tensor? bias) -> Tensor",
    _int8_linear,
    lambda x, smoothing, rotation, input_scale, zero_point, codes, *_: x.new_empty((*x.shape[:-1], codes.shape[0])),
)
