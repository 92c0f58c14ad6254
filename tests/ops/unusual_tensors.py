"""Throws unusual tensors at every op. It runs in a child process, since a failure may be a segfault.

Each operand is replaced by a tensor that stands for the same values in an unusual way, or that has lost its memory. The
first kind must give what plain PyTorch computes from those values. The second must raise.
"""

import faulthandler
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from qtensor import AdamW8bit, FlatView, Int8Weight, ops


def strided(values):
    return values.repeat_interleave(3, -1)[..., 1::3]


def misaligned(values):
    memory = bytearray(values.nbytes + 1)
    return torch.frombuffer(memory, dtype=values.dtype, offset=1).view(values.shape).copy_(values)


def in_a_flat_buffer(values):
    return FlatView.of(torch.zeros(values.nbytes + 8, dtype=torch.uint8), 8, values.shape, values.dtype).copy_(values)


def made_for_inference(values):
    with torch.inference_mode():
        return values.clone()


def resized(values, nbytes):
    (tensor := values.clone()).untyped_storage().resize_(nbytes)
    return tensor


def freed_with_an_offset(values):
    (tensor := torch.stack([values, values])[1]).untyped_storage().resize_(0)
    return tensor


# The values that each stands for are those of its `.clone()`.
VALID = {
    "plain": torch.clone,
    "strided": strided,
    "transposed": lambda values: values.transpose(0, -1).contiguous().transpose(0, -1),
    "offset": lambda values: torch.stack([values, values])[1],
    "misaligned": misaligned,
    "flat view": in_a_flat_buffer,
    "copy on write": lambda values: torch._lazy_clone(values.clone()),
    "shared memory": lambda values: values.clone().share_memory_(),
}
READ_ONLY = {
    "expanded": lambda values: values[:1].expand(values.shape),
    "sliding": lambda values: values.clone().as_strided(values.shape, [1] * values.ndim),
    "negated": lambda values: torch._neg_view(-values),
    "zero tensor": lambda values: torch._efficientzerotensor(values.shape, dtype=values.dtype),
    "inference": made_for_inference,
}
BROKEN = {
    "freed": lambda values: resized(values, 0),
    "freed with an offset": freed_with_an_offset,
    "shrunk": lambda values: resized(values, values.nbytes - 1),
    "meta": lambda values: values.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "nested": lambda values: torch.nested.nested_tensor([values]),
}
KINDS = VALID | READ_ONLY | BROKEN
ERRORS = (ValueError, RuntimeError, TypeError)

seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(sys.argv[1]),
    suppress_health_check=list(HealthCheck),
)
sizes = st.tuples(st.sampled_from([2, 5, 40]), st.sampled_from([3, 32]), st.sampled_from([7, 64]))


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def compare(data, operands, function, oracle, kinds=KINDS, **tolerances):
    """Call `function` once as usual, so that any launch is cached, and twice with one unusual operand."""
    function(*operands)
    index, kind = data.draw(st.integers(0, len(operands) - 1)), data.draw(st.sampled_from(list(kinds)))
    operands = [kinds[kind](each) if at == index else each for at, each in enumerate(operands)]
    for _ in range(2):
        if kind in BROKEN:
            with pytest.raises(ERRORS):
                function(*operands)
        else:
            values = [torch.zeros(each.shape, dtype=each.dtype).copy_(each) for each in operands]
            assert_close(function(*operands), oracle(*values), equal_nan=True, **tolerances)


def without(*names):
    return {name: make for name, make in KINDS.items() if name not in names}


def integer_linear(x, smoothing, input_scale, zero_point, codes, scale, bias):
    centered = ((x * smoothing * input_scale.reciprocal()).round() + zero_point).clamp(-128, 127) - zero_point
    return F.linear(centered.double(), codes.double()).float() * (input_scale * scale) + bias


def layer_operands(m, n, k):
    static = torch.tensor([2.0**-5]), torch.tensor([3], dtype=torch.int32)
    return [torch.randn(m, k), torch.rand(k) + 0.5, *static, int8(n, k), torch.rand(n) / 100, torch.randn(n)]


def with_a_fixed_scale(function, operands):
    """Leave out the input scale, whose zero has no meaning."""
    return operands[:2] + operands[3:], lambda *rest: function(*rest[:2], operands[2], *rest[2:])


@seeded
@given(st.data(), sizes)
def int8_linear(data, size):
    def run(x, smoothing, *others):
        return ops.int8_linear(x, smoothing, 1, *others)

    compare(data, layer_operands(*size), run, integer_linear, without("zero tensor"))
    operands = layer_operands(*size)
    compare(data, *with_a_fixed_scale(run, operands), with_a_fixed_scale(integer_linear, operands)[1])


@seeded
@given(st.data(), sizes, st.booleans())
def linear_layer(data, size, grad_enabled):
    """The input and the bias, or the weight's inner tensors, change under a cached launch."""
    operands = layer_operands(*size)
    weight = Int8Weight.from_codes(*operands[4:6], input_scale=1.0)

    def run(x, *rest):
        weight.smoothing, weight.input_scale, weight.zero_point, weight.codes, weight.scale, bias = rest
        with torch.set_grad_enabled(grad_enabled):
            return F.linear(x, weight, bias)

    compare(data, *with_a_fixed_scale(run, operands), with_a_fixed_scale(integer_linear, operands)[1])


@seeded
@given(st.data(), sizes)
def storage_changes_under_a_cached_launch(data, size):
    x, smoothing, input_scale, _, codes, scale, bias = layer_operands(*size)
    weight = Int8Weight.from_codes(codes, scale, input_scale=input_scale, smoothing=smoothing)
    F.linear(x, weight, bias)
    victim = data.draw(st.sampled_from([x, bias, *weight._inner.values()]))
    victim.untyped_storage().resize_(0)
    victim.untyped_storage().resize_(data.draw(st.sampled_from([0, victim.nbytes - 1])))  # often at the same address
    with pytest.raises(ValueError, match="freed or shrunk"):
        F.linear(x, weight, bias)


@seeded
@given(st.data(), sizes)
def int8_matmul(data, size):
    m, n, k = size
    compare(
        data,
        [int8(m, k), torch.rand(m), torch.tensor([-5], dtype=torch.int32), int8(n, k), torch.rand(n), torch.randn(n)],
        lambda *operands: ops.int8_matmul(*operands, torch.float32),
        lambda x, x_scale, zero, codes, scale, bias: (
            ((x.long() - zero) @ codes.long().T) * (x_scale[:, None] * scale) + bias
        ),
    )


@seeded
@given(st.data(), sizes)
def int8_grouped_linear(data, size):
    (m, n, k), input_scale = size, torch.full((3,), 2.0**-5)

    def run(x, offsets, smoothing, *others):
        return ops.int8_grouped_linear(x, offsets, smoothing, 1, input_scale, *others)

    def oracle(x, offsets, smoothing, *others):
        experts = zip(smoothing, input_scale, *others, strict=True)
        outputs = [*(integer_linear(x, *expert, 0) for expert in experts), torch.zeros(m, n)]
        return torch.stack(outputs)[torch.bucketize(torch.arange(m), offsets, right=True), torch.arange(m)]

    offsets, zero_point = torch.tensor([[1, 1, m - 1], [3, 0, -8]], dtype=torch.int32)
    operands = torch.randn(m, k), offsets.clone(), torch.rand(3, k) + 0.5, zero_point.clone(), int8(3, n, k)
    compare(data, [*operands, torch.rand(3, n) / 100], run, oracle)


@seeded
@given(st.data(), sizes)
def quantize_activations(data, size):
    x, smoothing, scale, zero_point, *_ = layer_operands(*size)
    compare(
        data,
        [x, smoothing, zero_point],
        lambda x, smoothing, zero: ops.quantize_activations(x, smoothing, 1, scale, zero)[0],
        lambda x, smoothing, zero: ((x * smoothing / scale).round() + zero).clamp(-128, 127).to(torch.int8),
    )


@seeded
@given(st.data(), sizes)
def dequantize_weight(data, size):
    _, smoothing, _, _, codes, scale, _ = layer_operands(*size)
    compare(
        data,
        [codes, scale, smoothing],
        lambda *operands: ops.dequantize_weight(*operands, 1, torch.float32),
        lambda codes, scale, smoothing: codes * scale[:, None] * smoothing,
    )


@seeded
@given(st.data(), sizes)
def blocks(data, size):
    def round_trip(values):
        return ops.dequantize_blocks(*ops.quantize_blocks(values, "power", True, 64), "power", True, 64)

    def decode(codes, scale):
        root = (codes.float() - 128) / 127
        return root * root.abs() * scale

    compare(data, [torch.rand(size[1:]) - 0.5], round_trip, torch.clone, without("meta"), rtol=0, atol=0.005)
    operands = [int8(*size[1:]).view(torch.uint8), torch.rand(size[1], 1)]
    compare(data, operands, lambda *operands: ops.dequantize_blocks(*operands, "power", True, 64), decode)


@seeded
@given(st.data(), st.sampled_from(["param", "grad", "exp_avg", "step", "lr"]), st.sampled_from([(64, 64), (9,)]))
def optimizer_step(data, operand, shape):
    kind = data.draw(st.sampled_from(list(without("meta", "sparse", "nested", "flat view", "inference"))))
    start, grad = torch.randn(2, *shape)
    runs = []
    for make in (AdamW8bit, torch.optim.AdamW):
        params = [nn.Parameter(start.clone()), nn.Parameter(torch.ones(3))]
        params[0].grad, params[1].grad = grad.clone(), torch.ones(3)
        optimizer = make([{"params": params[1:]}, {"params": params[:1], "state_bits": 32}], lr=torch.tensor(0.1))
        optimizer.step()
        runs.append((optimizer, *params))
    (ours, param, bystander), (theirs, expected, _) = runs

    def replace(optimizer, param, change):
        if operand == "param":
            param.data = change(param.data)
        elif operand == "grad":
            param.grad = change(param.grad)
        else:
            holder = optimizer.param_groups[1] if operand == "lr" else optimizer.state[param]
            holder[operand] = (
                change(holder[operand].reshape(1))[0] if operand in ("step", "lr") else change(holder[operand])
            )

    if kind == "zero tensor" and operand == "param":
        return  # PyTorch refuses the assignment
    try:
        replace(ours, param, KINDS[kind])
    except RuntimeError:  # indexing a tensor that has no memory
        assert kind in BROKEN
        return
    before = bystander.clone()
    try:
        ours.step()
    except ValueError:
        assert kind in BROKEN or (kind in READ_ONLY and operand not in ("grad", "lr")), (kind, operand)
        assert torch.equal(bystander, before) and ours.state[bystander]["step"] == 1
        return
    assert kind not in BROKEN
    replace(theirs, expected, lambda values: torch.zeros_like(values).copy_(KINDS[kind](values)))

    theirs.step()
    assert_close(param, expected)


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for check in (
        int8_linear,
        linear_layer,
        storage_changes_under_a_cached_launch,
        int8_matmul,
        int8_grouped_linear,
        quantize_activations,
        dequantize_weight,
        blocks,
        optimizer_step,
    ):
        check()
        print(check.__name__)
