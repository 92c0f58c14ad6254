"""Files that earlier versions wrote must keep loading. The folders under golden/ are never written again."""

from pathlib import Path

import pytest
import torch
from torch import nn

import qtensor
from qtensor.formats.vllm_shards.writer import shard
from tests.formats.helpers import read_json, stored

GOLDEN = Path(__file__).with_name("golden")
LAYER = "model.layers.0.mlp.down_proj"


def ramp(rows, columns):
    """The codes of every golden int8 weight."""
    return (torch.arange(rows * columns) * 7 % 255 - 127).view(rows, columns).to(torch.int8)


@pytest.mark.parametrize("name", ["model-v1", "model-v3"])
def test_a_plain_model_loads(name):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 2, bias=False))
    qtensor.load(model, GOLDEN / name)
    static, dynamic = model[0].weight, model[2].weight
    assert model[1].weight is static
    assert torch.equal(static.dequantize(), ramp(4, 4) * 0.25 * torch.tensor([1, 2, 4, 8]))
    assert (static.input_scale.item(), static.zero_point.item(), model[0].bias.tolist()) == (0.5, -3, [0, 1, 2, 3])
    assert torch.equal(dynamic.codes, ramp(2, 4))
    assert (dynamic.is_static, dynamic.rotation, dynamic.dtype) == (False, 4, torch.bfloat16)


def test_model_v2_loads():
    weight = qtensor.from_pretrained(GOLDEN / "model-v2").get_submodule(LAYER).weight
    assert torch.equal(weight.dequantize(), (ramp(8, 8) / 128).half())


def test_folder_with_copied_tensors_loads_and_passes_them_on(tmp_path):
    """Its model is bf16, with a final norm that is stored in fp32, and a value head that has no place in it."""
    model = qtensor.from_pretrained(GOLDEN / "copied-v1")
    assert torch.equal(model.model.norm.weight, torch.ones(8, dtype=torch.bfloat16))
    qtensor.export(model, tmp_path)
    assert torch.equal(stored(tmp_path)["model.norm.weight"], torch.full((8,), 1 + 2**-12))
    assert stored(tmp_path)["value_head.weight"].tolist() == [[0, 1, 2]]


def test_optimizer_v1_loads():
    """The saved optimizer took one step, on gradients of 2."""
    parameter = nn.Parameter(torch.zeros(16, 256))
    optimizer = qtensor.AdamW8bit([parameter])
    qtensor.load(optimizer, GOLDEN / "optimizer-v1")
    state, [group] = optimizer.state[parameter], optimizer.param_groups
    assert (group["lr"], group["betas"], state["step"].item()) == (0.125, (0.5, 0.75), 1)
    assert isinstance(state["exp_avg"], qtensor.OptimState8bit)
    assert state["exp_avg"].dequantize().unique().tolist() == [0.5 * 2]
    assert state["exp_avg_sq"].dequantize().unique().tolist() == [0.25 * 2**2]


@pytest.mark.parametrize("format", ["compressed-tensors", "ascend"])
def test_export_loads_and_is_written_the_same_today(format, tmp_path):
    model = qtensor.from_pretrained(GOLDEN / format)
    weight = model.get_submodule(LAYER).weight
    assert torch.equal(weight.dequantize(), (ramp(8, 8) / 128).half())
    assert (weight.input_scale.item(), weight.zero_point.item()) == (1 / 16, 5)
    qtensor.export(model, tmp_path, format)
    torch.testing.assert_close(stored(tmp_path), stored(GOLDEN / format), rtol=0, atol=0)
    name, key = ("quant_model_description.json", None) if format == "ascend" else ("config.json", "quantization_config")
    today, then = (read_json(folder / name) for folder in (tmp_path, GOLDEN / format))
    assert today.get(key, today) == then.get(key, then)


@pytest.mark.parametrize("name", ["shards-v1", "shards-v2"])
def test_shards_load_and_are_written_the_same_today(name, tmp_path):
    own = qtensor.load_shard(GOLDEN / name, 1, 2)
    assert torch.equal(own[f"{LAYER}.weight"], ramp(8, 8)[:, 4:])
    assert torch.equal(own[f"{LAYER}.quant_bias"], -5 * ramp(8, 8).sum(dim=1).int())
    assert own[f"{LAYER}.deq_scale"].tolist() == [0x3A000000] * 8  # 2⁻¹¹
    shard(GOLDEN / "ascend", tmp_path, 2)
    torch.testing.assert_close(qtensor.load_shard(tmp_path, 1, 2), own, rtol=0, atol=0)
