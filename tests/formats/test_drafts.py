"""Draft layers of both styles, run by transformers' own draft model from a source and from its exports."""

import json
import re
import shlex

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_layers import MtpModel

import qtensor
from benchmarks.serving.tiny_models import save_with_draft
from qtensor.cli import main
from qtensor.formats.serving import ASCEND, SGLANG, VLLM, export_commands
from tests.formats.helpers import read_json, stored
from tests.tiny_models import llama, relative_error, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.* of the exported weights", "ignore:.* has no place for")

DRAFTS = {"glm4_moe": r"model\.layers\.2\.", "qwen3_5_text": r"^mtp\."}
IDS = tokens(1, length=16)[0]


def split_off(folder, pattern, *, is_indexed):
    """Move the draft to mtp.safetensors, as some repositories have it."""
    tensors = stored(folder)
    (folder / "model.safetensors").unlink()
    homes = {
        key: "mtp.safetensors" if re.match(pattern, key) else "model-00001-of-00001.safetensors" for key in tensors
    }
    for name in set(homes.values()):
        save_file({key: tensors[key] for key in homes if homes[key] == name}, folder / name, {"format": "pt"})
    listed = {key: name for key, name in homes.items() if is_indexed or name != "mtp.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": listed}))


@torch.no_grad()
def drafted(folder, pattern):
    """The logits of the draft in a folder, which reads its model's hidden state and shares its embedding and head."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    hidden = model(IDS[:, :-1], output_hidden_states=True).hidden_states[-1]
    # transformers looks for the draft at the published model's depth, and has no settings for Qwen3.5's.
    model._keys_to_ignore_on_load_unexpected = [pattern]
    model.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"], "mtp_mlp_layer_types": ["sparse"]})
    positions = torch.arange(1, IDS.shape[1]).expand(len(IDS), -1)
    return MtpModel.from_pretrained(model).eval()(IDS[:, 1:], hidden, None, positions, None)[1]


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its draft model lacks Qwen's names")
@pytest.mark.parametrize(
    ("name", "way", "is_indexed"),
    [
        ("glm4_moe", "command", False),
        ("glm4_moe", "python", True),
        ("qwen3_5_text", "command", True),
        ("qwen3_5_text", "python", False),
    ],
)
def test_draft_computes_from_a_smoothed_export_what_it_did_from_the_source(name, way, is_indexed, tmp_path):
    source, output, pattern = tmp_path / "source", tmp_path / "out", DRAFTS[name]
    save_with_draft(name, source, torch.float32)
    expected = drafted(source, pattern)
    split_off(source, pattern, is_indexed=is_indexed)
    if way == "command":  # with the head in int8, the final norm is a place to fold into
        flags = ["--format=compressed-tensors", "--quantize-head", "--max-part-size=500kB"]
        assert main(["quantize", str(source), "-o", str(output), *flags]) == 0
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        qtensor.quantize_(model, qtensor.Int8DynamicConfig(calibration=[IDS], rotate=False, quantize_head=True))
        qtensor.export(model, output, max_part_size=500_000)

    before, after = stored(source), stored(output)
    norms = [key for key in before if key.endswith("input_layernorm.weight") and not re.match(pattern, key)]
    assert not any(torch.equal(before[key], after[key]) for key in norms)
    assert relative_error(drafted(output, pattern), expected) < 0.06
    assert read_json(output / "model.safetensors.index.json")["weight_map"].keys() == after.keys()
    assert not (output / "mtp.safetensors").exists()
    words = shlex.split(export_commands(output)[VLLM])
    assert words[-2] == "--speculative-config"
    assert json.loads(words[-1]) == {"method": "mtp", "num_speculative_tokens": 1}


@pytest.mark.parametrize(
    ("name", "format", "engine", "flags"),
    [
        ("glm4_moe", "compressed-tensors", SGLANG, "NEXTN --speculative-draft-model-quantization compressed-tensors"),
        ("qwen3_5_text", "compressed-tensors", SGLANG, "out --speculative-algorithm NEXTN"),
        ("qwen3_next", "compressed-tensors", SGLANG, "w8a8_int8  # without the draft"),
        ("qwen3_next", "ascend", ASCEND, "--speculative-config"),
    ],
)
def test_each_engine_is_told_of_a_draft_that_it_can_run(name, format, engine, flags, tmp_path):
    save_with_draft(name, source := tmp_path / "source")
    assert main(["quantize", str(source), "-o", str(tmp_path / "out"), "--format", format, "--smooth=false"]) == 0
    assert flags in export_commands(tmp_path / "out")[engine]


def test_draft_that_is_part_of_the_model_stays_float_and_announced_and_its_input_unchanged(tmp_path):
    class WithDraft(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.mtp_layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(config.num_mtp_modules))

    model = WithDraft(llama(num_mtp_modules=1, num_hidden_layers=1).config)
    qtensor.quantize_(model, qtensor.Int8DynamicConfig(exportable=True, quantize_head=True))
    qtensor.export(model, tmp_path)
    config, tensors = read_json(tmp_path / "config.json"), stored(tmp_path)
    assert config["num_mtp_modules"] == 1 and "re:^mtp_layers.*" in config["quantization_config"]["ignore"]
    assert tensors["mtp_layers.0.weight"].is_floating_point()
    assert torch.equal(tensors["model.norm.weight"], model.model.norm.weight)
