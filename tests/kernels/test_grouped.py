import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from qtensor.kernels import reference
from qtensor.kernels.activations import ActivationQuantizer
from tests.kernels import cases

group_sizes = st.lists(st.sampled_from([0, 0, 1, 2, 3, 4, 9, 17]), max_size=5)
weight_shapes = st.tuples(st.just(0) | cases.lengths(70), cases.lengths(300) | st.sampled_from([4, 64, 260]))


def integer_problem(M, E, N, K, generator):
    """Operands for which quantizing is exact, and each expert's output for every row. A last expert gives zeros."""
    x, zero_point = torch.randint(-60, 61, (M, K), generator=generator), torch.arange(E, dtype=torch.int32) % 7 - 3
    smoothing = torch.randint(1, 3, (E, K), generator=generator)
    codes, scale = cases.random_codes((E, N, K), generator), 2.0 ** torch.randint(-2, 3, (E, N), generator=generator)
    outputs = ((x * smoothing[:, None]) @ codes.long().mT) * scale[:, None]
    quantizer = ActivationQuantizer(smoothing.float(), 1, torch.ones(E), zero_point)
    return x.float(), (quantizer, codes, scale), torch.cat([outputs, torch.zeros(1, M, N)])


def assert_rows_go_to(backend, experts_of_rows, offsets, N=37, K=72):
    M, offsets = len(experts_of_rows), torch.tensor(offsets, dtype=torch.int32)
    x, weight, outputs = integer_problem(M, len(offsets), N, K, torch.Generator().manual_seed(0))
    output = backend.run("int8_grouped_linear", x, offsets, *weight)
    assert torch.equal(output, outputs[experts_of_rows, torch.arange(M)])


def assert_groups_are_exact(backend, counts, spare_rows, **sizes):
    experts_of_rows = torch.repeat_interleave(torch.tensor([*counts, spare_rows]))
    assert_rows_go_to(backend, experts_of_rows, torch.tensor(counts).cumsum(0).tolist(), **sizes)


@pytest.mark.parametrize(
    ("counts", "spare_rows"),
    [([0, 0, 1, 0, 0, 0, 0, 0] * 8, 0), ([270, 0, 1, 3, 4, 0], 5), ([0, 0], 20), ([1] * 9, 1)],
    ids=["decoding", "uneven", "all empty", "a tile each"],
)
def test_sums_are_those_of_integer_arithmetic(backend, counts, spare_rows):
    assert_groups_are_exact(backend, counts, spare_rows, N=70, K=136)


@pytest.mark.parametrize(
    ("offsets", "experts_of_rows"),
    [
        ([4, 2, 5], [0, 0, 0, 0, 2, 3]),
        ([-3, 2, -(2**31)], [1, 1, 3, 3, 3, 3]),
        ([1, 2**31 - 1, 7], [0, 1, 1, 1, 1, 1]),
        ([6, 0, 6], [0] * 6),
    ],
    ids=["decreasing", "negative", "past the end", "overlapping"],
)
def test_bad_offsets_are_clamped(backend, offsets, experts_of_rows):
    assert_rows_go_to(backend, experts_of_rows, offsets)


@settings(max_examples=20)
@given(
    group_sizes,
    st.sampled_from([0, 2]),
    weight_shapes,
    st.sampled_from([1, 32]),
    st.sampled_from(["dynamic", "symmetric", "static"]),
    cases.float_dtypes,
    st.just("contiguous") | cases.layouts,
    cases.misalignments,
    cases.generators,
)
@example([5, 0, 1], 2, (40, 64), 32, "static", torch.bfloat16, "contiguous", 0, torch.Generator())
def test_each_group_has_the_bits_of_its_own_linear_layer(
    backend, counts, spare_rows, shape, rotation, mode, dtype, layout, misalignment, generator
):
    def laid_out(tensor):
        return cases.with_layout(tensor, layout)

    E, (N, K) = len(counts), shape
    x = laid_out(torch.randn((sum(counts) + spare_rows, K), generator=generator).to(dtype))
    smoothing, scale = (laid_out(torch.rand((E, length), generator=generator) + 0.1) for length in (K, N))
    input_scale = None if mode == "dynamic" else laid_out(torch.rand(E, generator=generator) / 30 + 0.01)
    zero_point = laid_out(cases.random_codes((E,), generator).int()) if mode == "static" else None
    codes, offsets = cases.random_codes((E, N, K), generator), laid_out(torch.tensor(counts).cumsum(0).int())
    codes, scale = laid_out(codes) if misalignment else codes, scale.div_(100)
    quantizer = ActivationQuantizer(smoothing, rotation, input_scale, zero_point)
    output = backend.run("int8_grouped_linear", x, offsets, quantizer, codes, scale, misalignment=misalignment)

    expected = [x.new_zeros((spare_rows, N))] * (E + 1)
    for e, rows in enumerate(x[: sum(counts)].split(counts) if E else []):
        static = [None if each is None else each[e, None] for each in (input_scale, zero_point)]
        own = ActivationQuantizer(smoothing[e], rotation, *static)
        expected[e] = reference.int8_linear(rows, own, codes[e], scale[e], None)
    assert_close(output, torch.cat(expected), rtol=0, atol=0)
    assert torch.equal(output, reference.int8_grouped_linear(x, offsets, quantizer, codes, scale))


def test_experts_may_share_their_smoothing_and_lie_apart(backend):
    x, (quantizer, codes, scale), _ = integer_problem(7, 3, 40, 64, torch.Generator().manual_seed(0))
    shared, offsets = quantizer.smoothing[:1].expand(3, -1), torch.tensor([1, 2, 7], dtype=torch.int32)
    arguments = x, offsets, quantizer._replace(smoothing=shared), codes[:, 8:], scale[:, 8:]
    assert torch.equal(backend.run("int8_grouped_linear", *arguments), reference.int8_grouped_linear(*arguments))


def test_a_nan_reaches_only_its_own_row_and_none_past_the_last_group(backend):
    x = torch.ones(4, 8)
    x[1::2, 5] = math.nan
    weight = (
        ActivationQuantizer(torch.ones(2, 8), 1, torch.ones(2)),
        torch.ones(2, 1, 8).to(torch.int8),
        torch.ones(2, 1),
    )
    output = backend.run("int8_grouped_linear", x, torch.tensor([2, 3], dtype=torch.int32), *weight)
    assert_close(output[:, 0], torch.tensor([8, math.nan, 8, 0]), equal_nan=True)


@pytest.mark.parametrize(
    ("ids", "slots", "dtype"),
    [
        ([3, 0], 2, torch.int64),
        ([1, 4, -1, 1, 2**40, 0, 1, 3, -(2**32)], 3, torch.int64),
        ([2, 0, 2, 2] * 9, 1, torch.int32),
        ([9] * 255 + [1, 0, 1, 9, 0], 5, torch.int64),
        ([], 1, torch.int64),
    ],
    ids=["decoding", "ids of no expert", "several tiles", "several blocks of ids", "no rows"],
)
def test_rows_that_carry_ids_get_the_sums_of_integer_arithmetic(backend, ids, slots, dtype):
    ids = torch.tensor(ids, dtype=dtype)
    x, weight, outputs = integer_problem(len(ids) // slots, 4, 37, 72, torch.Generator().manual_seed(0))
    expected = outputs[ids.where((ids >= 0) & (ids < 4), 4), torch.arange(len(ids)) // slots]
    assert torch.equal(backend.run("int8_routed_linear", x, ids, *weight), expected)
    assert torch.equal(reference.int8_routed_linear(x, ids, *weight), expected)


@pytest.mark.parametrize(("layout", "misalignment"), [("contiguous", 0), ("transposed", 1)])
def test_a_row_with_an_id_has_the_bits_of_its_experts_own_layer(backend, layout, misalignment):
    generator, ids = torch.Generator().manual_seed(0), torch.tensor([2, 0, 0, 1, 2, 0]).repeat_interleave(2)[::2]
    x, smoothing, scale = (torch.rand(shape, generator=generator) for shape in ((3, 272), (3, 272), (3, 40)))
    x, codes = cases.with_layout(x.bfloat16(), layout), cases.random_codes((3, 40, 272), generator)
    weight = ActivationQuantizer(smoothing, 256), codes, scale
    output = backend.run("int8_routed_linear", x, ids, *weight, misalignment=misalignment)
    for row, e in enumerate(ids.tolist()):
        own = ActivationQuantizer(smoothing[e], 256), codes[e], scale[e], None
        assert torch.equal(output[row], reference.int8_linear(x[row // 2], *own))
