"""`qtensor quantize` gives what `quantize_` gives for a model in memory, whatever flows between the blocks."""

import gc
import re
import shutil
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

import qtensor
from qtensor.attention.kv_cache import cache_keyword
from qtensor.cli import half_precision
from qtensor.streaming.streamed_model import StreamedModel
from tests.cli.helpers import SEQUENCES, assert_same_export, assert_same_state
from tests.formats.helpers import task
from tests.formats.pretrained.helpers import marian
from tests.tiny_models import VOCABULARY, family, llama

CALIBRATION, HELD_OUT = SEQUENCES[:4], SEQUENCES[4]
GEMMA_4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
GEMMA_4 |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
MODELS = {
    "masks and rotary tables by layer": lambda: family("gemma3", layer_types=["sliding_attention", "full_attention"]),
    "keys and values shared through a dict": lambda: family("gemma4_text", global_head_dim=16, **GEMMA_4),
    "experts stored one by one": lambda: family("deepseek_v3").bfloat16(),
    "a vision tower": lambda: family("qwen3_vl"),
}


@pytest.fixture(autouse=True)
def same_matmuls_as_in_memory(monkeypatch):
    """On a CPU without bf16 the command would multiply in fp32, and so round otherwise than `quantize_`."""
    monkeypatch.setattr(half_precision, "_has_native_matmul", lambda dtype: True)


@pytest.fixture
def saved(tokenizer, tmp_path):
    """Save a model, and return it as transformers loads it."""

    def save(model):
        model.save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        return type(model).from_pretrained(tmp_path / "model")

    return save


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": VOCABULARY}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))
    model.decoder.block[0].layer[0].layer_norm.weight.data *= 2  # or both stacks begin with the same input
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_scales_equal_those_of_the_model_in_memory(kind, saved, flags, succeeds, tmp_path):
    expected = saved(MODELS[kind]())
    assert "in memory" not in succeeds("quantize", tmp_path / "model", *flags, "--static")
    qtensor.quantize_(expected, qtensor.Int8StaticConfig(CALIBRATION))
    assert_same_state(qtensor.from_pretrained(tmp_path / "out"), expected)


def test_encoder_reads_half_of_each_sequence_and_decoder_predicts_the_rest(saved, flags, succeeds, tmp_path):
    model = t5()
    model.lm_head.weight = torch.nn.Parameter(torch.randn(VOCABULARY, 32) / 6)  # as in Flan-T5, despite the config
    expected = saved(model)
    printed = succeeds("quantize", tmp_path / "model", *flags, "--static")
    loss = expected(HELD_OUT[:, :16], labels=HELD_OUT[:, 16:]).loss
    assert "in memory" not in printed and f"{loss.exp():.2f} -> " in printed
    batches = [{"input_ids": each[:, :16], "decoder_input_ids": F.pad(each[:, 16:], (1, 0))} for each in CALIBRATION]
    qtensor.quantize_(expected, qtensor.Int8StaticConfig(batches))
    assert_same_state(qtensor.from_pretrained(tmp_path / "out"), expected)


@pytest.mark.parametrize("is_tied", [False, True])
def test_kl_and_perplexity_are_those_of_the_whole_models(is_tied, saved, flags, succeeds, tmp_path):
    original = saved(llama(tie_word_embeddings=is_tied))
    printed = succeeds("quantize", tmp_path / "model", *flags, "--static", "--quantize-head", "--kv-cache")
    written = qtensor.from_pretrained(tmp_path / "out")
    output = written(HELD_OUT, labels=HELD_OUT, **{cache_keyword(written): qtensor.Int8KVCache(written)})
    exact, actual = (logits[0].log_softmax(dim=1) for logits in (original(HELD_OUT).logits, output.logits))
    kl = (exact.exp() * (exact - actual)).sum(dim=1).mean().item()
    assert float(re.search(r"^KL (\S+)", printed, re.MULTILINE)[1]) == pytest.approx(kl, rel=0.05)
    assert f" -> {output.loss.exp():.2f} on" in printed
    qtensor.quantize_(original, qtensor.Int8StaticConfig(CALIBRATION, quantize_head=True, kv_cache=True))
    assert_same_state(written, original)
    assert (written.lm_head.weight is written.model.embed_tokens.weight) == is_tied


@pytest.mark.parametrize(
    ("model_type", "format", "options"),
    [("mixtral", "compressed-tensors", ["--quantize-head"]), ("llama", "ascend", ["--kv-cache"])],
)
def test_serving_formats_equal_an_export(model_type, format, options, saved, flags, succeeds, tmp_path):
    model = saved(family(model_type).bfloat16())
    succeeds(
        "quantize", tmp_path / "model", *flags, "--static", "--format", format, "--max-part-size", "100kB", *options
    )
    chosen = {option[2:].replace("-", "_"): True for option in options}
    qtensor.quantize_(model, qtensor.Int8StaticConfig(CALIBRATION, exportable=True, **chosen))
    qtensor.export(model, tmp_path / "export", format)
    assert_same_export(tmp_path / "out", tmp_path / "export")
    assert max(path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")) <= 100_000


def test_without_smoothing_tensors_are_only_streamed(succeeds, tmp_path, monkeypatch):
    (expected := family("qwen3_vl")).save_pretrained(tmp_path / "model")  # it has no tokenizer
    monkeypatch.setattr(type(expected), "forward", None)
    options = ["--quantize-vision", "--smooth", "false"]
    assert "not measured" in succeeds("quantize", tmp_path / "model", "-o", tmp_path / "out", *options)
    qtensor.quantize_(expected, qtensor.Int8DynamicConfig(quantize_vision=True))
    assert_same_state(qtensor.from_pretrained(tmp_path / "out"), expected)


def test_tower_that_text_does_not_reach_gets_per_token_scales(saved, flags, succeeds, tmp_path):
    saved(family("qwen3_vl"))
    succeeds("quantize", tmp_path / "model", *flags, "--static", "--quantize-vision")
    written = qtensor.from_pretrained(tmp_path / "out").model
    assert written.language_model.layers[0].mlp.up_proj.weight.is_static
    assert not written.visual.blocks[0].attn.qkv.weight.is_static


@pytest.mark.gpu
def test_blocks_run_on_a_gpu(model_folder, flags, succeeds, tmp_path):
    succeeds("quantize", model_folder, *flags, "--static", "--device", "cuda")
    qtensor.quantize_(expected := llama().cuda(), qtensor.Int8StaticConfig(CALIBRATION))
    assert_same_state(qtensor.from_pretrained(tmp_path / "out"), expected.cpu())


def test_one_block_is_held_at_a_time(saved, flags, succeeds, tmp_path, monkeypatch):
    saved(llama(num_hidden_layers=3))
    read, storages, held = StreamedModel.read, [], []

    def watched_read(self, keys):
        held.append(sum(storage() is not None for storage in storages))
        state = read(self, keys)
        codes = (tensor.codes if isinstance(tensor, qtensor.Int8Weight) else tensor for tensor in state.values())
        storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in codes)
        assert len({name.split(".")[2] for name in state if ".layers." in name}) <= 1
        return state

    monkeypatch.setattr(StreamedModel, "read", watched_read)
    gc.disable()  # a block in a reference cycle could stay for long
    try:
        succeeds("quantize", tmp_path / "model", *flags)
    finally:
        gc.enable()
    assert len(storages) == 2 * len(llama(num_hidden_layers=3).state_dict()) and not any(held)


def with_hidden_channel(forward):
    def changed(self, hidden_states, **options):
        if self.self_attn.layer_idx:
            hidden_states = hidden_states + LEAKED.pop()
        else:
            LEAKED.append(self.mlp(hidden_states))
        return forward(self, hidden_states, **options)

    return changed


def with_changing_weight(forward):
    def changed(self, hidden_states, **options):
        self.input_layernorm.weight.data.clamp_(max=2)
        return forward(self, hidden_states, **options)

    return changed


LEAKED = []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_hidden_channel, "model.layers.1 reads a tensor that model.layers.0 writes but does not return"),
        (with_changing_weight, "its forward changes model.layers.0.input_layernorm.weight"),
    ],
)
def test_blocks_with_side_effects_are_quantized_in_memory(
    change, reason, model_folder, flags, succeeds, tmp_path, monkeypatch
):
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", change(modeling_llama.LlamaDecoderLayer.forward))
    assert f"in memory, not block by block, since {reason}" in succeeds("quantize", model_folder, *flags, "--static")
    qtensor.quantize_(expected := llama(), qtensor.Int8StaticConfig(CALIBRATION))
    assert_same_state(qtensor.from_pretrained(tmp_path / "out"), expected)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_tensors_that_transformers_never_saves_are_computed(is_calibrated, tokenizer, flags, succeeds, tmp_path):
    for part in (model := marian(), tokenizer):
        part.save_pretrained(tmp_path / "model")
    assert_same_state(qtensor.from_pretrained(tmp_path / "model"), model)
    succeeds("quantize", tmp_path / "model", *(flags if is_calibrated else flags[-2:]))
    positions = qtensor.from_pretrained(tmp_path / "out").model.decoder.embed_positions.weight
    assert torch.equal(positions, model.model.decoder.embed_positions.weight)


def test_adapter_beside_the_model_is_refused_rather_than_left_out(model_folder, fails, tmp_path):
    (shutil.copytree(model_folder, tmp_path / "model") / "adapter_config.json").write_text("{}")
    assert "holds a PEFT adapter" in fails("quantize", tmp_path / "model", "-o", tmp_path / "out")


def clip():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    text = sizes | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 32}))


ANY_TASK = {
    "decoder": llama,
    "classifier": lambda: task("qwen3", "ForSequenceClassification"),
    "encoder": lambda: task("roberta", "", max_position_embeddings=40),
    "encoder and decoder": t5,
    "text tower": clip,
    "no token ids": lambda: task("vit", "ForImageClassification", image_size=32),
}


@pytest.mark.parametrize("kind", ANY_TASK)
def test_without_text_any_model_that_takes_ids_is_smoothed_on_random_ones(kind, saved, succeeds, tmp_path):
    expected = saved(ANY_TASK[kind]())
    printed = succeeds("quantize", tmp_path / "model", "-o", tmp_path / "out")
    report = qtensor.quantize_(expected, qtensor.Int8DynamicConfig(calibration="random"))
    assert_same_state(qtensor.from_pretrained(tmp_path / "out"), expected)
    assert "in memory" not in printed
    assert (len(report.unsmoothed) == len(report.layers)) == (kind == "no token ids")
    assert all(name in printed for name in report.unsmoothed[:1])


@pytest.mark.parametrize("options", [[], ["--in-memory"]])
@pytest.mark.parametrize(("head", "figure"), [("", "Output error "), ("ForSequenceClassification", "KL ")])
def test_model_that_does_not_generate_is_calibrated_on_text(head, figure, options, saved, flags, succeeds, tmp_path):
    expected = saved(task("bert", head))
    printed = succeeds("quantize", tmp_path / "model", *flags, *options)
    qtensor.quantize_(expected, qtensor.Int8DynamicConfig(calibration=CALIBRATION))
    assert_same_state(qtensor.from_pretrained(tmp_path / "out"), expected)
    assert figure in printed and "Perplexity" not in printed
