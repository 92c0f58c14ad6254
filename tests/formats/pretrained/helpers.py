"""Tiny models of each kind, and what a loaded one is compared by."""

import torch
import transformers

import qtensor
from qtensor import Int8Weight
from tests.tiny_models import VOCABULARY, family, gpt2, llama, tokens

IDS = tokens(seed=1, length=8)[0]


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "vocab_size": VOCABULARY}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()


def marian():
    """Its position embeddings are never saved."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.MarianConfig(
        vocab_size=VOCABULARY, d_model=32, pad_token_id=0, decoder_start_token_id=0, **sizes
    )
    return transformers.MarianMTModel(config).eval()


def untied():
    """Its config says that it is tied, as Flan-T5's does."""
    model = llama(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    return model


MODELS = {
    "marian": marian,
    "untied": untied,
    "llama": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "gpt2": gpt2,
    "t5": t5,
    **{name: lambda name=name: family(name) for name in ("mixtral", "gpt_oss", "deepseek_v3", "qwen3_vl")},
}


def saved(model, folder):
    """Save a float model, and return a function that loads that folder, or another, with the model's class."""
    model.save_pretrained(folder)
    return lambda path=folder, **options: type(model).from_pretrained(path, **options)


def quantized(model, config):
    qtensor.quantize_(model, config)
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, **({"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {})).logits


def int8_names(model):
    return [name for name, each in model.named_parameters(remove_duplicate=False) if isinstance(each, Int8Weight)]


def assert_same(model, expected):
    assert int8_names(model) == int8_names(expected) != []
    assert not any(model.get_parameter(name).requires_grad for name in int8_names(model))
    assert torch.equal(logits(model), logits(expected))


def partly_on_disk(model):
    """A device map that keeps the first block in memory."""
    names = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    return dict.fromkeys([*names, "model.layers.1", "lm_head"], "disk") | {"model.layers.0": "cpu"}
