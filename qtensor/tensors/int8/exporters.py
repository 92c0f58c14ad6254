"""What TorchScript's tracer needs, for ONNX too. It does not know about tensor subclasses."""

import sys

import torch

from ... import _compat
from .weight import Int8Weight

_get_tracing_state = _compat.private("torch._C:_get_tracing_state")
_set_tracing_state = _compat.private("torch._C:_set_tracing_state")


def check_not_onnx() -> None:
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export() and not torch.compiler.is_exporting():
        raise NotImplementedError(
            "torch.onnx.export(..., dynamo=False) cannot express an Int8Weight layer: it would leave out the "
            "quantization of its input. Pass dynamo=True, which is the default."
        )


def prepare_for_jit_trace(weight: Int8Weight, needs_grad: bool) -> None:
    """Give the weight a storage that holds its float values, since `torch.jit.save` reads every parameter's memory."""
    if needs_grad:
        raise NotImplementedError(
            "torch.jit.trace cannot record the gradient of an Int8Weight layer. Trace it under torch.no_grad()."
        )
    tracing_state = _get_tracing_state()
    _set_tracing_state(None)
    try:
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            values = weight.dequantize()
            with _compat.no_torch_dispatch():
                weight.set_(values.untyped_storage(), 0, weight.shape, weight.stride())
    finally:
        _set_tracing_state(tracing_state)
