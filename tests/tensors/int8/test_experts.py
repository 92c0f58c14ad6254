"""3-D weights, against integer arithmetic and fp32 PyTorch."""

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # it defines an op

from qtensor import Int8Weight
from qtensor.tensors.strict import strict_mode
from tests.optim.helpers import reloaded
from tests.tiny_models import relative_error

EXPERTS, OUT, IN, TOKENS = 4, 24, 40, 3
OFFSETS = torch.arange(1, EXPERTS + 1, dtype=torch.int32) * TOKENS
IDS = torch.arange(EXPERTS).repeat_interleave(TOKENS)


def experts(transposed=False, static=True, **options):
    values = torch.randn(EXPERTS, OUT, IN) * torch.arange(1, EXPERTS + 1)[:, None, None]
    if static:
        options |= {"input_scale": 0.05 + 0.02 * torch.rand(EXPERTS), "zero_point": torch.randint(-9, 9, (EXPERTS,))}
    values = values.mT.contiguous() if transposed else values
    return Int8Weight.from_float(values, smoothing=torch.rand(EXPERTS, IN) + 0.5, transposed=transposed, **options)


def in_integers(x, weight):
    """`x` is `[experts, tokens, in]`."""
    x, zero = x * weight.smoothing[:, None], 0
    if weight.is_static:
        step, zero = weight.input_scale[:, None, None], weight.zero_point[:, None, None]
    else:
        step = x.abs().amax(dim=-1, keepdim=True) / 127
    centered = ((x / step).round() + zero).clamp(-128, 127).long() - zero
    return (centered @ weight.codes.long().mT) * step * weight.scale[:, None]


# Each takes x as `[experts, tokens, in]`, and the weight as `[experts, out, in]`.
MATMULS = {
    "loop": lambda x, w: torch.stack([F.linear(x[e], w[e]) for e in torch.arange(EXPERTS)]),
    "unbind": lambda x, w: torch.stack([rows @ matrix.T for rows, matrix in zip(x, w.unbind(), strict=True)]),
    "bmm": lambda x, w: torch.bmm(x, w.mT),
    "matmul": lambda x, w: x @ w.mT,
    "einsum": lambda x, w: torch.einsum("eti,eoi->eto", x, w),
    "gathered, on the left": lambda x, w: torch.bmm(w[IDS], x.reshape(-1, IN, 1)),
    "gathered, on the right": lambda x, w: torch.bmm(x.reshape(-1, 1, IN), w.mT.index_select(0, IDS)),
    "grouped_mm": lambda x, w: F.grouped_mm(x.flatten(0, 1), w.mT, offs=OFFSETS),
    "grouped_mm in 3-D": lambda x, w: torch._grouped_mm(x, w.mT),
    "transformers' op": lambda x, w: torch.ops.transformers.grouped_mm_fallback(x.flatten(0, 1), w.mT, OFFSETS.long()),
    "halves": lambda x, w: torch.cat([torch.bmm(x, half.mT) for half in w.chunk(2, dim=1)], dim=-1),
    "expert shards": lambda x, w: torch.cat([torch.bmm(x[:1], w[:1].mT), torch.bmm(x[1:], w[1:].mT)]),
}


@pytest.mark.parametrize("matmul", MATMULS)
@pytest.mark.parametrize(("transposed", "static"), [(False, True), (True, True), (False, False)])
def test_every_way_to_multiply_is_integer_arithmetic_with_the_float_gradient(matmul, transposed, static):
    weight, x = experts(transposed, static), 2 * torch.randn(EXPERTS, TOKENS, IN)
    matrices, expected = weight.mT if transposed else weight, in_integers(x, weight)
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode(), strict_mode():
            output = MATMULS[matmul](x.requires_grad_(), matrices).view_as(expected)
        torch.testing.assert_close(output, expected, rtol=1e-5, atol=1e-4)
    output.backward(grad := torch.randn_like(output))
    assert relative_error(x.grad, grad @ matrices.dequantize()) < 0.015


@pytest.mark.parametrize("matmul", ["grouped_mm", "transformers' op", "gathered, on the left"])
def test_a_compiled_layer_gives_the_same_output_and_gradient(matmul):
    if matmul == "transformers' op" and transformers.__version__.startswith("5.17."):
        pytest.skip("its backward pass reads the offsets, so it compiles for no weight")
    weight, x = experts().bfloat16(), torch.randn(EXPERTS, TOKENS, IN).bfloat16().requires_grad_()
    outputs = [
        run(x, weight) for run in (MATMULS[matmul], torch.compile(MATMULS[matmul], backend="aot_eager", fullgraph=True))
    ]
    assert torch.equal(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), x) for output in outputs))


@pytest.mark.parametrize("rotation", [1, 8])
@pytest.mark.parametrize("transposed", [False, True])
def test_each_expert_is_quantized_as_it_would_be_alone(transposed, rotation):
    values, options = torch.randn(3, 16, 20), {"rotation": rotation, "transposed": transposed, "input_scale": 0.1}
    options["smoothing"] = torch.rand(16 if transposed else 20) + 0.5
    weight = Int8Weight.from_float(values, **options)
    assert relative_error(weight.dequantize(), values) < 0.01
    for index, matrix in enumerate(values):
        torch.testing.assert_close(weight[index].clone()._inner, Int8Weight.from_float(matrix, **options)._inner)


def test_uneven_and_empty_groups_and_rows_that_belong_to_no_expert():
    weight, x = experts(static=False), torch.randn(9, IN)
    output = F.grouped_mm(x, weight.mT, offs=torch.tensor([0, 5, 5, 7], dtype=torch.int32))
    assert torch.equal(output, torch.cat([F.linear(x[:5], weight[1]), F.linear(x[5:7], weight[3]), 0 * output[7:]]))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize(("transposed", "rotation"), [(False, 1), (True, 1), (False, 16)])
def test_chunks_along_any_dimension_bring_their_scales(dim, transposed, rotation):
    source, copy = experts(transposed, rotation=rotation), experts(transposed, rotation=rotation)
    for destination, chunk in zip(copy.chunk(3, dim), source.chunk(3, dim), strict=True):
        destination.copy_(reloaded(chunk))
    for weight in (copy, torch.cat(source.chunk(3, dim), dim)):
        torch.testing.assert_close(weight._inner, source._inner, rtol=0, atol=0)


def test_an_update_far_below_one_code_is_kept_and_can_be_undone():
    weight = Int8Weight.from_float(torch.randn(3, 256, 256))
    before, update = weight.dequantize(), 0.003 * torch.randn(3, 256, 256)
    weight.data += update
    assert ((weight.dequantize() - before) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.05)
    weight.data -= update
    assert relative_error(weight.dequantize(), before) < 1e-3


def test_a_write_that_fails_for_one_expert_changes_none():
    weight, values = experts(static=False), torch.randn(EXPERTS, OUT, IN)
    before, values[-1, 0, 0] = weight.dequantize(), torch.nan
    with pytest.raises(ValueError, match="inf or NaN"):
        weight.copy_(values)
    with pytest.raises(ValueError, match="same config"):
        weight.copy_(experts(static=True))
    assert torch.equal(weight, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_scale": torch.ones(3)}, r"input_scale must be torch.float32 \[4\]"),
        ({"input_scale": 0.1, "zero_point": torch.tensor([0, 0, 200, 0])}, "zero_point=200"),
        ({"smoothing": torch.ones(2, IN)}, r"smoothing must be torch.float32 \[4, 40\]"),
    ],
)
def test_scales_that_do_not_fit_the_experts_are_refused(options, message):
    weight = experts()
    with pytest.raises(ValueError, match=message):
        Int8Weight.from_codes(weight.codes, weight.scale, **options)


def test_only_experts_are_stored_in_a_version_that_the_first_release_cannot_read():
    assert [tensor.__reduce_ex__(2)[1][1] for tensor in (experts(), experts()[0])] == [2, 1]
