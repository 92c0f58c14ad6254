import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qtensor.kernels import reference
from qtensor.kernels.blocks import scale_shape
from tests.kernels import cases

shapes = st.tuples(st.integers(0, 9), cases.lengths(2100))
TABLES = [("two_slope", False), ("power", True), ("power", False), ("dynamic", True), ("dynamic", False)]
formats = st.builds(lambda table, size: (*table, size), st.sampled_from(TABLES), st.sampled_from([256, 1, 8, 64, 2048]))
every_table = pytest.mark.parametrize("table", TABLES, ids=str)


@settings(max_examples=30)
@given(shapes, formats, cases.float_dtypes, cases.layouts, cases.misalignments, cases.generators)
def test_quantize_matches_the_reference(backend, shape, format, dtype, layout, misalignment, generator):
    magnitudes = 10 ** torch.empty(shape).uniform_(-6, 2, generator=generator)
    values = cases.with_layout((torch.randn(shape, generator=generator) * magnitudes).to(dtype), layout)
    codes, scale = backend.run("quantize_blocks", values, *format, misalignment=misalignment)
    expected_codes, expected_scale = reference.quantize_blocks(values, *format)
    assert torch.equal(scale, expected_scale)
    cases.assert_codes_match(codes, expected_codes)


@settings(max_examples=30)
@given(shapes, formats, cases.layouts, cases.misalignments, cases.generators)
def test_dequantize_gives_the_references_bits(backend, shape, format, layout, misalignment, generator):
    codes = cases.with_layout(cases.random_codes(shape, generator, torch.uint8), layout)
    scale = cases.with_layout(torch.rand(scale_shape(shape, format[2]), generator=generator), layout)
    values = backend.run("dequantize_blocks", codes, scale, *format, misalignment=misalignment)
    assert torch.equal(values, reference.dequantize_blocks(codes, scale, *format))


@every_table
def test_every_code_survives_a_round_trip_at_any_scale(backend, table):
    scale = torch.tensor([[1e-15], [0.37], [1.0], [3e38]])
    codes = torch.arange(256).clamp(min=table == ("power", True)).to(torch.uint8).repeat(4, 1)
    values = backend.run("dequantize_blocks", codes, scale, *table, 256)
    codes_again, scale_again = backend.run("quantize_blocks", values, *table, 256)
    assert torch.equal(codes_again, codes)
    assert torch.equal(scale_again, scale)


@every_table
def test_non_finite_values_become_zero_without_affecting_their_block(backend, table):
    values = torch.tensor([[math.nan, math.inf, -math.inf, 2.0], [0.0, 0.0, 0.0, 0.0]])
    stored = backend.run("quantize_blocks", values, *table, 256)
    assert reference.dequantize_blocks(*stored, *table, 256).tolist() == [[0, 0, 0, 2], [0, 0, 0, 0]]


@pytest.mark.parametrize("qmap", ["two_slope", "power"])
def test_a_tiny_second_moment_does_not_become_zero(backend, qmap):
    codes, _ = backend.run("quantize_blocks", torch.tensor([[1e-30, 0.0, 1.0], [1e-30, -0.0, 1e38]]), qmap, False, 256)
    assert codes.tolist() == [[1, 0, 255]] * 2


def two_slope_table():
    """By its definition: square roots have 4 even steps an octave, and 32 from 2⁻⁵ up."""
    coarse = [2.0**power * (1 + part / 4) for power in range(-29, -5) for part in range(4)]
    fine = [2.0**power * (1 + part / 32) for power in range(-5, 0) for part in range(32)]
    return torch.tensor([0, *coarse[2:], *fine, 1]).square()


def test_two_slope_codes_stand_for_the_defined_values(backend):
    codes = torch.arange(256, dtype=torch.uint8)[None]
    values = backend.run("dequantize_blocks", codes, torch.ones(1, 1), "two_slope", False, 256)
    assert torch.equal(values[0], two_slope_table())


def test_two_slope_rounds_to_the_code_with_the_nearest_root(backend):
    values = 0.37 * 2 ** (-60 * torch.rand(8, 256) ** 2)
    codes, scale = backend.run("quantize_blocks", values, "two_slope", False, 256)
    distances = ((values.double() / scale).sqrt()[..., None] - two_slope_table()[1:].sqrt()).abs()
    assert torch.equal(codes.long(), distances.argmin(dim=2) + 1)
