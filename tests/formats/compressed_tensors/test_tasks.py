"""Exports of models that are no causal language model, opened under their own class."""

import re

import pytest
import torch
import transformers

import qtensor
from benchmarks.serving.tiny_models import tiny_model
from qtensor.cli import main
from qtensor.formats.serving import ASCEND, VLLM, export_commands
from tests.formats.helpers import read_json, stored, task
from tests.tiny_models import relative_error, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.* of the exported weights", "ignore:Engines cannot rotate")

IDS = tokens(1, length=8)[0]
SPEECH = {"input_features": torch.randn(4, 8, 20, generator=torch.Generator().manual_seed(0)), "decoder_input_ids": IDS}
IMAGES = {"pixel_values": torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))}


def whisper():
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": 128, "init_std": 0.1}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**sizes, **ids, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(config).eval()


def t5():
    return task("t5", "ForSeq2SeqLM", d_kv=16, d_ff=64, num_decoder_layers=1, decoder_start_token_id=0)


MODELS = {
    "whisper": (whisper, SPEECH),
    "t5": (t5, {"input_ids": IDS, "decoder_input_ids": IDS}),
    "vit": (lambda: task("vit", "ForImageClassification", image_size=8, patch_size=4), IMAGES),
}


@pytest.mark.parametrize(("name", "steps"), [("whisper", 1), ("t5", 1), ("vit", 2)])
def test_commands_export_a_model_that_needs_more_than_token_ids(name, steps, tmp_path):
    make, inputs = MODELS[name]
    (model := make()).save_pretrained(source := tmp_path / "source")
    if steps == 2:
        assert main(["quantize", str(source), "-o", str(source := tmp_path / "own")]) == 0
    command = "export" if steps == 2 else "quantize"
    assert main([command, str(source), "-o", str(tmp_path / "out"), "--format=compressed-tensors"]) == 0
    assert any(tensor.dtype == torch.int8 for tensor in stored(tmp_path / "out").values())
    for loaded in (type(model).from_pretrained(tmp_path / "out"), qtensor.from_pretrained(tmp_path / "out")):
        assert type(loaded) is type(model)
        assert relative_error(loaded(**inputs).logits, model(**inputs).logits) < 0.05


def test_whisper_generates_from_its_export_though_that_calls_the_encoder_first(tmp_path):
    qtensor.quantize_(model := whisper(), qtensor.Int8DynamicConfig(calibration=[SPEECH], exportable=True))
    qtensor.export(model, tmp_path)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        each.generate(SPEECH["input_features"], **options).logits[0]
        for each in (model, type(model).from_pretrained(tmp_path))
    )
    assert relative_error(theirs, ours) < 0.05
    commands = export_commands(tmp_path)
    assert commands[VLLM] == f"vllm serve {tmp_path}" and commands[ASCEND] == "cannot serve Whisper."


def test_siglip_tower_is_stored_and_ignored_under_its_published_name(tmp_path):
    qtensor.quantize_(model := tiny_model("gemma3", torch.float32), qtensor.Int8DynamicConfig(rotate=False))
    qtensor.export(model, tmp_path)
    name = "vision_tower.vision_model.encoder.layers.0.mlp.fc1"
    assert name in read_json(tmp_path / "config.json")["quantization_config"]["ignore"]
    loaded = type(model).from_pretrained(tmp_path).model.vision_tower.state_dict()
    torch.testing.assert_close(loaded, model.model.vision_tower.state_dict(), rtol=0, atol=0)
    assert f"{name}.weight" in stored(tmp_path)


def test_cross_attention_may_have_another_static_scale_for_its_queries(tmp_path):
    qtensor.quantize_(model := whisper(), qtensor.Int8StaticConfig([SPEECH], smooth=False))
    qtensor.export(model, tmp_path)
    scales = [stored(tmp_path)[f"model.decoder.layers.0.encoder_attn.{x}_proj.input_scale"] for x in "qkv"]
    assert scales[0] != scales[1] == scales[2]


@pytest.mark.parametrize(
    ("make", "skip", "in_vllm", "int8_in_vllm"),
    [
        (
            lambda: task("roberta", "ForSequenceClassification"),
            "*.attention.self",
            [f"bert.encoder.layer.0.attention.output.{name}" for name in ("query", "key", "value")],
            "bert.encoder.layer.0.attention.output.dense",
        ),
        (whisper, "*.encoder.*.fc1", ["model.encoder.layers.0.mlp.fc1"], "model.decoder.layers.0.mlp.fc1"),
    ],
)
def test_skipped_layers_are_ignored_under_vllms_names_too(make, skip, in_vllm, int8_in_vllm, tmp_path):
    qtensor.quantize_(model := make(), qtensor.Int8DynamicConfig(exportable=True, smooth=False, skip=skip))
    qtensor.export(model, tmp_path)
    ignored = read_json(tmp_path / "config.json")["quantization_config"]["ignore"]
    pattern = re.compile("|".join(target[3:] for target in ignored if target.startswith("re:")))
    assert all(map(pattern.match, in_vllm)) and not pattern.match(int8_in_vllm)
