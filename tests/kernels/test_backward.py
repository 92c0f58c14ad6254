import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qtensor.kernels import reference
from tests.kernels import cases
from tests.tiny_models import relative_error


def whole_levels(M, N, generator=None):
    """A gradient whose step is 1 in every block, with pairs at the limits of both signs."""
    pairs = torch.randint(0, 128, (M, (N + 1) // 2, 1), generator=generator)
    signs = 2 * torch.randint(0, 2, (M, (N + 1) // 2, 2), generator=generator) - 1
    grad = (torch.cat([pairs, 127 - pairs], dim=2) * signs).flatten(1)[:, :N]
    if N % 2:
        grad[:, -1] = 127
    return grad


def unscaled(codes):
    E, N, K = codes.shape
    return codes, torch.ones(E, N), torch.ones(E, K), 1


def assert_sums_are_exact(run, M, N, K):
    grad, codes = whole_levels(M, N), cases.random_codes((1, N, K), None)
    codes[..., 0], codes[..., -1] = 127, -128
    assert torch.equal(run(grad.float(), None, *unscaled(codes)), (grad @ codes[0].long()).float())


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 515, 130), (33, 256, 48), (70, 30, 260)])
def test_sums_are_those_of_integer_arithmetic(backend, sizes):
    assert_sums_are_exact(lambda *operands: backend.run("int8_backward", *operands), *sizes)


def test_a_contraction_too_long_for_int32_does_not_overflow(backend):
    N = 2**15 if backend.name == "triton" and backend.device == "cpu" else 300_032  # the interpreter is slow
    grad, codes = torch.tensor([127.0, 0]).repeat(1, N // 2), torch.full((1, N, 2), -128, dtype=torch.int8)
    assert backend.run("int8_backward", grad, None, *unscaled(codes)).tolist() == [[-128 * 127 * N // 2] * 2]


@pytest.mark.parametrize(
    ("offsets", "experts_of_rows"),
    [
        ([0, 70, 71, 71], [1] * 70 + [2, 4, 4]),
        ([4, 2, 5], [0, 0, 0, 0, 2, 3]),
        ([-3, 2, 2**31 - 1], [1, 1, 2]),
        ([0], [1, 1]),
    ],
    ids=["uneven", "decreasing", "out of range", "empty"],
)
def test_each_row_meets_its_own_expert_or_gets_zeros(backend, offsets, experts_of_rows):
    grad, codes = whole_levels(len(experts_of_rows), 37), cases.random_codes((len(offsets), 37, 20), None)
    result = backend.run("int8_backward", grad.float(), torch.tensor(offsets, dtype=torch.int32), *unscaled(codes))
    by_expert = torch.cat([grad @ codes.long(), torch.zeros(1, len(grad), 20)])
    assert torch.equal(result, by_expert[experts_of_rows, torch.arange(len(grad))])


@settings(max_examples=15)
@given(
    st.none() | st.lists(st.sampled_from([0, 1, 5, 17]), max_size=3),
    st.tuples(st.just(0) | cases.lengths(520), st.just(0) | cases.lengths(300)),
    st.sampled_from([1, 2, 32, 128, 256]),
    cases.float_dtypes,
    cases.layouts,
    cases.misalignments,
    cases.generators,
)
@example([5, 0, 17], (300, 128 + 77), 128, torch.float32, "padded rows", 1, torch.Generator())
@example([5, 0, 17], (40, 2 * 256 + 205), 256, torch.float32, "contiguous", 0, torch.Generator())
@example(None, (513, 256), 128, torch.bfloat16, "transposed", 0, torch.Generator())
def test_gradients_match_the_reference(backend, counts, shape, rotation, dtype, layout, misalignment, generator):
    M, E = (9, 1) if counts is None else (sum(counts) + 1, len(counts))
    grad, codes = torch.randn(M, shape[0], generator=generator).to(dtype), cases.random_codes((E, *shape), generator)
    scale, smoothing = (torch.rand(E, length, generator=generator) / 2 + 0.1 for length in shape)
    grad, *weight = (cases.with_layout(tensor, layout) for tensor in (grad, codes, scale, smoothing))
    offsets = None if counts is None else cases.with_layout(torch.tensor(counts).cumsum(0).int(), layout)
    result = backend.run("int8_backward", grad, offsets, *weight, rotation, misalignment=misalignment)
    expected = reference.int8_backward(grad, offsets, *weight, rotation)
    torch.testing.assert_close(result, expected, rtol=2 * torch.finfo(dtype).eps, atol=2e-3)


def test_the_reference_keeps_outliers_and_adds_what_rounding_loses_along_the_mean():
    grad = torch.tensor([[1e3, -2e3, 3e3, 4e3, 127, 0, 0.25, 0.25]])
    codes = torch.tensor([1, 2, 3, 4, 5, 6, 7, 4], dtype=torch.int8).view(1, 8, 1)
    assert reference.int8_backward(grad, None, *unscaled(codes)).item() == 22e3 + 127 * 5 + (0.25 + 0.25) * 32 / 8


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(backend, bad):
    grad, weight = torch.ones(4, 300, dtype=torch.float16), unscaled(torch.zeros(1, 300, 8, dtype=torch.int8))
    grad[1, 299], grad[2], grad[3] = bad, 0, bad
    for result in (backend.run("int8_backward", grad, None, *weight), reference.int8_backward(grad, None, *weight)):
        assert result[1::2].isnan().all() and not result[::2].any()


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 2.0**-24), (torch.bfloat16, 2.0**-100)])
def test_tiny_gradients_do_not_vanish(backend, dtype, size):
    grad, codes = torch.full((1, 64), size, dtype=dtype), torch.full((1, 64, 4), 64, dtype=torch.int8)
    result = backend.run("int8_backward", grad, None, codes, torch.full((1, 64), 2.0**-10), torch.ones(1, 4), 1)
    assert result.tolist() == [[4 * size] * 4]


def test_a_softmax_gradient_cancels_what_the_rows_of_a_head_share(backend):
    words = 4096
    head = 3 * torch.randn(32) + torch.randn(words, 32)
    scale = head.abs().amax(dim=1) / 127
    codes = (head / scale[:, None]).round().to(torch.int8)
    grad = (torch.randn(8, words) - torch.arange(1, words + 1).log()).softmax(dim=1)  # by Zipf's law
    grad[torch.arange(8), torch.randint(1, 200, (8,))] -= 1
    result = backend.run("int8_backward", grad, None, codes[None], scale[None], torch.ones(1, 32), 1)
    assert relative_error(result, grad @ (codes * scale[:, None])) < 0.01


@pytest.mark.parametrize("size", [1.0, 2.0**-30])
def test_a_gradient_that_the_weights_mostly_cancel_keeps_its_precision(backend, size):
    """As that of attention's keys. Every third token is such a one, in all but the first panel."""
    half = (38 * torch.randn(150, 300)).round().clamp(-127, 127)
    codes, grad = torch.cat([half, -half]).to(torch.int8), torch.randn(37, 300)
    codes[150:, :128] *= -1
    grad[::3] += 30 * torch.randn(13, 150).repeat(1, 2)
    result = backend.run("int8_backward", grad * size, None, *unscaled(codes[None])) / size
    expected = grad @ codes.float()
    assert relative_error(result[::3, 128:], expected[::3, 128:]) < 0.01  # one pass is off by 25%
    torch.testing.assert_close(result, reference.int8_backward(grad, None, *unscaled(codes[None])), rtol=0, atol=0.1)
