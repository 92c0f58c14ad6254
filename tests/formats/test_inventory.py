"""Every tensor of a source is converted, or copied with its bits and dtype, or the run is refused before any work."""

import re
import warnings
from random import Random

import pytest
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import qtensor
from qtensor.cli import main
from qtensor.formats.vllm_shards.writer import shard
from tests.formats.helpers import edit_json, edit_tensors, logits, read_json, stored, task
from tests.tiny_models import family, llama, relative_error, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.* of the exported weights", "ignore:.* has no place for")

CT = "compressed-tensors"
FAST = qtensor.Int8DynamicConfig(exportable=True, smooth=False)
MINIMAX = {"num_local_experts": 4, "num_experts_per_tok": 2}


DECODERS = {
    "llama": lambda: family("llama", num_hidden_layers=1, tie_word_embeddings=True),
    "minimax_m2": lambda: family("minimax_m2", num_hidden_layers=1, **MINIMAX),
    "deepseek_v3": lambda: family("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0),
    "qwen3_5": lambda: family("qwen3_5_text", num_hidden_layers=1, layer_types=["full_attention"]),
}
OTHERS = {
    "gpt_neox": lambda: family("gpt_neox", num_hidden_layers=1),
    "classifier": lambda: task("qwen3", "ForSequenceClassification", tie_word_embeddings=True),
    "reranker": lambda: task("roberta", "ForSequenceClassification", num_labels=1),
    "tagger": lambda: task("llama", "ForTokenClassification"),
    "embedder": lambda: task("qwen3", ""),
    "encoder": lambda: task("bert", ""),
    "masked": lambda: task("bert", "ForMaskedLM"),
}
EXTRAS = {
    "value_head.summary.weight": torch.randn(1, 8),
    "mtp.fc.weight": torch.randn(8, 16).half(),
    "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(4, 8).bfloat16(),
    "old.rotary_emb.inv_freq": torch.rand(4),
    "counts": torch.arange(3),
}


def command(*arguments):
    return main(list(map(str, arguments)))


def convert(way, format, source, output, kind, *flags):
    """Quantize with no smoothing, so that every float tensor must come through as it is."""
    if way == "python":
        qtensor.quantize_(model := kind.from_pretrained(source), FAST)
        return qtensor.export(model, output, format)
    if way == "in two steps":  # what engines need in float cannot be had back from an int8 folder
        skip = [f"--skip=*{name}*" for name in ("kv_b_proj", "pooler") if name in str(stored(source).keys())]
        convert("block by block", "qtensor", source, source := output.with_name("own"), kind, *skip)
        assert command("export", source, "-o", output, "--format", format) == 0
        return None
    flags = [*flags, "--smooth", "false", "--no-rotate", *(["--in-memory"] if way == "in memory" else [])]
    assert command("quantize", source, "-o", output, "--format", format, *flags) == 0
    return None


def fingerprint(tensor):
    return tensor.dtype, tensor.flatten().view(torch.uint8).numpy().tobytes()


WAYS = [(way, format) for way in ("block by block", "in memory") for format in ("qtensor", CT, "ascend")]
WAYS += [(way, format) for way in ("python", "in two steps") for format in (CT, "ascend")]


@pytest.mark.parametrize("name", DECODERS | OTHERS)
@settings(max_examples=2, deadline=None, database=None, derandomize=True, phases=[Phase.generate])
@given(seed=st.integers())
def test_every_tensor_is_int8_or_keeps_its_bits_and_the_model_its_class(name, seed, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("case"), Random(f"{name} {seed}")
    way, format = random.choice([each for each in WAYS if name in DECODERS or each[1] != "ascend"])
    extras = {key: EXTRAS[key] for key in random.sample(sorted(EXTRAS), 3) if name in DECODERS or "mtp" not in key}
    (model := (DECODERS | OTHERS)[name]().bfloat16()).save_pretrained(source := folder / "source")

    def change(tensors):
        for key, tensor in tensors.items():
            if tensor.ndim == 1:  # no two are alike, and half have values that bf16 cannot hold
                tensors[key] = (tensor + torch.rand(tensor.shape) / 8).to(random.choice([torch.float32, tensor.dtype]))
        tensors |= extras

    edit_tensors(source, change)
    convert(way, format, source, output := folder / "out", type(model))

    before, after = stored(source), stored(output)
    assert read_json(output / "config.json")["architectures"] == [type(model).__name__]
    assert {key: fingerprint(after[key]) for key in extras} == {key: fingerprint(extras[key]) for key in extras}
    loaded = qtensor.from_pretrained(output)
    kept = set(map(fingerprint, after.values()))
    int8 = sum(weight.numel() for weight in loaded.parameters() if isinstance(weight, qtensor.Int8Weight))
    assert sum(tensor.numel() for tensor in before.values() if fingerprint(tensor) not in kept) == int8 > 0

    expected = type(model).from_pretrained(source)(tokens(1)[0])[0]
    for reader in [loaded] if format == "ascend" else [loaded, type(model).from_pretrained(output)]:
        assert type(reader) is type(model)
        assert relative_error(reader(tokens(1)[0])[0], expected) < 0.15


@pytest.mark.parametrize("way", ["block by block", "python"])
def test_routing_bias_keeps_its_values_where_the_engine_needs_a_cast(way, tmp_path):
    (model := DECODERS["minimax_m2"]().bfloat16()).save_pretrained(tmp_path / "source")
    key, bias = "model.layers.0.block_sparse_moe.e_score_correction_bias", 8 + torch.rand(4) / 50
    edit_tensors(tmp_path / "source", lambda tensors: tensors.update({key: bias}))
    if way == "python":
        qtensor.quantize_(model := type(model).from_pretrained(tmp_path / "source"), FAST)
        qtensor.export(model, tmp_path / "out", "ascend", torch.float16)
    else:
        assert command("quantize", tmp_path / "source", "-o", tmp_path / "out", "--format=ascend", "--dtype=fp16") == 0
    assert torch.equal(stored(tmp_path / "out")[key], bias)
    assert stored(tmp_path / "out")["model.norm.weight"].dtype == torch.float16
    assert torch.equal(qtensor.from_pretrained(tmp_path / "out").model.layers[0].mlp.e_score_correction_bias, bias)


def test_tensor_that_was_trained_after_loading_is_exported_as_it_is_now(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "source")
    edit_tensors(tmp_path / "source", lambda tensors: tensors.update({"model.norm.weight": torch.rand(96)}))
    qtensor.quantize_(model := transformers.LlamaForCausalLM.from_pretrained(tmp_path / "source"), FAST)
    model.model.norm.weight.data[0] += 1
    qtensor.export(model, tmp_path / "out")
    assert fingerprint(stored(tmp_path / "out")["model.norm.weight"]) == fingerprint(model.model.norm.weight.data)


def test_blocks_that_the_user_removed_stay_out_of_an_export(tmp_path):
    llama().save_pretrained(tmp_path / "source")
    qtensor.quantize_(
        model := transformers.LlamaForCausalLM.from_pretrained(tmp_path / "source", num_hidden_layers=1), FAST
    )
    qtensor.export(model, tmp_path / "out")
    assert not [key for key in stored(tmp_path / "out") if ".layers.1." in key]


@pytest.fixture(scope="module")
def with_draft(tmp_path_factory):
    """The third block of a model, as the draft of the first two."""
    folder = tmp_path_factory.mktemp("draft")
    family("glm4_moe", num_hidden_layers=3).bfloat16().save_pretrained(folder)
    edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=2, num_nextn_predict_layers=1))
    return folder, {key: tensor for key, tensor in stored(folder).items() if ".layers.2." in key}


@pytest.mark.parametrize("format", [CT, "ascend"])
def test_draft_is_listed_as_float_and_nothing_is_folded_into_the_head_that_it_shares(format, with_draft, tmp_path):
    source, draft = with_draft
    assert command("quantize", source, "-o", tmp_path, "--format", format, "--quantize-head") == 0
    tensors, config = stored(tmp_path), read_json(tmp_path / "config.json")
    torch.testing.assert_close({key: tensors[key] for key in draft}, draft, rtol=0, atol=0)
    assert torch.equal(tensors["model.norm.weight"], stored(source)["model.norm.weight"])
    assert config["num_nextn_predict_layers"] == 1
    if format == "ascend":
        assert {read_json(tmp_path / "quant_model_description.json")[key] for key in draft} == {"FLOAT"}
        return
    patterns = [target[3:] for target in config["quantization_config"]["ignore"] if target.startswith("re:")]
    names = ["model.layers.2.self_attn.q_proj", "model.layers.2.mlp.experts.0.up_proj", "model.decoder.mlp.experts"]
    assert all(any(re.match(pattern, name) for pattern in patterns) for name in names)
    assert not any(re.match(pattern, "model.layers.1.self_attn.q_proj") for pattern in patterns)


def test_config_announces_no_draft_that_the_output_lacks(with_draft, tmp_path):
    source, _ = with_draft
    assert shard(source, tmp_path / "shards", 1) == ["the draft model.layers.2"]
    qtensor.quantize_(model := qtensor.from_pretrained(source), FAST)
    model.config.name_or_path = tmp_path / "gone"
    with pytest.warns(UserWarning, match="The draft layers of .*gone are left out"):
        qtensor.export(model, tmp_path / "export")
    for output in ("shards", "export"):
        assert transformers.AutoConfig.from_pretrained(tmp_path / output).num_nextn_predict_layers == 0


@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_5"])
def test_draft_survives_quantizing_on_load_and_every_later_save(name, with_draft, tmp_path):
    source, draft = with_draft
    if name == "qwen3_5":  # its config does not announce the draft
        DECODERS[name]().save_pretrained(source := tmp_path / "source")
        draft = {key: tensor for key, tensor in EXTRAS.items() if "mtp" in key}
        edit_tensors(source, lambda tensors: tensors.update(draft))
    auto, saved = transformers.AutoModelForCausalLM, tmp_path / "saved"
    model = auto.from_pretrained(source, quantization_config=qtensor.QTensorConfig(FAST))
    model.save_pretrained(saved)
    auto.from_pretrained(saved).save_pretrained(saved)
    qtensor.save(again := qtensor.from_pretrained(saved), tmp_path / "again")
    assert torch.equal(logits(again), logits(model))
    assert command("export", tmp_path / "again", "-o", tmp_path / "export") == 0
    tensors = stored(tmp_path / "export")
    assert all(fingerprint(tensors[key]) == fingerprint(draft[key]) for key in draft)


UP = "model.layers.0.mlp.up_proj"
CODES = {
    "block FP8": lambda w: {f"{UP}.weight": w.to(torch.float8_e4m3fn), f"{UP}.weight_scale_inv": torch.ones(2, 1)},
    "FP8 codes as floats": lambda w: {f"{UP}.weight_scale_inv": torch.ones(2, 1)},
    "int8": lambda w: {f"{UP}.weight": (w * 100).to(torch.int8)},
    "a scale by another name": lambda w: {f"{UP}.scale": torch.ones(1)},
    "a weight's own state": lambda w: {f"{UP}.weight.absmax": torch.ones(3)},
    "packed": lambda w: {f"{UP}.qweight": torch.ones(4, 4, dtype=torch.int32)},
    "an int8 draft": lambda w: {"mtp.fc.weight": w.to(torch.int8)},
}


@pytest.mark.parametrize("kind", CODES)
def test_codes_and_scales_are_never_taken_for_weights(kind, tmp_path, capsys):
    family("olmo2", num_hidden_layers=1).save_pretrained(source := tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors.update(CODES[kind](tensors[f"{UP}.weight"])))
    message = "quantization scheme that qtensor cannot interpret"
    assert command("quantize", source, "-o", tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    with pytest.raises(ValueError, match=message):
        qtensor.from_pretrained(source)
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=qtensor.QTensorConfig())
    qtensor.quantize_(model := transformers.AutoModelForCausalLM.from_pretrained(source), FAST)
    with pytest.raises(ValueError, match=message):
        qtensor.export(model, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def without_prefix(folder):
    save_file(
        {key.removeprefix("model."): value for key, value in stored(folder).items()}, folder / "model.safetensors"
    )


def with_stale_index(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')


def under_another_name(folder):
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(transformers_weights="weights.safetensors"))


@pytest.mark.parametrize("change", [without_prefix, with_stale_index, under_another_name])
def test_folder_that_transformers_loads_is_read_alike(change, tmp_path):
    llama().save_pretrained(source := tmp_path / "source")
    change(source)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert torch.equal(logits(qtensor.from_pretrained(source)), logits(llama()))
    shard(source, tmp_path / "shards", 1)
    assert len(list((tmp_path / "shards").glob("*.safetensors*"))) == 1


def test_unknown_class_is_not_replaced_by_a_language_model(tmp_path, capsys):
    llama().save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", lambda config: config.update(architectures=["LlamaForRewardModel"]))
    assert command("quantize", tmp_path / "source", "-o", tmp_path / "out") == 1
    assert "['LlamaForRewardModel'], which is no class" in capsys.readouterr().err


def test_shards_refuse_a_tied_head_that_has_values_of_its_own(tmp_path):
    llama().save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", lambda config: config.update(tie_word_embeddings=True))
    with pytest.raises(ValueError, match=r"lm_head\.weight in .* differs from the embedding"):
        shard(tmp_path / "source", tmp_path / "out", 1)
