"""Behaviour that both serving formats share."""

import copy
import functools
import weakref

import pytest
import torch

import qtensor
from qtensor.quantization import unrotating
from qtensor.quantization.calibration.apply import run_in_turn
from qtensor.quantization.layer_scales import LayerScales
from tests.formats import engine
from tests.formats.helpers import logits, quantized, read_json, stored
from tests.interrupts import count_lines, interrupted
from tests.tiny_models import family, gpt2, llama, mlp, relative_error, tokens

FORMATS = ["compressed-tensors", "ascend"]
# Rounding a scale or a norm to fp16 moves some codes by one, so agreement is at the level of int8's own noise.
NOISE = 0.04


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True}, {}),
        ("Llama", {"tie_word_embeddings": True}, {"dynamic_fraction": 0.4, "skip": "*.0.mlp.down_proj"}),
        ("Mistral", {"attention_bias": True}, {"symmetric": True}),
        ("Qwen2", {"mlp_bias": True}, {"dynamic_fraction": 1.0}),
        ("Qwen3", {}, {}),
    ],
)
def test_engine_and_import_agree_with_the_model(format, kind, settings, options, tmp_path):
    model = quantized(llama(kind, **settings), **options)
    before = logits(model)
    qtensor.export(model, tmp_path, format, torch.float16)
    served, imported = engine.run_whole(tmp_path), qtensor.from_pretrained(tmp_path)
    assert relative_error(served, before) < NOISE
    assert imported.dtype == torch.float16
    assert relative_error(logits(imported.float()), served) < NOISE / 4
    assert torch.equal(logits(model), before)


def kl(actual, expected):
    ours, theirs = (each.log_softmax(dim=-1) for each in (actual, expected))
    return (theirs.exp() * (theirs - ours)).sum(dim=-1).mean().item()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", qtensor.Int8StaticConfig(tokens(2), rotate=32)),
        ("qwen3_moe", qtensor.Int8DynamicConfig(quantize_head=True)),
    ],
)
def test_rotated_model_is_quantized_again_for_the_engine_and_the_cost_is_true(format, model_type, config, tmp_path):
    exact = logits(model := family(model_type, num_hidden_layers=1))
    qtensor.quantize_(model, config)
    before, weights = logits(model), list(model.parameters())
    with pytest.warns(UserWarning, match="quantized again.* KL of") as caught:
        qtensor.export(model, tmp_path / "new" / "out", format, torch.float16)
    served = logits(qtensor.from_pretrained(tmp_path / "new" / "out").float())
    assert relative_error(served, exact) < 2 * relative_error(before, exact)
    reported = float(str(caught[0].message).partition("KL of ")[2].split()[0])
    assert reported / 3 < kl(served, before) < 3 * reported
    assert torch.equal(logits(model), before) and all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.filterwarnings("ignore:Engines cannot rotate")
def test_rotated_model_is_smoothed_for_its_export_with_one_float_weight_at_a_time(tmp_path, monkeypatch):
    exact = llama(num_hidden_layers=1)
    block = exact.model.layers[0]
    block.post_attention_layernorm.weight.data[5] *= 100
    for reader in (block.mlp.gate_proj, block.mlp.up_proj):
        reader.weight.data[:, 5] /= 100
    plain, rotated = copy.deepcopy(exact), copy.deepcopy(exact)
    qtensor.quantize_(plain, qtensor.Int8DynamicConfig(rotate=False))
    qtensor.quantize_(rotated, qtensor.Int8DynamicConfig(calibration="random"))
    dense, seen, alive = qtensor.Int8Weight.dense, [], []

    def watch(weight):
        seen.append(weakref.ref((values := dense(weight)).untyped_storage()))
        alive.append(sum(each() is not None for each in seen))
        return values

    monkeypatch.setattr(qtensor.Int8Weight, "dense", watch)
    qtensor.export(rotated, tmp_path)
    assert max(alive) <= 2
    served = logits(qtensor.from_pretrained(tmp_path))
    assert relative_error(served, logits(exact)) < 0.5 * relative_error(logits(plain), logits(exact))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore:Engines cannot rotate")
def test_adapter_survives_its_merge_and_the_export_with_no_options(format, tmp_path):
    peft = pytest.importorskip("peft")
    qtensor.quantize_(model := llama(num_hidden_layers=1), qtensor.Int8DynamicConfig())
    base = logits(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted = logits(model)
    qtensor.export(model.merge_and_unload(), tmp_path, format)
    assert relative_error(engine.run_whole(tmp_path), adapted) < 0.15 * relative_error(base, adapted)


def unequal_inputs():
    model = quantized(smooth=False)
    model.model.layers[0].self_attn.k_proj.weight.input_scale *= 2
    return model


def with_extra_weight():
    model = quantized()
    model.model.adapter = torch.nn.Linear(2, 2)
    return model


def too_large_for_fp16():
    model = quantized()
    model.model.norm.weight.data[0] = 1e6
    return model


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quantized(skip="*.k_proj"), "qkv_proj as one layer.*k_proj is float"),
        (unequal_inputs, "layers.0.self_attn.qkv_proj as one layer"),
        (with_extra_weight, "differs from its config at model.adapter"),
        (too_large_for_fp16, "model.norm.weight has values that are inf or NaN in float16"),
        (llama, "no int8 layers"),
        (mlp, "needs a transformers model"),
    ],
)
def test_what_engines_cannot_run_is_refused_before_anything_is_written(format, make, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        qtensor.export(make(), tmp_path / "out", format, torch.float16)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("format", "dtype", "options", "message"),
    [
        ("compressed-tensors", None, {"kv_cache": True}, "key_scale: vLLM takes cache scales to be for FP8"),
        ("ascend", torch.float32, {}, "bfloat16 or float16, not float32"),
        ("ascend", "float16", {}, "dtype='float16' cannot be served"),
        ("gguf", None, {}, "format='gguf' is not known"),
    ],
)
def test_what_one_format_cannot_carry_is_refused(format, dtype, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        qtensor.export(quantized(**options), tmp_path / "out", format, dtype)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
def test_qkv_of_different_magnitudes_share_an_input_scale_and_keep_their_own_rows(format, tmp_path):
    model = llama()
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.data *= 0.01
    attention.v_proj.weight.data *= 10
    originals = [getattr(attention, f"{name}_proj").weight.detach() for name in "qkv"]
    qtensor.export(quantized(model, smooth=False), tmp_path, format)
    tensors, names = stored(tmp_path), [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
    assert len({tensors[f"{name}.input_scale"].item() for name in names}) == 1
    for name, original in zip(names, originals, strict=True):
        assert relative_error(tensors[f"{name}.weight"] * tensors[f"{name}.weight_scale"], original) < 0.01


@pytest.mark.parametrize("format", FORMATS)
def test_row_of_zeros_keeps_its_bias_and_a_scale_that_fp16_holds(format, tmp_path):
    model, name = llama(mlp_bias=True), "model.layers.0.mlp.down_proj"
    layer = model.get_submodule(name)
    layer.weight.data[:2], layer.bias.data[:2] = 0, torch.tensor([30.0, 0.0])
    qtensor.export(quantized(model), tmp_path, format, torch.float16)
    tensors = stored(tmp_path)
    output = engine.linear(tensors, name, torch.randn(1, 160).double())
    assert output[0, :2].tolist() == pytest.approx([30, 0], abs=1e-4)
    assert (tensors[f"{name}.weight_scale"].half() > 0).all()


def test_config_records_a_head_that_is_no_longer_tied(tmp_path):
    model = llama(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(128, 96))
    qtensor.quantize_(model, qtensor.Int8StaticConfig(tokens(1)))
    qtensor.export(model, tmp_path)
    assert read_json(tmp_path / "config.json")["tie_word_embeddings"] is False
    assert torch.equal(stored(tmp_path)["lm_head.weight"], model.lm_head.weight)


@pytest.mark.parametrize(
    ("make", "message"),
    [(gpt2, "type 'gpt2'"), (lambda: llama("Qwen3", attention_bias=True), "sets attention_bias, which vLLM's qwen3")],
)
def test_ascend_refuses_models_that_its_engine_lacks(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        qtensor.export(quantized(make()), tmp_path / "out", "ascend")
    assert not list(tmp_path.iterdir())


def test_ctrl_c_while_export_tries_its_new_weights_leaves_the_model_as_it_was():
    model = llama(num_hidden_layers=1)
    qtensor.quantize_(model, qtensor.Int8DynamicConfig())
    layers = unrotating.rotated_layers(model, ["model.layers.0.mlp.up_proj.weight"]).layers
    (module,), scales = layers[0].modules, {layers[0].name: LayerScales(None)}
    weight, x = module.weight, torch.randn(2, module.in_features)
    action = functools.partial(run_in_turn, layers, scales, lambda: module(x))
    lines = count_lines(action)
    for line in {*range(40), *range(0, lines, 25), *range(lines - 60, lines)}:
        interrupted(action, line)
        assert module.weight is weight and not module._forward_pre_hooks and not module._forward_hooks, line
