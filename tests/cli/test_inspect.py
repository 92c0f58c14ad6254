import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import qtensor
from tests.formats.helpers import edit_json, edit_tensors
from tests.tiny_models import activations, llama, mlp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        (
            "formats/golden/model-v1",
            {"format": "qtensor", "format_version": 1, "int8_layers": {"dynamic": 1, "static": 1}},
        ),
        ("formats/golden/optimizer-v1", {"tensors": {"OptimState8bit": 2, "float32": 1}}),
        ("formats/golden/ascend", {"format": "ascend", "int8_layers": {"W8A8": 6, "W8A8_DYNAMIC": 1}}),
        ("formats/golden/compressed-tensors", {"format": "compressed-tensors", "architecture": "LlamaForCausalLM"}),
        ("formats/golden/shards-v1", {"format": "ascend shards", "tensor_parallel_size": 2, "files": 2}),
        ("checkpoint/golden/checkpoint-v1", {"format": "torch.distributed.checkpoint", "files": 1}),
    ],
)
def test_every_format_is_summarized(folder, expected, succeeds):
    summary = json.loads(succeeds("inspect", TESTS / folder, "--json"))
    assert {key: summary[key] for key in expected} == expected
    assert summary["bytes"] == sum(
        path.stat().st_size for path in (TESTS / folder).iterdir() if path.suffix in (".safetensors", ".distcp")
    )
    assert summary["format"] in succeeds("inspect", TESTS / folder)


def test_single_files_are_summarized_and_verified(succeeds, fails, tmp_path):
    qtensor.calibrate(mlp(), qtensor.Int8StaticConfig(activations())).save(tmp_path / "scales.safetensors")
    assert "qtensor.calibration" in succeeds("inspect", tmp_path / "scales.safetensors")
    torch.save({"state": [qtensor.OptimState8bit.zeros((4, 256))]}, tmp_path / "state.pt")
    assert "1 OptimState8bit" in succeeds("inspect", tmp_path / "state.pt")
    torch.save({"layer_0": torch.zeros(2, 4)}, tmp_path / "attention.pt")
    assert "'layer_0'" in fails("inspect", tmp_path / "attention.pt")
    torch.save(mlp(), tmp_path / "module.pt")
    assert "is not unpickled" in fails("inspect", tmp_path / "module.pt")
    (tmp_path / "notes.txt").write_text("hello")
    assert "neither safetensors nor" in fails("inspect", tmp_path / "notes.txt")
    assert "not a complete checkpoint" in fails("inspect", tmp_path)


def test_names_from_a_checkpoint_cannot_send_control_codes_to_the_terminal(succeeds, fails, tmp_path):
    llama().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(architectures=["\x1b[2JForCausalLM"]))
    assert "\\x1b[2JForCausalLM" in succeeds("inspect", tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"a\nb\x1b": torch.tensor([1, torch.nan])}))
    assert "a b\\x1b in" in fails("inspect", tmp_path)


@pytest.fixture
def checkpoint(tmp_path):
    model = mlp()
    qtensor.quantize_(model, qtensor.Int8DynamicConfig())
    dcp.save({"model": model.state_dict(), "epoch": range(3)}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    return tmp_path / "dcp"


def test_stock_distributed_checkpoint_is_summarized(checkpoint, succeeds):
    assert json.loads(succeeds("inspect", "--json", checkpoint))["tensors"] == {"Int8Weight": 2, "float32": 2}


def test_damaged_distributed_checkpoint_is_named(checkpoint, fails):
    [data] = checkpoint.glob("*.distcp")
    content = data.read_bytes()
    bias = content.index(mlp()[0].bias.detach().numpy().tobytes())
    data.write_bytes(content[:bias] + b"\0\0" + content[bias + 2 :])
    assert "model.0.bias in" in fails("inspect", checkpoint)
    data.write_bytes(content[:-1])
    assert "is cut short" in fails("inspect", checkpoint)
    data.unlink()
    assert f"{data.name} is missing" in fails("inspect", checkpoint)
    (checkpoint / ".metadata").write_bytes(b"\x80\x04")
    assert ".metadata cannot be read" in fails("inspect", checkpoint)


def test_metadata_cannot_run_code_or_lead_out_of_the_folder(checkpoint, fails, tmp_path):
    metadata = dcp.FileSystemReader(checkpoint).read_metadata()
    next(iter(metadata.storage_data.values())).relative_path = "../other"
    (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "'../other' points out of" in fails("inspect", checkpoint)

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (checkpoint / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    assert "mkdir, which is no part of" in fails("inspect", checkpoint)
    assert not (tmp_path / "made").exists()
