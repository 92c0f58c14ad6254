"""Experts that are read in groups, with their block on an accelerator."""

import json

import torch

from qtensor.cli import main
from qtensor.streaming import large_experts
from tests.cli.helpers import assert_same_export
from tests.tiny_models import family


def test_groups_give_what_the_whole_block_gives_on_the_device(tmp_path, monkeypatch):
    family("mixtral", num_hidden_layers=1, num_local_experts=2, intermediate_size=32).save_pretrained(
        tmp_path / "model"
    )
    rows = (json.dumps({"text": ids}) for ids in torch.randint(3, 128, (4, 16)).tolist())
    (tmp_path / "ids.jsonl").write_text("\n".join(rows))
    arguments = ["quantize", tmp_path / "model", "--device", "mock", "--calibration", tmp_path / "ids.jsonl"]
    arguments += ["--samples", 1, "--sequence-length", 16, "-o"]
    assert main(list(map(str, [*arguments, tmp_path / "whole"]))) == 0
    monkeypatch.setattr(large_experts, "LARGEST_WHOLE", 0)
    monkeypatch.setattr(large_experts, "GROUP_SIZE", 0)
    assert main(list(map(str, [*arguments, tmp_path / "groups"]))) == 0
    assert_same_export(tmp_path / "groups", tmp_path / "whole")
