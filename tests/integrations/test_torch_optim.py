"""Our optimizers' state in PyTorch's."""

import pytest
import torch
from torch.testing import assert_close

from qtensor import AdamW8bit, Muon8bit, SGD8bit
from tests.optim.helpers import parameters, train

TWINS = [
    (AdamW8bit, torch.optim.AdamW, {}),
    (SGD8bit, torch.optim.SGD, {"momentum": 0.9}),
    (Muon8bit, torch.optim.Muon, {}),
]


@pytest.mark.parametrize(("ours", "theirs", "options"), TWINS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_our_state_dict_loads_as_our_float_state_dict_does(monkeypatch, ours, theirs, options, dtype):
    monkeypatch.setenv("QTENSOR_BACKEND", "reference")  # which compiles nothing
    train(source := ours(parameters((64, 64), (7, 3), dtype=dtype), master_weight_bits=24, **options), range(2))
    before, states = source.float_state_dict()["state"], []
    for state_dict in (source.state_dict(), source.float_state_dict()):
        optimizer = theirs(parameters((64, 64), (7, 3), dtype=dtype), **options)
        optimizer.load_state_dict(state_dict=state_dict)
        train(optimizer, range(2, 4))
        states.append(optimizer.state_dict()["state"])
    assert_close(*states, rtol=0, atol=0)
    assert {type(value) for value in states[0][0].values()} == {torch.Tensor}
    assert_close(source.float_state_dict()["state"], before, rtol=0, atol=0)
