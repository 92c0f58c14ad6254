"""A write reaches every weight on the same memory, with its rotation, or raises."""

import copy
import io

import pytest
import torch
from torch import nn

from qtensor import Int8Weight


def weight(rotation, seed=0):
    torch.manual_seed(seed)
    return Int8Weight.from_float(torch.randn(12, 40), rotation=rotation)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: nn.Parameter(tensor, requires_grad=False)])
def test_a_shallow_copy_shares_the_rotation(wrap):
    original = wrap(weight(16))
    duplicate = copy.copy(original)
    assert isinstance(duplicate, nn.Parameter) == isinstance(original, nn.Parameter)
    duplicate.copy_(weight(1, seed=1))
    assert torch.equal(original, weight(1, seed=1))


def test_tied_weights_from_a_pickle_share_the_rotation():
    tied = weight(16)
    torch.save([tied.detach(), tied.detach(), tied.clone()], file := io.BytesIO())
    head, embedding, other = torch.load(io.BytesIO(file.getvalue()))
    head.copy_(weight(1, seed=1))
    assert torch.equal(embedding, weight(1, seed=1)) and torch.equal(other, tied)


def test_a_foreach_copy_is_exact():
    rotated, plain = weight(16), torch.zeros(12, 40)
    torch._foreach_copy_([rotated, plain], [weight(1, seed=1)] * 2)
    assert rotated.rotation == 1 and torch.equal(rotated, weight(1, seed=1)) and torch.equal(plain, rotated)


def test_a_compiled_copy_refuses_another_rotation():
    rotated = weight(16)
    with pytest.raises(RuntimeError, match="outside the compiled function"):
        torch.compile(lambda old, new: old.copy_(new), backend="aot_eager")(rotated, weight(1, seed=1))
    assert torch.equal(rotated, weight(16))


def test_a_foreach_write_before_the_backward_pass_of_any_op_raises():
    frozen = weight(16)
    output = torch.einsum("bi,oi->bo", torch.randn(3, 40, requires_grad=True), frozen)
    torch._foreach_mul_([frozen], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
