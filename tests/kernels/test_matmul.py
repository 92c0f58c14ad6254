import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from qtensor.kernels import reference
from qtensor.kernels.activations import ActivationQuantizer, Int8Input
from tests.kernels import cases

sizes = st.tuples(st.integers(0, 5) | cases.lengths(140), st.just(0) | cases.lengths(140), cases.lengths(600))
zero_points = st.none() | st.integers(-128, 127).map(lambda value: torch.tensor([value], dtype=torch.int32))


def integer_matmul(x_codes, zero_point, codes):
    return (x_codes.long() - (0 if zero_point is None else zero_point)) @ codes.long().T


def assert_sums_are_exact(backend, size, zero_point, generator, layouts=("contiguous",) * 2, misalignment=0):
    M, N, K = size
    x_codes = cases.with_layout(cases.random_codes((M, K), generator), layouts[0])
    codes = cases.with_layout(cases.random_codes((N, K), generator), layouts[1])
    arguments = Int8Input(x_codes, torch.ones(1).expand(M), zero_point), codes, torch.ones(N), None, torch.float32
    output = backend.run("int8_matmul", *arguments, misalignment=misalignment)
    assert torch.equal(output, integer_matmul(x_codes, zero_point, codes).float())


@settings(max_examples=40)
@given(sizes, zero_points, cases.generators, st.tuples(cases.layouts, cases.layouts), cases.misalignments)
@example((1100, 130, 32), torch.tensor([5], dtype=torch.int32), torch.Generator(), ("contiguous",) * 2, 0)
@example((70, 9, 2100), torch.tensor([-128], dtype=torch.int32), torch.Generator(), ("padded rows",) * 2, 0)
def test_sums_are_those_of_integer_arithmetic(backend, size, zero_point, generator, layouts, misalignment):
    assert_sums_are_exact(backend, size, zero_point, generator, layouts, misalignment)


def test_sums_are_exact_for_every_small_number_of_rows(backend):
    generator, zero_point = torch.Generator().manual_seed(0), torch.tensor([-7], dtype=torch.int32)
    for M in range(1, 68):
        assert_sums_are_exact(backend, (M, 3, 20), zero_point, generator)


@pytest.mark.parametrize("M", [1, 65])
def test_the_largest_sums_do_not_saturate(backend, M):
    K = 65_536
    x_codes = torch.full((M, K), 127, dtype=torch.int8)
    codes = torch.tensor([[-128], [127]], dtype=torch.int8).repeat(1, K)
    arguments = Int8Input(x_codes, torch.ones(M), torch.tensor([-128], dtype=torch.int32)), codes, torch.ones(2), None
    output = backend.run("int8_matmul", *arguments, torch.float32)
    assert output.tolist() == [[255 * -128 * K, 255 * 127 * K]] * M


@pytest.mark.parametrize("others", [-128, 0, 127])
def test_no_pair_of_codes_saturates(backend, others):
    """Without VNNI, x86 adds two byte products in int16. Each token has 32 pairs, and others that set its mean."""
    values = torch.arange(-128, 128, 1 if backend.name == "cpu" else 51)
    pairs = torch.cartesian_prod(values, values).flatten().to(torch.int8)
    x_codes = F.pad(F.pad(pairs, (0, -len(pairs) % 256)).view(-1, 64), (0, 960), value=others)
    codes = torch.tensor([[127, 127], [127, -128], [-128, 127], [-128, -128]], dtype=torch.int8).repeat(1, 512)
    output = backend.run(
        "int8_matmul", Int8Input(x_codes, torch.ones(len(x_codes)), None), codes, torch.ones(4), None, torch.float32
    )
    assert torch.equal(output, integer_matmul(x_codes, None, codes).float())


def test_sums_are_exact_where_every_pair_is_far_from_the_mean(backend):
    x_codes = torch.tensor([127, 127, -128, -128], dtype=torch.int8).repeat(5, 16_384)
    codes = cases.random_codes((3, 65_536), torch.Generator().manual_seed(0))
    output = backend.run(
        "int8_matmul", Int8Input(x_codes, torch.ones(5), None), codes, torch.ones(3), None, torch.float32
    )
    assert torch.equal(output, integer_matmul(x_codes, None, codes).float())


@pytest.mark.parametrize("M", [1, 70])
def test_fp16_output_is_right_where_the_unscaled_sums_overflow_it(backend, M):
    x_codes, codes = torch.full((M, 512), 100, dtype=torch.int8), torch.full((3, 512), -100, dtype=torch.int8)
    scales = torch.full((M,), 2.0**-14), torch.full((3,), 2.0**-12)  # and their product underflows it
    output = backend.run("int8_matmul", Int8Input(x_codes, scales[0], None), codes, scales[1], None, torch.float16)
    assert output.tolist() == [[-100 * 100 * 512 * 2.0**-26] * 3] * M


@settings(max_examples=25)
@given(sizes, zero_points, cases.float_dtypes, st.none() | cases.float_dtypes, cases.layouts, cases.generators)
def test_scales_and_bias_are_applied_in_fp32(backend, size, zero_point, dtype, bias_dtype, layout, generator):
    M, N, K = size
    x_codes, codes = cases.random_codes((M, K), generator), cases.random_codes((N, K), generator)
    x_scale, scale = (cases.with_layout(torch.rand(n, generator=generator) / 100, layout) for n in (M, N))
    bias = bias_dtype and cases.with_layout(torch.randn(N, generator=generator).to(bias_dtype), layout)
    output = backend.run("int8_matmul", Int8Input(x_codes, x_scale, zero_point), codes, scale, bias, dtype)
    expected = integer_matmul(x_codes, zero_point, codes).float() * (x_scale[:, None] * scale)
    assert_close(output, (expected if bias is None else expected + bias).to(dtype), rtol=0, atol=0)


@settings(max_examples=15)
@given(
    st.sampled_from([(), (1,), (0,), (2, 3), (2, 1, 9)]),
    st.tuples(cases.lengths(70), cases.lengths(300)),
    st.sampled_from([1, 32]),
    zero_points,
    cases.float_dtypes,
    cases.layouts,
    cases.generators,
)
def test_linear_matches_the_reference(backend, batch, weight_shape, rotation, zero_point, dtype, layout, generator):
    N, K = weight_shape
    x = cases.with_layout(torch.randn((*batch, K), generator=generator).to(dtype), layout)
    smoothing, scale, bias = (torch.rand(n, generator=generator) for n in (K, N, N))
    input_scale = None if zero_point is None else torch.tensor([0.02])
    weight = cases.random_codes(weight_shape, generator), scale / 100, bias.to(dtype)
    arguments = x, ActivationQuantizer(smoothing, rotation, input_scale, zero_point), *weight
    assert_close(backend.run("int8_linear", *arguments), reference.int8_linear(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", cases.FLOAT_DTYPES, ids=str)
def test_a_nan_in_one_token_propagates_only_to_that_tokens_outputs(backend, dtype):
    x = torch.ones(3, 8, dtype=dtype)
    x[1, 5] = math.nan
    weight = torch.ones(2, 8, dtype=torch.int8), torch.ones(2), None
    output = backend.run("int8_linear", x, ActivationQuantizer(torch.ones(8), 1, torch.tensor([0.5])), *weight)
    assert_close(output, torch.tensor([[8, 8], [math.nan, math.nan], [8, 8]], dtype=dtype), equal_nan=True)
