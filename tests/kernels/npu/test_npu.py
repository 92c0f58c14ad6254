"""Int8 layers through the NPU backend. Results are also checked on a real NPU, if there is one."""

import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.testing import assert_close

import qtensor
from qtensor import Int8Weight, backend, ops
from qtensor.kernels import reference
from qtensor.kernels.activations import ActivationQuantizer, Int8Input
from tests.kernels import cases
from tests.kernels.npu import npu_mock
from tests.kernels.npu.npu_mock import A2, P310
from tests.tiny_models import relative_error

# The NPU adds the zero point before it rounds ties to even, so only an even one gives exactly the reference's codes.
STATIC = {"input_scale": 2.0**-5, "zero_point": -10}
every_mode = pytest.mark.parametrize("mode", [STATIC, {}], ids=["static", "dynamic"])


@pytest.fixture
def a2():
    with npu_mock.installed(A2) as torch_npu:
        yield torch_npu


@pytest.fixture(params=[(A2, bfloat16), (A2, float16), (A2, float32), (P310, float16), (P310, float32), None], ids=str)
def device_and_dtype(request):
    """Each mocked chip with each dtype that it supports, and a real NPU."""
    if request.param is None:
        if reason := qtensor.backends()["npu"]:
            pytest.skip(f"needs an NPU: {reason}")
        yield "npu", float16
        return
    chip, dtype = request.param
    with npu_mock.installed(chip):
        yield "cpu", dtype


def make_layer(mode, dtype, outputs=24, inputs=64):
    """An int8 layer whose smoothing is in powers of two, which 16-bit floats hold exactly."""
    layer = nn.Linear(inputs, outputs, dtype=dtype).requires_grad_(False)
    weight = Int8Weight.from_float(layer.weight, smoothing=2.0 ** torch.randint(-1, 2, (inputs,)), **mode)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def make_input(*shape, dtype):
    return (torch.randint(-31, 32, shape) / 16).to(dtype)


def reference_output(layer, x):
    weight = layer.weight
    inputs = weight.smoothing, 1, weight.input_scale, weight.zero_point
    return reference.int8_linear(x, ActivationQuantizer(*inputs), weight.codes, weight.scale, layer.bias)


def assert_near(output, expected):
    """Allow for rounding the 19-bit scale, the matmul's output, and its sum with the bias."""
    tolerance = 2 * max(torch.finfo(expected.dtype).eps, 1e-6)
    assert_close(output.cpu(), expected, rtol=tolerance, atol=tolerance / 2)


def assert_matches_the_reference(layer, x, device="cpu"):
    expected = reference_output(layer, x)
    assert_near(layer.to(device)(x.to(device)), expected)


@pytest.mark.parametrize("batch", [(), (0,), (1,), (2, 5)])
@pytest.mark.parametrize("has_bias", [True, False])
@every_mode
def test_a_layer_matches_the_reference(device_and_dtype, mode, has_bias, batch):
    device, dtype = device_and_dtype
    layer, x = make_layer(mode, dtype), make_input(*batch, 64, dtype=dtype)
    x[..., 0] = 127 / 32 / layer.weight.smoothing[0].item()  # so that dynamic scales are exact too
    layer.bias = layer.bias if has_bias else None
    assert_matches_the_reference(layer, x, device)


@pytest.mark.parametrize("rotation", [1, 32])
@pytest.mark.parametrize("static", [True, False])
def test_codes_are_within_one_step_of_the_reference_for_any_smoothing(device_and_dtype, static, rotation):
    device, dtype = device_and_dtype
    x, smoothing = torch.randn(9, 70).to(dtype), torch.rand(70) + 0.5
    mode = (torch.tensor([0.03]), torch.tensor([11], dtype=torch.int32)) if static else (None, None)
    on_device = [tensor if tensor is None else tensor.to(device) for tensor in mode]
    codes, scale = ops.quantize_activations(x.to(device), smoothing.to(device), rotation, *on_device)
    expected_codes, expected_scale = reference.quantize_activations(x, ActivationQuantizer(smoothing, rotation, *mode))
    assert (codes.cpu().int() - expected_codes).abs().max() <= 1
    assert_close(scale.cpu(), expected_scale, rtol=2**-8 if rotation == 1 else 2**-7, atol=0)  # a matmul rounds too


def test_per_token_scales_combine_with_a_zero_point_and_a_bias(device_and_dtype):
    device, dtype = device_and_dtype
    x_codes, codes = (cases.random_codes(shape, torch.Generator()) for shape in [(5, 40), (7, 40)])
    zero_point = torch.tensor([-100], dtype=torch.int32)
    arguments = x_codes, torch.rand(5) / 100, zero_point, codes, torch.rand(7) / 1000, torch.randn(7)
    output = ops.int8_matmul(*(tensor.to(device) for tensor in arguments), dtype)
    assert_near(output, reference.int8_matmul(Int8Input(*arguments[:3]), *arguments[3:], dtype))


def test_input_that_is_already_quantized_gives_the_same_output(device_and_dtype):
    device, dtype = device_and_dtype
    layer, x = make_layer(STATIC, dtype).to(device), torch.randn(2, 3, 64).to(device, dtype)
    assert torch.equal(layer(layer.weight.quantize_input(x)), layer(x))


def test_the_zero_point_becomes_an_int32_bias_once(a2):
    codes, scale = torch.tensor([[1, 2], [-3, 4]], dtype=torch.int8), torch.tensor([0.5, 0.25])
    weight = Int8Weight.from_codes(codes, scale, input_scale=0.5, zero_point=2, dtype=bfloat16)
    bias = nn.Parameter(torch.tensor([1.0, -2.0], dtype=bfloat16), requires_grad=False)
    a2.npu_quant_matmul = spy = mock.Mock(wraps=a2.npu_quant_matmul)
    for _ in range(2):
        assert F.linear(torch.tensor([[1.0, 3.0]], dtype=bfloat16), weight, bias).tolist() == [[4.5, 0.25]]
    first, second = (call.kwargs["bias"] for call in spy.call_args_list)
    assert first is second
    assert first.tolist() == [-2 * 3, -2 * 1]


def test_a_row_of_zero_weights_keeps_its_bias(device_and_dtype):
    device, dtype = device_and_dtype
    values = torch.randn(3, 64).index_fill(0, torch.tensor([1]), 0).to(dtype)
    weight = Int8Weight.from_float(values, **STATIC).to(device)
    bias = nn.Parameter(torch.tensor([0.0, 3.0, 0.0], dtype=dtype, device=device), requires_grad=False)
    assert F.linear(torch.randn(2, 64).to(device, dtype), weight, bias)[:, 1].tolist() == [3, 3]


@pytest.mark.parametrize(("outputs", "inputs"), [(70_000, 4), (1, 65_536), (1, 1)])
def test_layers_at_and_beyond_the_operators_limits_work(device_and_dtype, outputs, inputs):
    device, dtype = device_and_dtype
    assert_matches_the_reference(make_layer(STATIC, dtype, outputs, inputs), make_input(2, inputs, dtype=dtype), device)


@pytest.mark.parametrize("mode", [{"input_scale": 1.0}, {}], ids=["static", "dynamic"])
def test_multipliers_beyond_fp16_do_not_overflow(a2, mode):
    weight = Int8Weight.from_codes(
        torch.ones(1, 2, dtype=torch.int8), torch.ones(1), smoothing=torch.full((2,), 2.0**17), dtype=float16, **mode
    )
    assert F.linear(torch.tensor([[127 * 2.0**-17, 2.0**-17]], dtype=float16), weight).item() == 128


def test_fp16_scales_are_rounded_rather_than_truncated(a2):
    scale = torch.tensor([1 - 2.0**-20])
    weight = Int8Weight.from_codes(torch.ones(1, 1, dtype=torch.int8), scale, input_scale=1.0, dtype=float16)
    assert F.linear(torch.tensor([[127.0]], dtype=float16), weight).item() == 127


def test_bf16_on_a_310p_is_refused():
    with npu_mock.installed(P310), pytest.raises(ValueError, match="Cast the model to fp16"):
        make_layer(STATIC, bfloat16)(torch.ones(1, 64, dtype=bfloat16))


@pytest.mark.parametrize(("mode", "quantizer"), [(STATIC, "npu_quantize"), ({}, "npu_dynamic_quant")])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_later_calls_prepare_nothing(a2, mode, quantizer, context):
    with context():
        layer = make_layer(mode, float16)
        layer.weight.codes.neg_()  # the views that dispatch makes do not count this write
        layer(torch.ones(3, 64, dtype=float16))
        a2.log.clear()
        layer(torch.ones(1, 64, dtype=float16))
        torch.addmm(layer.bias, torch.ones(5, 64, dtype=float16), layer.weight.t())
    assert a2.log == [quantizer, "npu_quant_matmul"] * 2


@pytest.mark.parametrize("name", ["codes", "scale", "smoothing", "input_scale", "zero_point", "bias"])
@pytest.mark.parametrize("unseen", [False, True], ids=["in place", "through .data, then forget"])
def test_a_change_to_any_tensor_takes_effect(a2, name, unseen):
    layer, x = make_layer(STATIC, float16), make_input(3, 64, dtype=float16)
    layer(x)
    tensor = layer.bias if name == "bias" else getattr(layer.weight, name)
    (tensor.data if unseen else tensor).mul_(0.5 if tensor.is_floating_point() else -1)
    if unseen and name != "bias":
        backend.forget([layer.weight.codes, layer.weight.smoothing])
    assert_matches_the_reference(layer, x)
    assert len(a2.nz_storages) == 1


def test_loading_a_state_dict_takes_effect(a2):
    layer, x = make_layer(STATIC, float16), make_input(3, 64, dtype=float16)
    layer(x)
    layer.load_state_dict(make_layer(STATIC, float16).state_dict())
    assert_matches_the_reference(layer, x)


@pytest.mark.parametrize("dtype", [float16, float32], ids=str)
@pytest.mark.parametrize("format_cast_copies", [True, False])
def test_prepared_operands_are_freed_with_their_weight(a2, dtype, format_cast_copies):
    if not format_cast_copies:
        a2.npu_format_cast = lambda matrix, _: a2.nz_storages.add(matrix.untyped_storage()) or matrix
    layer = make_layer(STATIC, dtype, outputs=1)  # whose transpose is contiguous already
    layer(torch.ones(1, 64, dtype=dtype))
    assert len(a2.nz_storages) == 1
    del layer
    gc.collect()
    assert not a2.nz_storages


def test_a_weight_whose_memory_was_released_loses_its_packed_copy(a2):
    first, second, x = make_layer({}, float16), make_layer({}, float16), torch.ones(1, 64, dtype=float16)
    first(x)
    first.weight.codes.untyped_storage().resize_(0)
    second(x)
    assert len(a2.nz_storages) == 1


def row_parallel_outputs(chip):
    layer, x = make_layer(STATIC, float16, outputs=32), make_input(3, 64, dtype=float16)
    layer.bias += 5
    expected, mesh = reference_output(layer, x), init_device_mesh("cpu", (2,))
    parallelize_module(layer, mesh, RowwiseParallel())
    shard = distribute_tensor(x, mesh, [Shard(1)]).to_local()
    with npu_mock.installed(chip) as torch_npu, torch.no_grad():
        return [layer(shard) + 0 for _ in range(2)], expected, torch_npu.log


@pytest.mark.parametrize("chip", [A2, P310])
def test_a_row_parallel_layer_counts_its_bias_and_zero_point_once(ranks, chip):
    for outputs, expected, log in ranks.run(2, row_parallel_outputs, chip):
        assert_near(outputs[0], expected)
        assert torch.equal(*outputs)
        assert log.count("npu_quant_matmul") == 2
        assert log.count("npu_format_cast") == log.count("npu_trans_quant_param") == 1


def test_prefetch_overlaps_the_quantizer_and_stops_at_its_limit(a2, monkeypatch):
    monkeypatch.setenv("QTENSOR_NPU_PREFETCH_MB", "1")
    assert_matches_the_reference(make_layer(STATIC, bfloat16, 1100, 1024), make_input(1, 1024, dtype=bfloat16))
    prefetch = ["side waits for main", "npu_prefetch of 1048576 bytes on side"]
    assert a2.log == ["npu_format_cast", *prefetch, "npu_quantize", "main waits for side", "npu_quant_matmul"]


def test_a_310p_does_not_prefetch(monkeypatch):
    monkeypatch.setenv("QTENSOR_NPU_PREFETCH_MB", "1")
    with npu_mock.installed(P310) as torch_npu:
        make_layer(STATIC, float16)(torch.ones(1, 64, dtype=float16))
    assert sorted(torch_npu.log) == ["npu_format_cast", "npu_quant_matmul", "npu_quantize", "npu_trans_quant_param"]


def test_a_prefetch_size_that_is_no_number_is_refused(a2, monkeypatch):
    monkeypatch.setenv("QTENSOR_NPU_PREFETCH_MB", "lots")
    with pytest.raises(ValueError, match="QTENSOR_NPU_PREFETCH_MB=lots"):
        make_layer(STATIC, float16)(torch.ones(1, 64, dtype=float16))


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("ends", [(2, 2, 7), (0, 3, 5), (0, 0, 0), (5, 1, 99), (-4, 3, 2)], ids=str)
def test_experts_match_the_reference_for_any_offsets(device_and_dtype, static, ends):
    device, dtype = device_and_dtype
    weight = Int8Weight.from_float(
        torch.randn(3, 24, 64) / 8, smoothing=2.0 ** torch.randint(-1, 2, (3, 64)), **STATIC if static else {}
    )
    x, offsets = make_input(7, 64, dtype=dtype), torch.tensor(ends, dtype=torch.int32)
    x[:, 0] = 127 / 8

    def run(kernel, device):
        moved = weight.to(device)
        return kernel(x.to(device), offsets.to(device), moved._quantizer, moved.codes, moved.scale)

    assert_near(run(backend.kernel("int8_grouped_linear", device), device), run(reference.int8_grouped_linear, "cpu"))


def test_experts_that_are_given_ids_take_one_matmul(a2):
    weight, x = Int8Weight.from_float(torch.randn(4, 16, 64) / 8), make_input(3, 64, dtype=float16)
    x[:, 0] = 127 / 8
    operands = x, torch.tensor([3, 0, 1, 1, -1, 4]), weight._quantizer, weight.codes, weight.scale
    assert_near(backend.kernel("int8_routed_linear", "cpu")(*operands), reference.int8_routed_linear(*operands))
    assert a2.log == ["npu_format_cast", "npu_grouped_matmul"]


def test_all_experts_take_one_matmul_and_follow_a_write(a2):
    weight, x = Int8Weight.from_float(torch.randn(4, 16, 32, dtype=float16)), torch.randn(6, 32, dtype=float16)
    offsets = torch.tensor([1, 1, 4, 6], dtype=torch.int32)
    before = [F.grouped_mm(x, weight.mT, offs=offsets) for _ in range(2)][-1]
    assert a2.log == ["npu_format_cast", "npu_grouped_matmul", "npu_grouped_matmul"]
    weight.copy_(Int8Weight.from_codes(-weight.codes, weight.scale, dtype=float16))
    assert torch.equal(F.grouped_mm(x, weight.mT, offs=offsets), -before)


def test_a_310p_scales_per_token_with_its_own_operators_and_without_overflow():
    codes, smoothing = torch.ones(1, 2, dtype=torch.int8), torch.full((2,), 1000.0)
    weight = Int8Weight.from_codes(codes, torch.tensor([2.0**-10]), smoothing=smoothing, dtype=float16)
    with npu_mock.installed(P310) as torch_npu:
        assert F.linear(torch.full((1, 2), 512.0, dtype=float16), weight).item() == 1000
    assert torch_npu.log == ["npu_dynamic_quant", "npu_format_cast", "npu_trans_quant_param", "npu_quant_matmul"]


def test_a_310p_keeps_the_largest_and_the_smallest_sum_through_fp16():
    width, zero_point = 65_535, torch.tensor([127], dtype=torch.int32)
    x_codes = torch.stack([torch.full((width,), -128), torch.full((width,), 127)]).to(torch.int8)
    codes = torch.stack([torch.full((width,), -128), torch.ones(width)]).to(torch.int8)
    x_codes[1, 0] = 126
    sums = (x_codes.long() - 127) @ codes.long().T
    x_scale = torch.tensor([2.0**-20, 1])
    with npu_mock.installed(P310):
        output = ops.int8_matmul(x_codes, x_scale, zero_point, codes, torch.ones(2), None, float16)
    assert sums[1, 1] == -1 and torch.equal(output, (sums * x_scale[:, None]).half())


@pytest.mark.parametrize("allowed", [False, True])
def test_the_weight_becomes_nz_whether_or_not_internal_formats_are_on_and_they_stay_as_they_were(a2, allowed):
    a2.npu.config.allow_internal_format = allowed
    layer = make_layer({}, float16)
    layer(torch.ones(1, 64, dtype=float16))
    assert len(a2.nz_storages) == 1 and a2.npu.config.allow_internal_format is allowed


@pytest.mark.parametrize(("mode", "quantizer"), [({"input_scale": 8e6}, "npu_quantize"), ({}, "npu_dynamic_quant")])
def test_a_rotated_layer_keeps_the_fused_quantizer_and_stays_within_fp16(a2, mode, quantizer):
    codes, smoothing = torch.ones(1, 128, dtype=torch.int8), torch.full((128,), 1000.0)
    weight = Int8Weight.from_codes(codes, torch.tensor([1e-6]), smoothing=smoothing, rotation=128, **mode).half()
    x = torch.full((1, 128), 60_000.0, dtype=float16)
    assert F.linear(x, weight).item() == pytest.approx(60 * 128**0.5, rel=0.01)
    assert quantizer in a2.log


@every_mode
def test_a_layer_with_convrots_signs_has_the_outputs_and_gradients_of_its_floats(device_and_dtype, mode):
    device, dtype = device_and_dtype
    codes, scale, smoothing, floats = cases.signed_weight(32, 512)
    weight = Int8Weight.from_codes(codes, scale, smoothing=smoothing, rotation=256, dtype=dtype, **mode)
    x, grad = torch.randn(5, 512).to(device, dtype).requires_grad_(), torch.randn(5, 32)
    output = F.linear(x, weight.to(device))
    output.backward(grad.to(device, dtype))
    assert relative_error(output.cpu(), x.cpu().float() @ floats.T) < 0.03
    assert relative_error(x.grad.cpu(), grad @ floats) < 0.01


@pytest.mark.parametrize("rotation", [1, 32])
def test_gradients_are_those_of_the_dequantized_experts(device_and_dtype, rotation):
    device, dtype = device_and_dtype
    values, smoothing = torch.randn(2, 24, 70).to(dtype), 1000 * (torch.rand(70) + 0.5)
    weight = Int8Weight.from_float(values, smoothing=smoothing, rotation=rotation)
    x, grad = torch.randn(2, 3, 70).to(device, dtype).requires_grad_(), (1e-3 * torch.randn(2, 3, 24)).to(dtype)
    output = torch.bmm(x, weight.to(device).mT)
    output.backward(grad.to(device))
    assert relative_error(output.cpu(), x.cpu().float() @ values.float().mT) < 0.03
    assert relative_error(x.grad.cpu(), grad.float() @ weight.float().dequantize()) < 0.005


def test_other_kernels_are_the_references(a2):
    assert backend.kernel("adam_step", "cpu") is reference.adam_step
