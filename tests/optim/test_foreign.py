"""Taking over a run from another library."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qtensor import AdamW8bit
from tests.optim.helpers import distance, is_8bit, parameters, reloaded, train

SHAPES = (64, 256), (33, 200), (7,)
GOLDEN = Path(__file__).parent / "golden"

# Each file holds a peer's parameters and state after steps 0 to 9, and its parameters after steps 10 to 12.
TAKE_OVER = """
import sys
sys.modules.update(torchao=None, bitsandbytes=None)
import copy, torch, qtensor
from tests.optim.helpers import distance, train
for path in sys.argv[1:]:
    start, state, end = torch.load(path, weights_only=True)
    params = copy.deepcopy(start)
    optimizer = qtensor.AdamW8bit(params)
    optimizer.load_state_dict(state)
    train(optimizer, range(10, 13))
    assert isinstance(optimizer.state[params[0]]["exp_avg"], qtensor.OptimState8bit)
    assert optimizer.state_dict()["param_groups"][0].keys() == torch.optim.AdamW(params).param_groups[0].keys()
    print(distance(params, end, start))
"""


def test_files_of_both_peers_are_taken_over_without_them():
    files = [GOLDEN / "torchao-0.18.pt", GOLDEN / "bitsandbytes-0.50.pt"]
    distances = subprocess.check_output([sys.executable, "-c", TAKE_OVER, *files], text=True).split()
    assert len(distances) == 2 and max(map(float, distances)) < 0.05


def test_torchaos_live_state_is_taken_over_and_its_files_stay_its_own():
    peer = pytest.importorskip("torchao.optim")
    params = parameters(*SHAPES)
    theirs = peer.AdamW8bit(params, lr=1e-2)
    with torch.compiler.set_stance("force_eager"):
        train(theirs, range(10))
        start, ours = copy.deepcopy(params), AdamW8bit(mine := copy.deepcopy(params))
        ours.load_state_dict(theirs.state_dict())
        assert type(reloaded(theirs.state_dict())["state"][0]["exp_avg"]) is peer.subclass_8bit.OptimState8bit
        train(theirs, range(10, 13))
    train(ours, range(10, 13))
    assert distance(mine, params, start) < 0.05 and is_8bit(ours.state[mine[1]]["exp_avg_sq"])


def old_bitsandbytes_state():
    """Return a state as bitsandbytes saved it before 0.44: flat keys, and blocks of 2,048."""
    codes, table = torch.randint(256, (33, 200), dtype=torch.uint8), torch.linspace(0, 1, 256)
    state = {"step": 5, "state1": codes, "state2": codes, "qmap1": table, "qmap2": table}
    state |= {"absmax1": torch.tensor([1.0, 2, 3, 4]), "absmax2": torch.ones(4)}
    expected = table[codes.long()] * (torch.arange(33 * 200) // 2048 + 1).view(33, 200)
    return {"state": {0: state}, "param_groups": [{"lr": 0.1, "params": [0]}]}, expected


def test_bitsandbytes_older_layout_is_read():
    (saved, expected), (param,) = old_bitsandbytes_state(), parameters((33, 200))
    optimizer = AdamW8bit([{"params": [param], "state_bits": 32}])
    optimizer.load_state_dict(saved)
    assert torch.equal(optimizer.state[param]["exp_avg"], expected) and optimizer.state[param]["step"] == 5


def test_scales_that_fit_no_block_size_are_refused():
    saved, _ = old_bitsandbytes_state()
    saved["state"][0]["absmax2"] = torch.ones(5)
    with pytest.raises(ValueError, match=r"parameter 0 .* 256 or 2048"):
        AdamW8bit(parameters((33, 200))).load_state_dict(saved)
