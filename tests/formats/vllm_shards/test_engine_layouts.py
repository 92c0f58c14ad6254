"""Shards of each family. vllm_digests.json is what `benchmarks.serving` recorded of vLLM's own loader."""

import json
import zlib
from pathlib import Path

import pytest
import torch

import qtensor
from benchmarks.serving.tiny_models import tiny_model
from qtensor.formats.engines.families import FAMILIES
from qtensor.formats.vllm_shards.writer import shard
from tests.formats import engine
from tests.formats.helpers import edit_json, edit_tensors, logits, read_json, stored, typical_error
from tests.tiny_models import family

DIGESTS = Path(__file__).with_name("vllm_digests.json")
EXPERTS = "model.layers.1.mlp.experts"


def export(model, folder, format="compressed-tensors", **options):
    qtensor.quantize_(model, qtensor.Int8DynamicConfig(rotate=False, **options))
    qtensor.export(model, folder, format)
    return folder


@pytest.mark.parametrize("name", [name for name, each in FAMILIES.items() if each.is_shardable])
@pytest.mark.filterwarnings("ignore:.*transformers cannot load")
def test_rank_holds_what_vllm_loads_from_the_whole_checkpoint(name, tmp_path):
    shard(export(tiny_model(name), tmp_path / "whole"), tmp_path / "shards", 2)
    tensors = {
        key: [list(value.shape), zlib.crc32(value.float().numpy()) if value.numel() > 1 else 0]
        for key, value in qtensor.load_shard(tmp_path / "shards", 1, 2).items()
    }
    assert zlib.crc32(json.dumps(tensors, sort_keys=True).encode()) == read_json(DIGESTS)[name]


@pytest.mark.parametrize("format", ["compressed-tensors", "ascend"])
def test_int8_experts_compute_what_our_model_does(format, tmp_path):
    export(model := family("qwen3_moe"), tmp_path / "whole", format)
    shard(tmp_path / "whole", tmp_path / "shards", 2)
    assert typical_error(engine.run_whole(tmp_path / "whole"), logits(model)) < 0.04
    assert typical_error(engine.run_shards(tmp_path / "shards", 2), logits(model)) < 0.04
    fields = {key.rpartition(".")[2] for key in stored(tmp_path / "shards") if f"{EXPERTS}.routed" in key}
    suffixes = ["", "_scale", "_offset"] if format == "ascend" else ["", "_scale"]
    assert fields == {f"{stack}_weight{suffix}" for stack in ("w13", "w2") for suffix in suffixes}


def test_float_experts_compute_what_transformers_does(tmp_path):
    (model := family("qwen3_moe")).save_pretrained(tmp_path / "whole")
    shard(tmp_path / "whole", tmp_path / "shards", 2)
    torch.testing.assert_close(engine.run_shards(tmp_path / "shards", 2), logits(model), atol=1e-4, rtol=0)


def test_router_stays_fp32_and_the_draft_block_is_left_out(tmp_path):
    model = family("glm4_moe")
    model.save_pretrained(tmp_path / "whole")
    edit_tensors(tmp_path / "whole", lambda tensors: tensors.update({"model.layers.2.enorm.weight": torch.ones(96)}))
    shard(tmp_path / "whole", tmp_path / "shards", 1, dtype=torch.bfloat16)
    own, router = stored(tmp_path / "shards"), model.model.layers[1].mlp.gate
    assert torch.equal(own["model.layers.1.mlp.gate.weight"], router.weight)
    assert not any(".layers.2." in key for key in own)


def test_vision_tower_gives_the_ascend_decoders_norms_a_bias(tmp_path):
    """vllm-ascend adds one to every RMSNorm if the name of any tensor has `norm.bias` in it."""
    shard(export(family("qwen3_vl"), tmp_path / "whole", "ascend"), tmp_path / "shards", 1)
    own = stored(tmp_path / "shards")
    assert torch.equal(own["language_model.model.layers.0.self_attn.q_norm.bias"].float(), torch.zeros(16))
    assert own["visual.merger.norm.bias"].any()


def with_static_experts(folder):
    def add_input_scales(tensors):
        scales = [key for key in tensors if key.endswith(".weight_scale")]
        tensors |= {key.replace("weight_scale", "input_scale"): torch.ones(1) for key in scales}

    def make_static(config):
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] |= static

    static = {"strategy": "tensor", "dynamic": False}
    edit_tensors(export(family("qwen3_moe"), folder), add_input_scales)
    edit_json(folder / "config.json", make_static)


def with_an_int8_router(folder):
    router = "model.layers.0.mlp.gate"
    tensors = {f"{router}.weight": torch.ones(8, 96, dtype=torch.int8), f"{router}.weight_scale": torch.ones(8, 1)}
    edit_tensors(export(family("qwen3_moe"), folder), lambda stored: stored.update(tensors))


def without_an_expert(folder):
    family("qwen3_moe").save_pretrained(folder)
    edit_tensors(folder, lambda tensors: tensors.pop(f"{EXPERTS}.5.up_proj.weight"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (with_static_experts, "experts.0.gate_proj in .* is static.* per token"),
        (with_an_int8_router, "mlp.gate in .* is int8, and vLLM keeps it in float"),
        (without_an_expert, "experts.5.up_proj.weight"),
        (lambda folder: family("qwen3_moe", moe_intermediate_size=33).save_pretrained(folder), "33 expert channels"),
        (lambda folder: family("qwen3_moe").save_pretrained(folder, save_original_format=False), "in one tensor"),
        (lambda folder: family("phi3").save_pretrained(folder), "phi3 model .* is not known for every release"),
        (lambda folder: family("gpt_oss").save_pretrained(folder), "type 'gpt_oss'"),
        (lambda folder: export(family("deepseek_v3"), folder, "ascend"), "deepseek_v3 model in the format ascend"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*written as floats")
def test_what_the_engine_could_not_load_is_refused(write, message, tmp_path):
    write(tmp_path / "whole")
    with pytest.raises(ValueError, match=message):
        shard(tmp_path / "whole", tmp_path / "shards", 2)
    assert [path.name for path in tmp_path.iterdir()] == ["whole"]
