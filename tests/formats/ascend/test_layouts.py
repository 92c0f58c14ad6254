"""Families that Ascend exports find by their architecture, or inside a vision-language model."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import qtensor
from benchmarks.serving.tiny_models import tiny_model
from qtensor.cli import main
from qtensor.formats.engines.config_view import DecoderSpec, family_name
from qtensor.formats.engines.families import FAMILIES
from qtensor.formats.vllm_shards.writer import shard
from qtensor.quantization.attention_scales import KEY_SCALE
from tests.formats.helpers import edit_json, logits, read_json, stored, typical_error
from tests.tiny_models import family, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.* of the exported weights")


def test_every_family_is_found_by_the_name_of_its_class():
    from transformers.models.auto import modeling_auto as auto

    for name, each in FAMILIES.items():
        table = (
            auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
            if each.text_prefix
            else auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        )
        assert family_name({"model_type": "unknown", "architectures": [table[name]]}) == name
    assert family_name({"model_type": "unknown", "architectures": ["LlamaForSequenceClassification"]}) is None


def test_kimi_k2_is_exported_as_deepseek_v3_is_and_keeps_its_type(tmp_path, capsys):
    for name in ("deepseek_v3", "kimi_k2"):
        family("deepseek_v3").save_pretrained(source := tmp_path / f"{name}-float")
        changes = {"model_type": name, "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
        edit_json(source / "config.json", lambda config, changes=changes: config.update(changes))
        assert main(["quantize", str(source), "-o", str(tmp_path / name), "--format=ascend", "--smooth=false"]) == 0
        assert ("--trust-remote-code" in capsys.readouterr().out) == (name == "kimi_k2")
    torch.testing.assert_close(stored(tmp_path / "kimi_k2"), stored(tmp_path / "deepseek_v3"), rtol=0, atol=0)
    assert read_json(tmp_path / "kimi_k2/config.json")["model_type"] == "kimi_k2"
    assert type(qtensor.from_pretrained(tmp_path / "kimi_k2")).__name__ == "DeepseekV3ForCausalLM"

    own, again = tmp_path / "own", tmp_path / "again"
    assert main(["quantize", str(source), "-o", str(own), "--no-rotate"]) == 0
    AutoModelForCausalLM.from_pretrained(own).save_pretrained(again)  # with no remote code
    assert main(["export", str(again), "-o", str(tmp_path / "later"), "--format=ascend"]) == 0
    config = read_json(tmp_path / "later/config.json")
    assert (config["model_type"], config["auto_map"]) == ("kimi_k2", changes["auto_map"])


@pytest.mark.parametrize(
    ("name", "in_tower"),
    [
        ("qwen2_5_vl", "visual.blocks.0.mlp.gate_proj"),
        ("gemma3", "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"),
        ("mistral3", "vision_tower.transformer.layers.0.attention.q_proj"),
    ],
)
def test_vision_language_model_keeps_its_published_names_and_its_cache_scales(name, in_tower, tmp_path):
    model = tiny_model(name, torch.float32)
    qtensor.quantize_(model, qtensor.Int8StaticConfig(tokens(1), kv_cache=True, smooth=False))
    qtensor.export(model, output := tmp_path / "out", "ascend", torch.float16)
    labels = read_json(output / "quant_model_description.json")
    assert labels[f"{in_tower}.weight"] == "FLOAT"
    layers = DecoderSpec(read_json(output / "config.json"), output).layers()
    assert {labels[f"{layer.name}.weight"] for layer in layers if layer.name.endswith("_proj")} == {"W8A8"}
    loaded = qtensor.from_pretrained(output, dtype=torch.float32)
    assert typical_error(logits(loaded), logits(model)) < 0.06
    key = f"model.language_model.layers.1.self_attn.{KEY_SCALE}"
    assert torch.equal(loaded.get_buffer(key), model.get_buffer(key))
    with pytest.raises(ValueError, match="Serve it unsharded"):
        shard(output, tmp_path / "shards", 1)


def test_mistral3_with_another_kind_of_decoder_is_refused():
    config = {
        "model_type": "mistral3",
        "text_config": {"model_type": "mistral4", "hidden_size": 8, "num_hidden_layers": 1},
    }
    with pytest.raises(ValueError, match="decoder of type 'mistral4'"):
        DecoderSpec(config, "The config").check_servable()
