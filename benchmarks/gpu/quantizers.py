"""Quantizing and dequantizing: blocks of optimizer state, and activations."""

from collections.abc import Callable
from functools import partial

import torch

from qtensor import ops
from qtensor.kernels import reference
from qtensor.kernels.activations import ActivationQuantizer

from .tasks import Implementation, Task, Trial, relative_error

_FORMAT = "power", True, 256
_SHARE_TARGET = 0.8


def tasks(shape: tuple[int, int], device: str) -> list[Task]:
    def blocks(direction: str) -> Task:
        set_up = partial(_blocks, direction, shape, device)
        ours = Implementation("qtensor", set_up, tolerance=0.02)
        peer = Implementation("bitsandbytes", partial(set_up, bitsandbytes=True), "bitsandbytes")
        return Task(f"{direction} blocks", [ours, peer], {}, _SHARE_TARGET)

    def activations(name: str, static: bool, rotation: int) -> Task:
        ours = Implementation("qtensor", partial(_activations, static, rotation, shape, device), tolerance=1e-3)
        return Task(f"activations, {name}", [ours], {}, _SHARE_TARGET)

    return [
        blocks("quantize"),
        blocks("dequantize"),
        activations("static", True, 1),
        activations("rotated", True, 64),
        activations("dynamic", False, 1),
    ]


def _blocks(direction: str, shape: tuple[int, int], device: str, *, bitsandbytes: bool = False) -> Trial:
    values = torch.randn(shape, device=device)
    if bitsandbytes:
        from bitsandbytes import functional

        quantize: Callable = partial(functional.quantize_blockwise, values, blocksize=_FORMAT[2])
        dequantize: Callable = partial(functional.dequantize_blockwise, *quantize())
    else:
        quantize = partial(ops.quantize_blocks, values, *_FORMAT)
        dequantize = partial(ops.dequantize_blocks, *quantize(), *_FORMAT)
    error = relative_error(dequantize(), values)
    return Trial(quantize if direction == "quantize" else dequantize, error, _bytes(values))


def _activations(static: bool, rotation: int, shape: tuple[int, int], device: str) -> Trial:
    x, smoothing = torch.randn(shape, dtype=torch.bfloat16, device=device), torch.rand(shape[1], device=device) + 0.5
    scale, zero_point = torch.tensor([0.04], device=device), torch.tensor([3], dtype=torch.int32, device=device)
    arguments = x, smoothing, rotation, scale if static else None, zero_point if static else None
    call = partial(ops.quantize_activations, *arguments)
    expected, _ = reference.quantize_activations(x, ActivationQuantizer(*arguments[1:]))
    return Trial(call, relative_error(call()[0], expected), _bytes(x))


def _bytes(values: torch.Tensor) -> int:
    """The bytes of the floats and of their codes."""
    return values.nbytes + values.numel()
