import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, quantize_
from qtensor.quantization.algorithms.folding import is_smoothed
from qtensor.quantization.calibration.random_tokens import random_ids
from tests.formats.pretrained.helpers import t5
from tests.tiny_models import VOCABULARY, family, llama, mlp, overflowing, relative_error, tokens

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": VOCABULARY, "max_position_embeddings": 20}


def random(**options):
    return Int8DynamicConfig(calibration="random", **options)


class Plain(nn.Module):
    """It has no config, more positions than tokens, and a shorter context than it has positions."""

    def __init__(self):
        super().__init__()
        self.positions, self.tokens, self.inner = nn.Embedding(100, 48), nn.Embedding(11, 48), mlp()

    def forward(self, ids):
        assert ids.shape[1] <= 30
        return self.inner(self.tokens(ids) + self.positions(torch.arange(ids.shape[1])))


class Features(nn.Module):
    """It is called as sentence-transformers' models are: with one dict, which it adds its results to."""

    def __init__(self):
        super().__init__()
        self.body, self.dense = transformers.BertModel(transformers.BertConfig(**TEXT)), nn.Linear(32, 8)

    def forward(self, input, **options):
        states = self.body(input["input_ids"], input["attention_mask"]).last_hidden_state
        input["sentence_embedding"] = self.dense(states[:, 0])
        return input


def with_lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(num_hidden_layers=1), peft.LoraConfig(target_modules=["q_proj"]))


MODELS = {
    "experts": lambda: family("mixtral", num_hidden_layers=1),
    "multimodal": lambda: family("qwen3_vl", num_hidden_layers=1),
    "encoder": lambda: transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**TEXT)),
    "late positions": lambda: transformers.RobertaModel(transformers.RobertaConfig(**TEXT, pad_token_id=5)),
    "max_seq_len": lambda: transformers.MptForCausalLM(
        transformers.MptConfig(d_model=32, n_heads=2, n_layers=1, vocab_size=VOCABULARY, max_seq_len=16)
    ),
    "encoder-decoder": t5,
    "adapted": with_lora,
    "one dict": Features,
    "plain": Plain,
}


@pytest.mark.parametrize("kind", MODELS)
def test_any_model_that_takes_token_ids_is_smoothed_and_measured(kind):
    model = MODELS[kind]()
    report = quantize_(model, random())
    weights = [each for each in model.parameters() if isinstance(each, qtensor.Int8Weight)]
    assert weights and all(is_smoothed(each) and each.rotation == 128 for each in weights)
    assert not report.unsmoothed and "on held-out random tokens" in str(report)


def test_random_tokens_find_the_outlier_channels_and_draw_nothing_from_the_global_generator():
    exact, ids = llama(num_hidden_layers=1), tokens()[0]
    block = exact.model.layers[0]
    block.post_attention_layernorm.weight.data[5] *= 100
    for reader in (block.mlp.gate_proj, block.mlp.up_proj):
        reader.weight.data[:, 5] /= 100

    def error(config):
        quantize_(model := copy.deepcopy(exact), config)
        return relative_error(model(ids).logits, exact(ids).logits)

    state = torch.get_rng_state()
    on_random = error(Int8DynamicConfig(exportable=True))
    assert torch.equal(torch.get_rng_state(), state)
    assert on_random < 1.2 * error(Int8DynamicConfig(exportable=True, calibration=tokens(seed=1)))
    assert on_random < 0.3 * error(Int8DynamicConfig(exportable=True, smooth=False))


def test_what_token_ids_do_not_reach_is_quantized_unsmoothed_and_named():
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=vision))
    report = quantize_(clip, random())
    assert is_smoothed(clip.text_model.encoder.layers[0].mlp.fc1.weight)
    assert "vision_model.encoder.layers.0.mlp.fc1" in report.unsmoothed
    assert clip.vision_model.encoder.layers[0].mlp.fc1.weight.rotation == 128

    for model in (mlp(), transformers.ViTModel(transformers.ViTConfig(**vision)), llama().to("meta")):
        report = quantize_(model, Int8DynamicConfig(exportable=True))
        assert sorted(report.unsmoothed) == sorted(layer.name for layer in report.layers) != []
        assert "Left unsmoothed" in str(report)


def test_layers_that_random_tokens_overflow_go_unsmoothed_and_still_export(tmp_path):
    report = quantize_(model := overflowing(), random())
    assert "model.layers.1.mlp.up_proj" in report.unsmoothed and len(report.layers) == 14 and report.kl is None
    assert is_smoothed(model.model.layers[0].self_attn.q_proj.weight)
    assert not is_smoothed(model.model.layers[1].mlp.up_proj.weight)
    with pytest.warns(UserWarning, match="14 rotated layers .* scales. Quantizing"):
        qtensor.export(model, tmp_path)


def test_random_tokens_leave_block_sparse_attention_sparse():
    config = transformers.BigBirdConfig(**SIZES, vocab_size=VOCABULARY, block_size=16)
    quantize_(model := transformers.BigBirdModel(config), random())
    assert model.attention_type == "block_sparse"


@pytest.mark.parametrize(
    ("config", "rotation", "runs"),
    [
        (Int8DynamicConfig(), 128, False),
        (Int8DynamicConfig(rotate=False), 1, False),
        (Int8DynamicConfig(exportable=True), 1, True),
        (Int8DynamicConfig(exportable=True, smooth=False), 1, False),
        (random(smooth=False), 128, False),
        (Int8StaticConfig(tokens(1)), 1, True),
        (Int8StaticConfig(tokens(1), dynamic_fraction=1), 128, True),
    ],
)
def test_per_token_recipes_rotate_unless_exportable_and_run_the_model_only_to_smooth(config, rotation, runs):
    model, calls = llama(num_hidden_layers=1), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    quantize_(model, config)
    assert model.model.layers[0].mlp.up_proj.weight.rotation == rotation and bool(calls) == runs


@pytest.mark.parametrize("width", [7, 96, 129, 200, 576])
def test_the_default_spreads_an_outlier_at_any_width(width):
    exact, x = nn.Linear(width, 64), torch.randn(64, width)
    x[:, 0] *= 30

    def error(config):
        quantize_(layer := copy.deepcopy(exact), config)
        return relative_error(layer(x), exact(x))

    assert error(Int8DynamicConfig()) < (0.7 if width > 7 else 1.5) * error(Int8DynamicConfig(rotate=False))


def test_ids_leave_out_special_tokens_and_fit_the_positions():
    model = llama(vocab_size=6, pad_token_id=0, bos_token_id=1, eos_token_id=[2, 3], max_position_embeddings=20)
    ids = torch.cat(random_ids(model.to("meta")))
    assert ids.shape[1] <= 20 and ids[:, 1:].unique().tolist() == [4, 5] and 1 in ids[:, 0]


def test_what_needs_real_data_refuses_random_tokens():
    for make in (lambda: Int8StaticConfig("random"), lambda: random(kv_cache=True)):
        with pytest.raises(ValueError, match="real data"):
            make()
    with pytest.raises(TypeError, match="tokenize text first"):
        Int8DynamicConfig(calibration="Some text.")


def test_padding_in_a_dict_that_is_the_one_argument_sets_no_scale():
    ids, mask = tokens(1, length=16)[0], torch.ones(4, 16).index_fill_(1, torch.arange(10, 16), 0)
    model = Features().eval()
    quantize_(
        other := copy.deepcopy(model), Int8StaticConfig([{"input_ids": ids * mask.long(), "attention_mask": mask}])
    )
    assert 0 < quantize_(model, Int8StaticConfig([{"input_ids": ids, "attention_mask": mask}])).output_error < 0.1
    ours, theirs = (each.body.encoder.layer[0].output.dense.weight for each in (model, other))
    assert torch.equal(ours.smoothing, theirs.smoothing)


def one_rank_works_alone(folder):
    if dist.get_rank() == 0:
        model = llama(num_hidden_layers=1)
        assert quantize_(model, random()).kl is not None
        with pytest.warns(UserWarning, match="quantized again"):
            qtensor.export(model, folder)
    dist.barrier()


def test_one_rank_smooths_and_exports_without_the_others(ranks, tmp_path):
    ranks.run(2, one_rank_works_alone, tmp_path)
    assert (tmp_path / "config.json").exists()
