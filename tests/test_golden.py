"""Files that a release wrote. They are never regenerated: every later release must read them, whole.

`expected.pt` holds plain tensors: what each file stood for when it was written.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from qtensor import Int8MeasuredConfig, Int8Weight, OptimState8bit, load_scales, quantize_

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
