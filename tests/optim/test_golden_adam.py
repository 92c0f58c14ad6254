"""Adam's stored state. A second moment in the earlier table is converted once, to the nearest code of today's."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import qtensor
from qtensor import AdamW8bit

GOLDEN = Path(__file__).parents[1] / "golden"
EXPECTED = torch.load(GOLDEN / "v1" / "expected.pt", weights_only=True)["state"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def stored():
    return torch.load(GOLDEN / "v1" / "optimizer.pt", weights_only=True)


def by_load_state_dict(optimizer, param, folder):
    optimizer.load_state_dict(stored())


def into_a_flat_buffer(optimizer, param, folder):
    qtensor.fuse_(nn.ParameterList([param]), optimizer)
    optimizer.load_state_dict(stored())


def from_a_folder(optimizer, param, folder):
    earlier = torch.optim.AdamW([param])
    earlier.param_groups[0]["lr"] = 0.01
    (earlier.state[param],) = stored()["state"].values()
    qtensor.save(earlier, folder / "state")
    qtensor.load(optimizer, folder / "state")


def from_two_ranks_of_dcp(optimizer, param, folder):
    param.grad = torch.ones_like(param)
    optimizer.step()
    dcp.load(state := {"optim": optimizer.state_dict()}, checkpoint_id=GOLDEN / "v1" / "dcp")
    optimizer.load_state_dict(state["optim"])


def loaded(route, folder):
    param = nn.Parameter(torch.zeros(17, 260, dtype=torch.bfloat16))
    optimizer = AdamW8bit([param], master_weight_bits=24)
    route(optimizer, param, folder)
    param.data.zero_()
    return optimizer, param


@pytest.mark.parametrize("route", [by_load_state_dict, into_a_flat_buffer, from_a_folder, from_two_ranks_of_dcp])
def test_state_of_version_1_loads_at_the_nearest_codes(route, tmp_path):
    optimizer, param = loaded(route, tmp_path)
    assert optimizer.param_groups[0]["lr"] == 0.01
    state = {key: value + 0 for key, value in optimizer.state[param].items()}

    table = torch.load(GOLDEN / "v2" / "second_moment.pt", weights_only=True)["state"].qmap
    blocks = EXPECTED["exp_avg_sq"].split(256, dim=1)
    scales = torch.cat([block.amax(dim=1, keepdim=True).expand_as(block) for block in blocks], dim=1)
    nearest = ((EXPECTED["exp_avg_sq"].double() / scales).sqrt()[..., None] - table.sqrt()).abs().argmin(dim=2)
    torch.testing.assert_close(state, EXPECTED | {"exp_avg_sq": table[nearest] * scales}, rtol=0, atol=0)


def test_state_of_version_1_trains_on_as_in_fp32():
    ours, theirs = nn.Parameter(torch.zeros(17, 260)), nn.Parameter(torch.zeros(17, 260))
    optimizers = AdamW8bit([ours]), torch.optim.AdamW([theirs])
    # Assigned as it is, as a pickle of a whole optimizer holds it.
    (old,) = stored()["state"].values()
    optimizers[0].state[ours] = {key: old[key] for key in ("step", "exp_avg", "exp_avg_sq")}
    optimizers[1].state[theirs] = {key: EXPECTED[key].clone() for key in ("step", "exp_avg", "exp_avg_sq")}
    for _ in range(20):
        ours.grad = theirs.grad = torch.randn(17, 260) * EXPECTED["exp_avg"].std()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_a_second_moment_of_version_2_keeps_its_values():
    golden = torch.load(GOLDEN / "v2" / "second_moment.pt", weights_only=True)
    assert torch.equal(golden["state"].dequantize(), golden["values"])
    assert golden["state"].__reduce_ex__(2)[1][1] == 2
