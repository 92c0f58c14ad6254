"""State dicts that a release wrote, beside the values that they stood for. The file is never regenerated."""

import functools
from pathlib import Path

import pytest
import torch

from qtensor import Lion8bit, Muon8bit, SGD8bit
from tests.optim.helpers import is_8bit, parameters, train

SHAPES = (16, 260), (2, 3)
RECIPES = {
    "sgd": (functools.partial(SGD8bit, lr=0.25, momentum=0.9, nesterov=True), torch.float32),
    "lion": (functools.partial(Lion8bit, lr=0.25), torch.bfloat16),
    "muon": (functools.partial(Muon8bit, lr=0.25, master_weight_bits=24), torch.bfloat16),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_released_state_dict_loads_and_resumes(name):
    stored = torch.load(Path(__file__).parent / "golden" / "momentum-v1.pt", weights_only=True)[name]
    make, dtype = RECIPES[name]
    optimizer = make(params := parameters(*SHAPES, dtype=dtype), lr=0)
    optimizer.load_state_dict(stored["state dict"])
    state = optimizer.state_dict()["state"]
    assert any(map(is_8bit, state[0].values())) and optimizer.param_groups[0]["lr"] == 0.25
    values = {index: {key: value + 0 for key, value in entry.items()} for index, entry in state.items()}
    torch.testing.assert_close(values, stored["values"], rtol=1e-6, atol=0)
    train(optimizer, [3])
    assert params[0].isfinite().all() and not torch.equal(params[0], parameters(*SHAPES, dtype=dtype)[0])
