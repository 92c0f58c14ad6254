"""Layers that read one input share work, and still give exactly what each gives alone."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from qtensor import Int8Weight, ops
from qtensor.kernels.activations import LinearOperands

STATIC = {"input_scale": 0.03, "zero_point": 7}


def make_weight(N, K=64, **options):
    return Int8Weight.from_float(torch.randn(N, K), smoothing=torch.linspace(0.5, 2, K), **options)


def alone(x, weight):
    """The layer as two ops, which share nothing with other calls."""
    codes, scales = ops.quantize_activations(x, *weight._quantizer)
    return ops.int8_matmul(codes, scales, weight.zero_point, weight.codes, weight.scale, None, x.dtype)


@pytest.mark.parametrize("M", [1, 17])
@pytest.mark.parametrize("options", [[STATIC] * 3, [{"rotation": 16}, STATIC]], ids=["alike", "unlike"])
def test_one_launch_gives_what_each_layer_gives(backend, monkeypatch, M, options):
    monkeypatch.setenv("QTENSOR_BACKEND", backend.name)
    weights = [make_weight(N, **each).to(backend.device) for N, each in zip((48, 16, 20), options, strict=False)]
    tensors = [t for each in weights for t in LinearOperands(each._quantizer, each.codes, each.scale, None).tensors]
    for x in torch.randn(2, M, 64, device=backend.device).half():
        outputs = ops.int8_linears(x, [weight.rotation for weight in weights], tensors)
        assert all(torch.equal(output, alone(x, weight)) for output, weight in zip(outputs, weights, strict=True))
        weights[-1].smoothing.data.mul_(0.7)
        weights[0].codes.data.neg_()


def test_the_cpu_quantizes_a_shared_input_once():
    from qtensor.kernels.cpu.gemm import linear, reuse

    x, query, key = torch.randn(8, 64), make_weight(64), make_weight(16)
    F.linear(x, query)
    ctypes.c_float.from_address(linear._kept.address + reuse.copy_bytes(8, 64, 4)).value *= 2  # the first token's scale
    ratio = F.linear(x.clone(), key) / alone(x, key)
    F.linear(-x, query)  # leave nothing false behind
    assert ratio.nanmean(dim=1).tolist() == [2] + [1] * 7


CHANGES = {
    "in place": lambda x, weight: x.add_(1),
    "through data": lambda x, weight: x.data[5].neg_(),
    "through numpy": lambda x, weight: x.numpy().__setitem__((-1, -1), 3),
    "through a pointer": lambda x, weight: ctypes.memset(x.data_ptr() + 400, 0, 16),
    "to NaN": lambda x, weight: x.data[2, 7].fill_(torch.nan),
    "of the smoothing": lambda x, weight: weight.smoothing.data[-1].mul_(3),
    "of the input's scale": lambda x, weight: weight.input_scale.data.mul_(2),
    "of the zero point": lambda x, weight: weight.zero_point.data.add_(50),
    "of the rotation": lambda x, weight: make_weight(16, 68, rotation=4, **STATIC),
    "to per-token scales": lambda x, weight: make_weight(16, 68),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.inference_mode()
def test_no_change_between_two_layers_is_missed(change):
    x, query, key = torch.randn(8, 68), make_weight(68, 68, **STATIC), make_weight(16, 68, **STATIC)
    F.linear(x, query)
    before, changed = F.linear(x, key), change(x, key)
    key = changed if isinstance(changed, Int8Weight) else key
    torch.testing.assert_close(after := F.linear(x, key), alone(x, key), rtol=0, atol=0, equal_nan=True)
    assert not torch.equal(before, after)


def test_threads_keep_their_inputs_apart():
    weights = make_weight(256, 256), make_weight(64, 256)

    def is_exact(x):
        return all(torch.equal(F.linear(x, weight), alone(x, weight)) for weight in weights * 2)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_exact, torch.randn(12, 40, 256)))
