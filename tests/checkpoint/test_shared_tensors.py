"""The chunks by which DCP addresses a model's file."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from qtensor.checkpoint.shared_tensors import chunks_of


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 40), st.data())
def test_chunks_hold_a_range_of_elements_in_order(shape, limit, data):
    numbers = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, numbers.numel() - 1))
    stop = data.draw(st.integers(start + 1, numbers.numel()))
    found = []
    for chunk in chunks_of(shape, start, stop, limit):
        part = numbers[tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))]
        assert part.shape == chunk.sizes and part.numel() <= limit
        found += part.flatten().tolist()
    assert found == list(range(start, stop))
