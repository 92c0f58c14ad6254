"""Exports of families that no table describes, read by stock transformers and by qtensor."""

import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight
from qtensor.formats.detection import open_reader
from qtensor.formats.encoder import Encoder
from tests.formats.helpers import edit_tensors, logits, quantized, read_json, stored, typical_error
from tests.tiny_models import FAMILIES, family, gpt2, llama, relative_error, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.* of the exported weights")


def dynamic(model, **options):
    qtensor.quantize_(model, Int8DynamicConfig(rotate=False, **options))
    return model


def int8_names(model):
    return {name for name, parameter in model.named_parameters() if isinstance(parameter, Int8Weight)}


def load_with_transformers(model, folder):
    theirs, loading_info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(loading_info.values())
    return theirs


@pytest.mark.parametrize("name", [*FAMILIES, "llama4"])
def test_export_with_default_options_is_as_close_to_the_model_as_that_is_to_float(name, tmp_path):
    original = logits(model := family(name))
    expected = logits(quantized(model))
    qtensor.export(model, tmp_path)
    ours, noise = qtensor.from_pretrained(tmp_path), typical_error(expected, original)
    assert int8_names(ours) == int8_names(model)
    assert typical_error(logits(ours), expected) < 1.3 * noise < 0.15
    if name != "gpt_oss":  # transformers has no way to read its experts in int8
        theirs = load_with_transformers(model, tmp_path)
        assert typical_error(logits(theirs), expected) < 1.3 * noise
        for key, parameter in ours.named_parameters():
            if parameter.ndim == 3 and name != "llama4":  # whose experts transformers makes 2-D layers
                experts = theirs.get_parameter(key)  # always bf16 in transformers 5.17
                assert torch.equal(experts, parameter.dequantize().to(experts.dtype))


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "granitemoe", "gpt_neox", "qwen3_vl", "gpt2"])
def test_unsmoothed_model_comes_back_exactly_from_an_export_and_from_save(name, tmp_path):
    model = dynamic(gpt2() if name == "gpt2" else family(name))
    qtensor.export(model, tmp_path / "export")
    qtensor.save(model, tmp_path / "save")
    for folder in tmp_path.iterdir():
        assert torch.equal(logits(qtensor.from_pretrained(folder)), logits(model))


def test_experts_are_stored_one_by_one_under_the_names_of_published_checkpoints(tmp_path):
    fused = (model := family("mixtral")).model.layers[1].mlp.experts.gate_up_proj.detach()
    qtensor.export(dynamic(model), tmp_path)
    tensors, name = stored(tmp_path), "model.layers.1.block_sparse_moe.experts.2.w3"
    assert relative_error(tensors[f"{name}.weight"] * tensors[f"{name}.weight_scale"], fused[2, 160:]) < 0.01
    assert (
        "model.layers.1.block_sparse_moe.gate" in read_json(tmp_path / "config.json")["quantization_config"]["ignore"]
    )


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoe", "gpt2"])
def test_transformers_refuses_an_export_whose_weights_it_would_leave_random(name, tmp_path):
    qtensor.export(model := dynamic(gpt2() if name == "gpt2" else family(name)), tmp_path)
    with pytest.raises(ValueError, match="Open it with vLLM or qtensor"):
        type(model).from_pretrained(tmp_path)


def test_skipped_layers_stay_float_when_an_export_is_opened_with_or_without_its_head(tmp_path):
    model = dynamic(llama(tie_word_embeddings=True), skip="*0.mlp")
    qtensor.export(model, tmp_path / "causal")
    qtensor.export(model.model, tmp_path / "base")
    ids = tokens(1)[0]
    assert (
        relative_error(transformers.AutoModel.from_pretrained(tmp_path / "causal")(ids)[0], model.model(ids)[0]) < 0.05
    )
    assert typical_error(logits(type(model).from_pretrained(tmp_path / "base")), logits(model)) < 0.05


def test_gpt_oss_experts_stay_interleaved_and_transposed_and_the_user_is_told_who_reads_them(tmp_path):
    fused = (model := family("gpt_oss")).model.layers[0].mlp.experts.gate_up_proj.detach()
    with pytest.warns(UserWarning, match="gate_up_proj, are of a kind that transformers cannot load"):
        qtensor.export(dynamic(model), tmp_path)
    tensors, name = stored(tmp_path), "model.layers.0.mlp.experts.3.gate_up_proj"
    assert relative_error(tensors[f"{name}.weight"] * tensors[f"{name}.weight_scale"], fused[3]) < 0.01


@pytest.mark.parametrize(("name", "gate"), [("mixtral", "w1"), ("llama4", "gate_proj")])
def test_experts_that_were_skipped_stay_float_and_are_ignored(name, gate, tmp_path):
    model = quantized(family(name), skip="*.0.*.experts")
    qtensor.export(model, tmp_path)
    ignored = read_json(tmp_path / "config.json")["quantization_config"]["ignore"]
    for key, tensor in stored(tmp_path).items():
        if key.endswith(f"experts.0.{gate}.weight"):
            is_ignored = any(re.match(target.removeprefix("re:"), key) for target in ignored)
            assert is_ignored == tensor.is_floating_point() == (".layers.0." in key)
    assert typical_error(logits(load_with_transformers(model, tmp_path)), logits(model)) < 0.04


def test_what_the_export_changes_is_said(tmp_path):
    with pytest.warns(
        UserWarning, match="10 of the exported weights, such as .*0.self_attn.q_proj.weight, lost smooth"
    ):
        qtensor.export(quantized(family("olmo2")), tmp_path / "olmo2")
    with pytest.warns(UserWarning, match="4 of the exported weights, such as .*kv_b_proj.weight, use per-token"):
        qtensor.export(quantized(family("deepseek_v3")).bfloat16(), tmp_path / "deepseek")
    tensors = stored(tmp_path / "deepseek")
    assert not [key for key in tensors if re.search(r"(\.experts\..*|kv_b_proj)\.input_scale", key)]
    assert tensors["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32


@pytest.mark.parametrize("name", ["olmo2", "deepseek_v3"])
def test_exportable_model_is_exported_unchanged(name, tmp_path):
    model = quantized(family(name), exportable=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        qtensor.export(model, tmp_path)
    assert typical_error(logits(qtensor.from_pretrained(tmp_path)), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("olmo_hybrid", {"layer_types": ["linear_attention", "full_attention"]}),
        ("sarvam_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    ],
)
def test_transformers_loads_a_static_model_whose_weights_it_joins_or_splits(name, options, tmp_path):
    original = logits(model := family(name, **options))
    expected = logits(quantized(model))
    qtensor.export(model, tmp_path)
    theirs = load_with_transformers(model, tmp_path)
    assert typical_error(logits(theirs), expected) < 1.3 * typical_error(expected, original) < 0.2


def hrm():
    """Its checkpoints join the attention's gate with q, k and v."""
    return family("hrm_text", num_key_value_heads=6, num_hidden_layers=1)


def test_weights_that_a_checkpoint_joins_must_be_quantized_alike(tmp_path):
    with pytest.raises(ValueError, match=r"gqkv_proj as one layer, .*self_attn\.gate_proj is float"):
        qtensor.export(dynamic(hrm(), skip="*self_attn.gate_proj"), tmp_path)


def test_float_weights_that_transformers_fails_to_split_are_named(tmp_path):
    model = dynamic(hrm(), skip="*mlp")
    with pytest.warns(UserWarning, match=r"mlp\.gate_proj\.weight, are floats that transformers has to split"):
        qtensor.export(model, tmp_path)
    assert torch.equal(logits(qtensor.from_pretrained(tmp_path)), logits(model))
    if transformers.__version__.startswith("5.17."):
        assert typical_error(logits(type(model).from_pretrained(tmp_path)), logits(model)) < 0.05
        return
    with pytest.raises(ValueError, match="gate_up_proj"):  # once it stops raising, the warning can go
        type(model).from_pretrained(tmp_path)


def test_int8_embedding_is_written_as_floats_and_stays_tied(tmp_path):
    model = quantized(llama(tie_word_embeddings=True), quantize_head=True)
    with pytest.warns(UserWarning, match="embed_tokens.weight, were written as floats"):
        qtensor.export(model, tmp_path)
    theirs = load_with_transformers(model, tmp_path)
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert torch.equal(theirs.lm_head.weight, model.lm_head.weight.dequantize())
    assert typical_error(logits(theirs), logits(model)) < 0.02


def test_norm_that_engines_would_not_build_is_never_folded_into(tmp_path):
    model = llama()
    model.model.layers[1].input_layernorm = torch.nn.LayerNorm(96, bias=False)
    with pytest.raises(ValueError, match=r"layers\.1\.input_layernorm is a LayerNorm"):
        qtensor.export(quantized(model), tmp_path)


def test_blocks_are_encoded_and_read_one_at_a_time_as_they_are_together(tmp_path):
    model = family("qwen3_moe")
    qtensor.quantize_(model, Int8StaticConfig(tokens(2)))
    qtensor.export(model, tmp_path)
    block = {key: value for key, value in model.state_dict().items() if key.startswith("model.layers.1.")}
    tensors = Encoder(family("qwen3_moe").to("meta"), "compressed-tensors", None).encode(block).tensors
    whole = {key: value for key, value in stored(tmp_path).items() if key.startswith("model.layers.1.")}
    torch.testing.assert_close(tensors, whole, rtol=0, atol=0)
    assert open_reader(tmp_path).read(model, block).keys() == block.keys()


def test_selection_that_splits_a_fused_layer_is_refused_before_any_work():
    encoder = Encoder(family("mixtral"), "compressed-tensors", None)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts as one layer"):
        encoder.check_selection({"model.layers.0.mlp.experts.down_proj"})


def test_interleaved_experts_are_read_with_gate_and_up_apart_as_llm_compressor_stores_them(tmp_path):
    model = dynamic(family("gpt_oss", intermediate_size=96))  # square, so that shapes do not tell the layout
    qtensor.export(model, tmp_path)
    tensors = {key: value for key, value in stored(tmp_path).items() if ".experts." not in key}
    for prefix, experts in model.named_modules():
        parts = {"gate": ("gate_up", slice(0, None, 2)), "up": ("gate_up", slice(1, None, 2)), "down": ("down", ...)}
        for part, (source, rows) in parts.items() if prefix.endswith(".experts") else ():
            weight, bias = getattr(experts, f"{source}_proj"), getattr(experts, f"{source}_proj_bias").detach()
            own = {"weight": weight.codes, "weight_scale": weight.scale[..., None], "bias": bias}
            tensors |= {f"{prefix}.{e}.{part}_proj.{key}": own[key][e][rows].clone() for key in own for e in range(4)}
    save_file({key: value.contiguous() for key, value in tensors.items()}, tmp_path / "model.safetensors")
    assert torch.equal(logits(qtensor.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe"])
@pytest.mark.parametrize("lost", [r"0\.\w+\.experts\.1\.", r"0\.\w+\.experts\.1\.up_proj"])
def test_missing_expert_is_refused(name, lost, tmp_path):
    qtensor.export(dynamic(family(name)), tmp_path)
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(key) for key in list(tensors) if re.search(lost, key)])
    with pytest.raises(ValueError, match=r"layers\.0\.\w+\.experts"):
        qtensor.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["mixtral", "gpt_neox", "qwen3_vl"])
def test_float_checkpoint_with_renamed_keys_is_read(name, tmp_path):
    (model := family(name)).save_pretrained(tmp_path)
    assert torch.equal(logits(qtensor.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("name", "weights"), [("llm-compressor-llama", 7), ("llm-compressor-mixtral", 6), ("compressed-tensors-gpt-oss", 6)]
)
def test_stored_checkpoint_gives_the_logits_of_its_writer(name, weights):
    """The models have random weights. llm-compressor 0.15 gave its two static scales, and computed their logits."""
    folder = Path(__file__).parents[1] / "golden" / name
    model, expected = qtensor.from_pretrained(folder), load_file(folder / "expected.safetensors")
    assert len(int8_names(model)) == weights
    assert typical_error(model(expected["input_ids"]).logits, expected["logits"]) < 1e-5
