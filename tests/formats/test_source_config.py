"""The keys that transformers 4 reads. Their names and meanings are from its configuration classes."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import qtensor
from qtensor.formats.source_config import config_with_source_keys
from tests.formats.helpers import logits, quantized, read_json, stored, typical_error
from tests.tiny_models import family, llama

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def test_export_states_rope_theta_and_dtype_as_transformers_4_reads_them(tmp_path):
    qtensor.export(quantized(llama(rope_parameters={"rope_type": "default", "rope_theta": 1e5})), tmp_path)
    config = read_json(tmp_path / "config.json")
    assert (config["rope_theta"], config["torch_dtype"]) == (1e5, "float32")
    assert not config.keys() & {"rotary_emb_base", "rope_scaling"}


def test_family_that_runs_as_llama_keeps_the_architecture_that_goes_with_its_tensor_names(tmp_path):
    model = family("exaone", architectures=["ExaoneForCausalLM"])
    qtensor.quantize_(model, qtensor.Int8DynamicConfig(rotate=False))
    qtensor.export(model, tmp_path)
    assert read_json(tmp_path / "config.json")["architectures"] == ["ExaoneForCausalLM"]
    assert "transformer.h.0.mlp.c_fc_0.weight_scale" in stored(tmp_path)
    ours = qtensor.from_pretrained(tmp_path)
    assert type(ours.config) is type(model.config)  # Llama's would not know EXAONE's own keys
    assert torch.equal(logits(ours), logits(model))
    assert typical_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 0.05


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": YARN}),
        ("qwen3_moe", {"num_experts": 6}),
        ("gpt_neox", {"rotary_emb_base": 7e4, "rotary_pct": 0.5}),
        (
            "gemma3_text",
            {"rope_theta": 2e6, "rope_local_base_freq": 3e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
def test_older_keys_come_back_without_the_source(kind, keys):
    content = config_with_source_keys(AutoConfig.for_model(kind, **json.loads(json.dumps(keys))))
    assert {key: content.get(key) for key in keys} == keys


def test_older_keys_come_back_in_a_nested_config():
    content = config_with_source_keys(AutoConfig.for_model("qwen3_vl", text_config={"rope_theta": 123.0}))
    assert content["text_config"]["rope_theta"] == 123


def test_source_keys_are_kept_unless_the_model_has_changed_since(tmp_path):
    source = {"model_type": "mixtral", "num_experts": 3, "rope_theta": 5.0, "rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(source))
    config = AutoConfig.from_pretrained(tmp_path)
    assert source.items() <= config_with_source_keys(config).items()
    config.num_local_experts, config.rope_parameters = 4, YARN | {"rope_theta": 6.0}
    content = config_with_source_keys(config)
    assert (content.get("num_experts", 4), content["rope_theta"], content["rope_scaling"]) == (4, 6, YARN)
