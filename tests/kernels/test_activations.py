import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qtensor.kernels import reference
from qtensor.kernels.activations import ActivationQuantizer
from tests.kernels import cases

STATIC = torch.tensor([0.02]), torch.tensor([-37], dtype=torch.int32)
DYNAMIC = None, None
BEYOND_ONE_CHUNK = 2 * 8192 + 77

shapes = st.tuples(st.integers(0, 4), cases.lengths(2100))
rotations = st.sampled_from([1, 2, 4, 8, 16, 32, 64, 128, 256])
modes = st.sampled_from([DYNAMIC, STATIC, (STATIC[0], None)])


@settings(max_examples=40)
@given(shapes, rotations, modes, cases.float_dtypes, cases.layouts, cases.misalignments, cases.generators)
@example((2, BEYOND_ONE_CHUNK), 256, DYNAMIC, torch.bfloat16, "contiguous", 0, torch.Generator())
@example((2, BEYOND_ONE_CHUNK), 64, STATIC, torch.float16, "padded rows", 1, torch.Generator())
def test_codes_and_scales_match_the_reference(backend, shape, rotation, mode, dtype, layout, misalignment, generator):
    x = cases.with_layout(torch.randn(shape, generator=generator).to(dtype), layout)
    smoothing = cases.with_layout(torch.rand(shape[1], generator=generator) + 0.5, layout)
    quantizer = ActivationQuantizer(smoothing, rotation, *mode)
    codes, scale = backend.run("quantize_activations", x, quantizer, misalignment=misalignment)
    expected_codes, expected_scale = reference.quantize_activations(x, quantizer)
    assert torch.equal(scale, expected_scale)
    assert torch.equal(codes, expected_codes)


def test_rotation_is_the_hadamard_matrix(backend):
    codes, _ = backend.run(
        "quantize_activations", torch.eye(4), ActivationQuantizer(torch.ones(4), 4, torch.tensor([0.5]))
    )
    assert codes.tolist() == [[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]


def test_ties_round_to_even_before_the_zero_point_and_large_values_saturate(backend):
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 164.0, 165.0, -91.0, -92.0, 1e30, -1e30]])
    codes, _ = backend.run("quantize_activations", x, ActivationQuantizer(torch.ones(11), 1, torch.ones(1), STATIC[1]))
    assert codes.tolist() == [[-37, -35, -35, -37, -39, 127, 127, -128, -128, 127, -128]]


def test_a_row_of_zeros_gets_zero_codes_and_a_positive_scale(backend):
    codes, scale = backend.run("quantize_activations", torch.zeros(1, 40), ActivationQuantizer(torch.ones(40)))
    assert not codes.any()
    assert 0 < scale < 1e-20


@pytest.mark.parametrize("mode", [STATIC, DYNAMIC], ids=["static", "dynamic"])
@pytest.mark.parametrize("K", [40, BEYOND_ONE_CHUNK])
def test_only_rows_that_are_not_finite_get_a_nan_scale(backend, mode, K):
    x = torch.ones(4, K, dtype=torch.bfloat16)
    x[0, 0], x[2, -1], x[3, K // 2] = math.nan, math.nan, -math.inf
    _, scale = backend.run("quantize_activations", x, ActivationQuantizer(torch.ones(K), 1, *mode))
    assert scale.isnan().tolist() == [True, False, True, True]


@pytest.mark.parametrize("layout", ["contiguous", "every other column"])
def test_each_row_may_be_given_its_own_scale(backend, layout):
    scales = cases.with_layout(torch.tensor([1.0, 2.0, 8.0]), layout)
    codes, scale = backend.run(
        "quantize_activations", torch.full((3, 2), 16.0), ActivationQuantizer(torch.ones(2), 1, scales)
    )
    assert (codes.tolist(), scale.tolist()) == ([[16, 16], [8, 8], [2, 2]], [1, 2, 8])
