import pytest
import torch

from qtensor import Int8Weight


def weight(seed):
    torch.manual_seed(seed)
    return Int8Weight.from_float(torch.randn(4, 8), smoothing=torch.rand(8) + 0.5, input_scale=0.1 + seed)


def replace_inner_tensors(destination, other):
    for name in ("codes", "scale", "smoothing", "input_scale", "zero_point"):
        getattr(destination, name).copy_(getattr(other, name))


OVERWRITES = {
    "inner tensors": replace_inner_tensors,
    "codes through numpy": lambda destination, other: destination.codes.numpy().fill(7),
    "scales": lambda destination, other: destination.scale.data.mul_(3),
    "floats": lambda destination, other: destination.copy_(other.dequantize()),
    "another weight": torch.Tensor.copy_,
}


@pytest.mark.parametrize("overwrite", OVERWRITES.values(), ids=OVERWRITES)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_chunk_that_was_overwritten_never_comes_back(overwrite, dim):
    destination, source = weight(0), weight(1)
    (first, second), (new_first, new_second) = destination.chunk(2, dim), source.chunk(2, dim)
    first.copy_(new_first)
    overwrite(destination, weight(2))
    expected = torch.cat([first.dequantize(), new_second.dequantize()], dim)
    second.copy_(new_second)
    torch.testing.assert_close(destination.dequantize(), expected, rtol=0, atol=0.02 * expected.abs().max())


@pytest.mark.parametrize("dim", [0, 1])
def test_chunks_that_arrive_one_by_one_are_copied_exactly(dim):
    destination, source = weight(0), weight(1)
    for part, new in zip(destination.chunk(4, dim), source.chunk(4, dim), strict=True):
        part.copy_(new)
    assert torch.equal(destination.codes, source.codes) and torch.equal(destination, source)
    assert destination.input_scale == source.input_scale
