import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qtensor.kernels import reference
from tests.kernels import cases

shapes = st.tuples(st.integers(0, 2), st.integers(0, 3), cases.lengths(300))


def test_the_reference_scales_rotates_and_then_smooths():
    codes, smoothing = torch.tensor([[[1, 2, 3, 5]]], dtype=torch.int8), torch.tensor([[1.0, 1.0, 1.0, 10.0]])
    values = reference.dequantize_weight(codes, torch.tensor([[2.0]]), smoothing, 4, torch.float16)
    assert values.tolist() == [[[1 + 2 + 3 + 5, 1 - 2 + 3 - 5, 1 + 2 - 3 - 5, 10 * (1 - 2 - 3 + 5)]]]


@settings(max_examples=12)
@given(
    shapes, st.sampled_from([1, 2, 128, 256]), cases.float_dtypes, cases.layouts, cases.misalignments, cases.generators
)
@example((2, 2, 2048 + 77), 64, torch.bfloat16, "padded rows", 0, torch.Generator())
def assert_values_match(backend, shape, rotation, dtype, layout, misalignment, generator):
    E, N, K = shape
    tensors = cases.random_codes(shape, generator), *(torch.rand(E, n, generator=generator) for n in (N, K))
    arguments = *(cases.with_layout(tensor, layout) for tensor in tensors), rotation, dtype
    values = backend.run("dequantize_weight", *arguments, misalignment=misalignment)
    assert torch.equal(values, reference.dequantize_weight(*arguments))


def test_values_match_the_reference(backend):
    if not hasattr(backend.module, "dequantize_weight"):
        pytest.skip("this backend uses the reference")
    assert_values_match(backend)
