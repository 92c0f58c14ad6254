"""Inductor runs the layers of one input as one op."""

import torch
import torch.nn.functional as F

from qtensor import Int8Weight
from qtensor.ops import planned_linear


@torch.no_grad()
def test_compiled_siblings_are_one_call(monkeypatch):
    weights = [Int8Weight.from_float(torch.randn(8, 8), rotation=rotation) for rotation in (1, 2, 4, 8)]
    x, bias = torch.randn(2, 3, 8), torch.randn(8)

    def block(x):
        query, key, value = (F.linear(x, weight, bias) for weight in weights[:3])
        first = F.linear(query, weights[3])
        return key, value, F.linear(query, weights[0], first[0, 0])  # its bias is not ready when `first` is computed

    compiled, calls, run = torch.compile(block, fullgraph=True, dynamic=True), [], planned_linear._run
    expected = block(x)
    torch.testing.assert_close(compiled(x), expected, rtol=0, atol=0)
    monkeypatch.setattr(
        planned_linear, "_run", lambda x, rotations, *rest: calls.append(rotations) or run(x, rotations, *rest)
    )
    torch.testing.assert_close(compiled(x[:, :2].contiguous()), block(x[:, :2]), rtol=0, atol=0)
    assert sorted(map(sorted, calls)) == [[1], [1, 2, 4], [8]]


def test_a_repeated_call_of_the_op_is_not_planned_again(monkeypatch):
    weight, (first, second) = Int8Weight.from_float(torch.randn(8, 8)), torch.randn(2, 1, 8).clone().unbind()
    operands = *weight._quantizer, weight.codes, weight.scale, None
    planned_linear.int8_linear(first.clone(), *operands)
    expected = F.linear(second, weight)
    monkeypatch.setattr(planned_linear, "_validate", None)
    assert torch.equal(planned_linear.int8_linear(second.clone(), *operands), expected)
