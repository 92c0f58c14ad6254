"""Files that a release wrote. They are never regenerated: every later release must read them, whole.

`expected.pt` holds plain tensors: what each file stood for when it was written.
"""

from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qtensor
from qtensor import Int8DynamicConfig, Int8MeasuredConfig, Int8Weight, OptimState8bit, load_scales, quantize_

GOLDEN = Path(__file__).parent / "golden" / "v1"
EXPECTED = torch.load(GOLDEN / "expected.pt", weights_only=True)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def float_model():
    model = nn.Sequential(nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 8))
    model.load_state_dict(EXPECTED["float model"])
    return model


def test_pickled_tensors():
    tensors = torch.load(GOLDEN / "tensors.pt", weights_only=True)
    assert tensors.keys() == EXPECTED["tensors"].keys()
    for name, tensor in tensors.items():
        assert type(tensor) is (Int8Weight if "weight" in name else OptimState8bit)
        torch.testing.assert_close(tensor.dequantize(), EXPECTED["tensors"][name], rtol=1e-6, atol=0)


def test_pickled_experts():
    stored = torch.load(GOLDEN.with_name("v2") / "experts.pt", weights_only=True)
    weights, static = stored["weights"], stored["weights"]["static"]
    torch.testing.assert_close({name: weight.dequantize() for name, weight in weights.items()}, stored["values"])
    torch.testing.assert_close((static.input_scale, static.zero_point), stored["input scales"])


@pytest.mark.parametrize("name", ["measured.safetensors", "measured.pt"])
def test_measured_scales(name):
    read = Int8MeasuredConfig.load if name.endswith("safetensors") else lambda path: torch.load(path, weights_only=True)
    quantize_(model := float_model(), read(GOLDEN / name))
    torch.testing.assert_close(model(EXPECTED["input"]), EXPECTED["output"])


def test_an_int8_model_from_two_ranks_of_dcp():
    quantize_(model := float_model(), Int8MeasuredConfig.load(GOLDEN / "measured.safetensors"))
    for parameter in model.parameters():
        parameter.detach().zero_()
    dcp.load({"model": model.state_dict()}, checkpoint_id=GOLDEN / "dcp")
    torch.testing.assert_close(model(EXPECTED["input"]), EXPECTED["output"])


@pytest.mark.parametrize("name", ["attention.safetensors", "attention.pt"])
def test_recorded_attention_scales(name):
    torch.testing.assert_close(load_scales(GOLDEN / name), {"layer_0": EXPECTED["attention"]})


def test_a_pickled_shard_that_cuts_rotation_blocks():
    stored = torch.load(GOLDEN.with_name("v3") / "cut.pt", weights_only=True)
    torch.testing.assert_close(stored["weight"].dequantize(), stored["values"])


ROTATION = GOLDEN.with_name("rotation")
OUTPUTS = torch.load(ROTATION / "outputs.pt", weights_only=True)


def other_model(**options):
    model = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 8))
    quantize_(model, Int8DynamicConfig(**options))
    return model


def load_dcp(model, name):
    dcp.load(state := model.state_dict(), checkpoint_id=ROTATION / name)
    model.load_state_dict(state)


ROUTES = {
    "load_state_dict": lambda model: model.load_state_dict(torch.load(ROTATION / "unrotated.pt", weights_only=True)),
    "dcp": lambda model: load_dcp(model, "unrotated_dcp"),
    "safetensors": lambda model: safetensors.torch.load_model(model, ROTATION / "unrotated.safetensors"),
    "load": lambda model: qtensor.load(model, ROTATION / "unrotated"),
    "accelerate": lambda model: accelerate.load_checkpoint_in_model(model, str(ROTATION / "unrotated.safetensors")),
    "device_map": lambda model: accelerate.load_checkpoint_in_model(
        model, str(ROTATION / "unrotated.safetensors"), device_map={"": "cpu"}
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@torch.no_grad()
def test_an_unrotated_checkpoint_gives_its_old_output_in_a_rotated_model(route):
    model = other_model()
    model(OUTPUTS["input"])
    assert model[0].weight.rotation > 1
    ROUTES[route](model)
    torch.testing.assert_close(model(OUTPUTS["input"]), OUTPUTS["unrotated"])


def load_into_shards(name, options):
    model, mesh = other_model(**options), init_device_mesh("cpu", (dist.get_world_size(),))
    load_dcp(parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}), f"{name}_dcp")
    torch.testing.assert_close(model(OUTPUTS["input"]) + 0, OUTPUTS[name])


@pytest.mark.parametrize(("name", "options"), [("unrotated", {}), ("cut", {"rotate": 16})])
def test_two_tensor_parallel_shards_load_on_three_ranks(ranks, name, options):
    ranks.run(3, load_into_shards, name, options)


def test_shards_without_margins_load_whole_with_their_own_rotation_only():
    load_dcp(model := other_model(rotate=16), "cut_dcp")
    torch.testing.assert_close(model(OUTPUTS["input"]), OUTPUTS["cut"])
    with pytest.raises(dcp.CheckpointException, match="rotate=16"):
        load_dcp(other_model(), "cut_dcp")
