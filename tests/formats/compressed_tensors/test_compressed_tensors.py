"""Interoperability with the real transformers and compressed-tensors packages."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import qtensor
from qtensor import Int8Weight
from qtensor.formats.vllm_shards.writer import shard
from tests.formats.helpers import PROMPT, edit_json, logits, quantized, read_json, stored, typical_error
from tests.tiny_models import llama

pytest.importorskip("compressed_tensors")  # so that `pytest -m gpu` collects without it
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams


@pytest.mark.parametrize(
    ("kind", "settings", "options", "tolerance"),
    [
        ("Llama", {"tie_word_embeddings": True}, {}, 1e-5),
        ("Qwen2", {}, {"symmetric": True, "skip": "*.1.mlp"}, 1e-5),
        ("Qwen3", {}, {"quantize_head": True}, 1e-5),
        ("Mistral", {}, {"dynamic_fraction": 0.5}, 0.04),  # its per-token step is absmax / 127.5
    ],
)
def test_transformers_loads_our_export_and_agrees(kind, settings, options, tolerance, tmp_path):
    model = quantized(llama(kind, **settings), **options)
    qtensor.export(model, tmp_path, max_part_size=200_000)
    theirs, loading_info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading_info.values())
    assert typical_error(logits(theirs), logits(model)) < tolerance


def test_symmetric_model_is_exported_without_zero_points(tmp_path):
    qtensor.export(quantized(symmetric=True), tmp_path)
    [group] = read_json(tmp_path / "config.json")["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["symmetric"] is True
    assert not [key for key in stored(tmp_path) if "zero_point" in key]


def write_with_their_package(folder, strategy, inputs, targets):
    """Write a checkpoint with the compressed-tensors package, and return the logits of its fake quantization."""
    model, int8 = llama("Qwen2", tie_word_embeddings=True), {"num_bits": 8, "type": "int"}
    ranges = {}
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda module, args: ranges.__setitem__(module, args[0].aminmax()))
    model(PROMPT)
    group = {"targets": targets, "weights": int8 | {"strategy": strategy}, "input_activations": int8 | inputs}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for module, bounds in ranges.items():
        if scheme := getattr(module, "quantization_scheme", None):
            rows = module.weight.aminmax(dim=1, keepdim=True) if strategy == "channel" else module.weight.aminmax()
            observed = {"weight": (rows, scheme.weights), "input": (bounds, scheme.input_activations)}
            for name, (extremes, arguments) in observed.items():
                for field, value in zip(("scale", "zero_point"), calculate_qparams(*extremes, arguments), strict=True):
                    if hasattr(module, f"{name}_{field}"):
                        getattr(module, f"{name}_{field}").data.copy_(value.detach())
    expected = logits(model)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="int-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected


@pytest.mark.parametrize(
    ("strategy", "inputs", "targets", "layers", "tolerance"),
    [
        ("channel", {"strategy": "tensor", "symmetric": False}, ["Linear"], 14, 1e-5),
        ("tensor", {"strategy": "tensor"}, ["re:.*self_attn.*_proj"], 8, 1e-5),
        ("channel", {"strategy": "token", "dynamic": True}, ["Linear"], 14, 0.1),
    ],
)
def test_we_load_what_their_package_wrote_and_agree(strategy, inputs, targets, layers, tolerance, tmp_path):
    expected = write_with_their_package(tmp_path, strategy, inputs, targets)
    ours = qtensor.from_pretrained(tmp_path)
    assert sum(isinstance(parameter, Int8Weight) for parameter in ours.parameters()) == layers
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert typical_error(logits(ours), expected) < tolerance


def test_per_tensor_scales_are_sharded_as_one_for_each_fused_layer(tmp_path):
    write_with_their_package(tmp_path / "whole", "tensor", {"strategy": "tensor"}, ["Linear"])
    shard(tmp_path / "whole", tmp_path / "shards", 2)
    whole, own = stored(tmp_path / "whole"), qtensor.load_shard(tmp_path / "shards", 1, 2)
    expected = [whole[f"model.layers.0.self_attn.{name}_proj.weight_scale"].item() for name in "qkv"]
    assert own["model.layers.0.self_attn.qkv_proj.weight_scale"].tolist() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["config_groups"]["group_0"]["weights"].update(num_bits=4), "group_0 with other weights"),
        (lambda config: config["config_groups"]["group_0"].update(input_activations=None), "other activations"),
        (lambda config: config["config_groups"]["group_0"].update(targets=["re:("]), "not a regular expression"),
        (lambda config: config["config_groups"]["group_0"].update(targets=["other"]), "no group .* targets it"),
        (lambda config: config.update(format="pack-quantized"), "pack-quantized"),
        (lambda config: config.update(quant_method="awq"), "awq"),
        (lambda config: config.update(transform_config={"config_groups": {}}), "transform_config"),
        (lambda config: config.update(config_groups=3), "config.json is damaged"),
    ],
)
def test_other_schemes_are_refused_by_name(change, message, copy_of):
    folder = copy_of("compressed-tensors")
    edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))
    with pytest.raises(ValueError, match=message):
        qtensor.from_pretrained(folder)
