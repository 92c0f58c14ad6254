"""Hypothesis strategies and comparisons for the conformance suite."""

import functools

import torch
from hypothesis import strategies as st

FLOAT_DTYPES = [torch.float32, torch.bfloat16, torch.float16]

float_dtypes = st.sampled_from(FLOAT_DTYPES)
generators = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))
misalignments = st.sampled_from([0, 1, 3])
layouts = st.sampled_from(["contiguous", "transposed", "padded rows", "every other column"])


def lengths(most):
    """A strategy for lengths that favors those at and around vector and tile boundaries."""
    edges = [edge + offset for edge in (16, 64, 128, 256, 512, 2048) for offset in (0, -1, 1) if edge + offset <= most]
    return st.integers(1, most) | st.sampled_from(edges or [most])


def with_layout(tensor, layout):
    """Copy a tensor into the named memory layout."""
    if layout == "contiguous" or not tensor.ndim:
        return tensor
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    *leading, columns = tensor.shape
    if layout == "padded rows":
        return tensor.new_zeros((*leading, columns + 16))[..., :columns].copy_(tensor)
    return tensor.new_zeros((*leading, 2 * columns))[..., ::2].copy_(tensor)


def random_codes(shape, generator, dtype=torch.int8):
    return torch.randint(0, 256, shape, generator=generator).to(dtype)


def assert_few_differ(actual, expected):
    """Allow a few mismatches: backends round fp32 differently, which moves values that lie on a boundary."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual != expected).sum() <= 1 + actual.numel() // 200


def assert_codes_match(actual, expected):
    assert_few_differ(actual, expected)
    assert ((actual.int() - expected.int()).abs() <= 1).all()


def signed_weight(rows, width):
    """The codes, scale and smoothing of a weight that is rotated in blocks of 256, with signs, and its floats."""
    codes = random_codes((rows, width), None)
    scale, smoothing = ((torch.rand(n) + 0.5) * (1 - 2 * torch.randint(2, (n,))) for n in (rows, width))
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 8) / 16
    rotated = (codes.float().unflatten(1, (-1, 256)) @ hadamard).flatten(1)
    return codes, scale / 1000, smoothing, rotated * scale[:, None] / 1000 * smoothing
