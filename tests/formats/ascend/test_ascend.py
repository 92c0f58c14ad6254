import pytest
import torch

import qtensor
from qtensor.attention.kv_cache import cache_keyword
from qtensor.integrations.transformers.kv_cache import Int8KVCache
from tests.formats import engine
from tests.formats.helpers import (
    PROMPT,
    edit_json,
    edit_tensors,
    logits,
    make_sparse,
    quantized,
    read_json,
    stored,
    typical_error,
)
from tests.tiny_models import family, llama, relative_error

DESCRIPTION, LAYER = "quant_model_description.json", "model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize(
    ("own", "asked", "served", "deq_scale"),
    [
        (torch.float16, None, torch.float16, torch.int64),
        (torch.bfloat16, None, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16, torch.float16, torch.int64),
        (torch.float32, None, torch.bfloat16, torch.float32),
    ],
)
def test_each_dtype_is_what_the_loader_expects_and_every_tensor_is_described(own, asked, served, deq_scale, tmp_path):
    qtensor.export(quantized(llama(tie_word_embeddings=True).to(own)), tmp_path, "ascend", asked)
    tensors, description, config = stored(tmp_path), *map(read_json, (tmp_path / DESCRIPTION, tmp_path / "config.json"))
    layer = {key.removeprefix(f"{LAYER}."): value for key, value in tensors.items() if key.startswith(LAYER)}
    assert {key: (value.dtype, *value.shape) for key, value in layer.items()} == {
        "weight": (torch.int8, 96, 96),
        "input_scale": (torch.float32, 1),
        "input_offset": (torch.float32, 1),
        "deq_scale": (deq_scale, 96),
        "quant_bias": (torch.int32, 96),
        "weight_scale": (torch.float32, 96, 1),
        "weight_offset": (torch.float32, 96, 1),
    }
    assert layer["input_scale"].to(served).item() == layer["input_scale"].item()
    assert {key: description[key] for key in tensors} == {key: "W8A8" if "proj" in key else "FLOAT" for key in tensors}
    assert {tensor.dtype for key, tensor in tensors.items() if "proj" not in key} == {served}
    assert (description["lm_head.weight"], description["model_quant_type"]) == ("FLOAT", "W8A8")
    assert getattr(torch, config["dtype"]) == served
    assert "quantization_config" not in config


def test_layer_with_bias_and_offset_is_within_half_a_step_of_ours(tmp_path):
    model = quantized(llama(attention_bias=True).half().float(), smooth=False)
    layer = model.get_submodule(LAYER)
    layer.weight.input_scale.fill_(2**-6)
    layer.weight.zero_point.fill_(-37)
    qtensor.export(model, tmp_path, "ascend", torch.float16)
    x = torch.randn(5, 96)
    difference = engine.linear(stored(tmp_path), LAYER, x.double()) - layer(x)
    assert (difference.abs() <= 0.52 * 2**-6 * layer.weight.scale).all()


def test_input_scale_that_fp16_cannot_invert_is_refused(tmp_path):
    model = quantized()
    model.get_submodule(LAYER).weight.input_scale.fill_(1e-5)
    with pytest.raises(ValueError, match=f"{LAYER} has the input scale 1e-05"):
        qtensor.export(model, tmp_path, "ascend", torch.float16)


def test_cache_scales_are_stored_per_head_and_round_trip(tmp_path):
    model = quantized(kv_cache=True)
    qtensor.export(model, tmp_path, "ascend", torch.float16)
    tensors, description = stored(tmp_path), read_json(tmp_path / DESCRIPTION)
    key = "model.layers.1.self_attn.k_proj.kv_cache"
    assert torch.equal(tensors[f"{key}_scale"][16:], model.model.layers[1].self_attn.key_scale[1])
    assert torch.equal(tensors[f"{key}_offset"], torch.zeros(32))
    assert [description[name] for name in ("kv_cache_type", f"{key}_scale", f"{key}_offset")] == ["C8"] * 3
    ours, imported = (
        each(PROMPT, **{cache_keyword(each): Int8KVCache(each)}).logits
        for each in (model, qtensor.from_pretrained(tmp_path))
    )
    assert relative_error(imported, ours) < 0.05

    edit_tensors(tmp_path, lambda tensors: tensors[f"{key}_offset"].fill_(3))
    with pytest.warns(UserWarning, match="cache scales .* are not used"):
        assert not hasattr(qtensor.from_pretrained(tmp_path).model.layers[1].self_attn, "key_scale")


@pytest.mark.parametrize("name", ["phi3", "gemma3", "mixtral", "glm4_moe", "deepseek_v3", "qwen3_vl"])
@pytest.mark.filterwarnings("ignore:.* of the exported weights")
def test_other_families_round_trip_with_the_labels_that_the_engine_takes(name, tmp_path):
    qtensor.export(model := quantized(family(name)), tmp_path, "ascend", torch.float16)
    assert typical_error(logits(qtensor.from_pretrained(tmp_path)), logits(model)) < 0.05
    labels = {key: label for key, label in read_json(tmp_path / DESCRIPTION).items() if key.endswith(".weight")}
    assert labels.keys() >= {key for key in stored(tmp_path) if key.endswith(".weight")}
    assert {label for key, label in labels.items() if ".experts." in key} <= {"W8A8_DYNAMIC"}
    assert {label for key, label in labels.items() if key.endswith(("kv_b_proj.weight", ".gate.weight"))} <= {"FLOAT"}
    assert "W8A8" in labels.values()


def test_untied_head_may_be_int8(tmp_path):
    qtensor.export(model := quantized(quantize_head=True), tmp_path, "ascend", torch.float16)
    assert read_json(tmp_path / DESCRIPTION)["lm_head.weight"] == "W8A8"
    assert relative_error(engine.run_whole(tmp_path), logits(model)) < 0.04


def with_old_names(folder):
    (folder / DESCRIPTION).rename(folder / "quant_model_description_w8a8.json")
    (folder / "quant_model_weights.safetensors").rename(folder / "quant_model_weight_w8a8.safetensors")


def with_flags_in_deq_scale(folder):
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.deq_scale"].add_(2**46))


def with_zero_norm_bias(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"model.norm.bias": torch.zeros(96)}))


@pytest.mark.parametrize("change", [with_old_names, with_flags_in_deq_scale, with_zero_norm_bias, make_sparse])
def test_other_writers_variants_load_the_same(change, copy_of):
    folder = copy_of("ascend")
    expected = logits(qtensor.from_pretrained(folder))
    change(folder)
    assert torch.equal(logits(qtensor.from_pretrained(folder)), expected)


def test_bias_is_recovered_from_quant_bias_alone(tmp_path):
    model, name = quantized(llama("Qwen2")), "model.layers.0.self_attn.q_proj"
    qtensor.export(model, tmp_path, "ascend", torch.float16)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{name}.bias"))
    assert (
        relative_error(qtensor.from_pretrained(tmp_path).get_submodule(name).bias, model.get_submodule(name).bias)
        < 1e-3
    )


@pytest.mark.parametrize(
    ("labels", "tensors", "message"),
    [
        ({f"{LAYER}.weight": "W4A8"}, {}, "o_proj.weight W4A8, which is not supported"),
        ({f"{LAYER}.weight": "FLOAT"}, {}, "o_proj.weight in .* is int8"),
        ({}, {"model.extra.weight": torch.ones(1)}, "does not list model.extra.weight"),
        ({}, {"model.norm.bias": torch.ones(96)}, "model.norm.bias .* shifts"),
        ({}, {f"{LAYER}.weight_offset": torch.ones(96, 1)}, "weight_offset .* is not zero"),
    ],
)
def test_what_our_layers_cannot_run_is_refused(labels, tensors, message, copy_of):
    folder = copy_of("ascend")
    edit_json(folder / DESCRIPTION, lambda description: description.update(labels))
    edit_tensors(folder, lambda stored: stored.update(tensors))
    with pytest.raises(ValueError, match=message):
        qtensor.from_pretrained(folder)
