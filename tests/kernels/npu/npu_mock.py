"""A mock of torch_npu on CPU tensors. It does the documented arithmetic, and refuses undocumented arguments."""

import contextlib
import importlib
import os
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch import bfloat16, float16, float32, int8, int32, int64

from qtensor import backend

A2, P310 = "Ascend910B3", "Ascend310P3"

# npu_quant_matmul, by output dtype and whether there are per-token scales: the dtypes of the scale and of the bias.
_MATMUL_DTYPES = {
    (float16, False): ({int64, float32}, {int32}),
    (bfloat16, False): ({float32, bfloat16}, {int32, bfloat16, float32}),
    (bfloat16, True): ({float32, bfloat16}, {int32, bfloat16, float32}),
    (float16, True): ({float32}, {int32, float16, float32}),
    (int32, False): ({float32, bfloat16}, {int32}),
}
_KEPT_SCALE_BITS = 0xFFFF_E000


class MockStream:
    def __init__(self, name, log):
        self.name, self._log = name, log

    def wait_stream(self, other):
        self._log.append(f"{self.name} waits for {other.name}")


class MockTorchNpu:
    __spec__ = None

    def __init__(self, chip):
        self.chip, self.log = chip, []
        self.nz_storages = weakref.WeakSet()
        self._stream = MockStream("main", self.log)
        self.npu = SimpleNamespace(
            config=SimpleNamespace(allow_internal_format=chip == P310),
            is_available=lambda: True,
            get_device_name=lambda index: chip,
            current_stream=lambda device: self._stream,
            Stream=lambda device: MockStream("side", self.log),
            stream=lambda stream: mock.patch.object(self, "_stream", stream),
        )

    def _npu_getOption(self, name):
        assert name == "ALLOW_INTERNAL_FORMAT"
        return b"enable" if self.npu.config.allow_internal_format else b"disable"

    def _record(self, name, *tensors):
        self.log.append(name)
        assert self.chip == A2 or all(tensor.dtype != bfloat16 for tensor in tensors)

    def npu_quantize(self, input, scales, zero_points, dtype, axis=1, div_mode=True):
        self._record("npu_quantize", input)
        assert (dtype, axis, div_mode) == (torch.qint8, -1, False)
        assert input.dtype in (float32, float16, bfloat16)
        assert (scales.shape, scales.dtype) == (input.shape[-1:], input.dtype)
        assert zero_points is None or (zero_points.shape, zero_points.dtype) == (scales.shape, scales.dtype)
        levels = input.float() * scales.float() + (0 if zero_points is None else zero_points.float())
        return levels.round().clamp(-128, 127).to(int8)

    def npu_dynamic_quant(self, input, *, smooth_scales=None):
        self._record("npu_dynamic_quant", input)
        assert input.ndim > 1 and input.dtype in (float16, bfloat16)
        smoothed = input.float()
        if smooth_scales is not None:
            assert self.chip == A2 and (smooth_scales.shape, smooth_scales.dtype) == (input.shape[-1:], input.dtype)
            smoothed = smoothed * smooth_scales.float()
        scale = smoothed.abs().amax(dim=-1) / 127
        return (smoothed / scale[..., None]).nan_to_num().round().to(int8), scale

    def npu_trans_quant_param(self, scale):
        self._record("npu_trans_quant_param")
        assert scale.dtype == float32 and scale.ndim == 1
        return (scale.view(int32).long() & _KEPT_SCALE_BITS) + 2**46

    def npu_format_cast(self, input, acl_format):
        self._record("npu_format_cast")
        assert acl_format == 29 and input.is_contiguous()
        output = input.clone()
        if self.npu.config.allow_internal_format:
            self.nz_storages.add(output.untyped_storage())
        return output

    def npu_prefetch(self, input, dependency, max_size):
        self._record(f"npu_prefetch of {max_size} bytes on {self._stream.name}")
        assert self.chip == A2 and max_size > 0 and input.untyped_storage() in self.nz_storages

    def npu_quant_matmul(self, x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
        self._record("npu_quant_matmul", scale)
        assert x1.dtype == x2.dtype == int8 and 2 <= x1.ndim <= 6 and x1.numel() and x2.numel()
        K, N = x2.shape
        assert x1.shape[-1] == K and max(K, N) <= 65_535
        assert x2.untyped_storage() in self.nz_storages and (x2 if self.chip == A2 else x2.T).is_contiguous()
        scale_dtypes, bias_dtypes = _MATMUL_DTYPES[output_dtype, pertoken_scale is not None]
        assert scale.dtype in scale_dtypes and scale.shape in ((1,), (N,))
        assert bias is None or (bias.dtype in bias_dtypes and bias.shape == (N,))
        assert pertoken_scale is None or (pertoken_scale.dtype, pertoken_scale.shape) == (float32, x1.shape[-2:-1])
        assert self.chip == A2 or (output_dtype == float16 and pertoken_scale is None)

        sums = (x1.long() @ x2.long() + (bias if bias is not None and bias.dtype == int32 else 0)).to(int32)
        if output_dtype == int32:
            return sums
        output = sums * ((scale & _KEPT_SCALE_BITS).to(int32).view(float32) if scale.dtype == int64 else scale.float())
        if pertoken_scale is not None:
            output = output * pertoken_scale[:, None]
        return (output + bias if bias is not None and bias.dtype != int32 else output).to(output_dtype)

    def npu_grouped_matmul(self, x, weight, *, scale=None, per_token_scale=None, group_list, output_dtype, **grouping):
        self._record("npu_grouped_matmul")
        assert self.chip == A2 and grouping == {"split_item": 2, "group_type": 0, "group_list_type": 0}
        (rows,), (matrices,) = x, weight
        (M, K), (E, _, N) = rows.shape, matrices.shape
        assert rows.dtype == matrices.dtype == int8 and matrices.shape[1] == K and max(K, N) <= 65_535 and E <= 1024
        assert rows.is_contiguous() and matrices.untyped_storage() in self.nz_storages
        assert (group_list.dtype, group_list.shape) == (int64, (E,))
        counts = group_list.diff(prepend=group_list.new_zeros(1))
        assert (counts >= 0).all() and group_list[-1] == M

        experts = torch.repeat_interleave(counts)
        sums = (rows.long()[:, None] @ matrices.long()[experts])[:, 0].to(int32)
        if output_dtype == int32:
            assert scale is per_token_scale is None
            return [sums]
        (channel_scale,), (token_scale,) = scale, per_token_scale
        assert (channel_scale.dtype, channel_scale.shape) == (
            {bfloat16: bfloat16, float16: float32}[output_dtype],
            (E, N),
        )
        assert (token_scale.dtype, token_scale.shape) == (float32, (M,))
        return [(sums * channel_scale[experts].float() * token_scale[:, None]).to(output_dtype)]


@contextlib.contextmanager
def installed(chip):
    """Route int8 layers on the CPU through the NPU backend, with torch_npu mocked."""
    _unload_backend()
    torch_npu = sys.modules["torch_npu"] = sys.modules["torch_npu._C"] = MockTorchNpu(chip)
    try:
        importlib.import_module("qtensor.kernels.npu").DEVICE_TYPES = ("cpu",)
        with mock.patch.dict(os.environ, QTENSOR_BACKEND="npu"):
            yield torch_npu
    finally:
        _unload_backend()


def _unload_backend():
    for name in [name for name in sys.modules if name.startswith(("torch_npu", "qtensor.kernels.npu"))]:
        del sys.modules[name]
    forget_backend_choices()


def forget_backend_choices():
    for function in vars(backend).values():
        getattr(function, "cache_clear", lambda: None)()
