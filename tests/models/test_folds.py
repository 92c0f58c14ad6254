import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qtensor import Int8DynamicConfig, quantize_
from qtensor.models.folds import find_folds
from tests.tiny_models import family, gpt2, llama

X = torch.randn(1, 8, 16, generator=torch.Generator().manual_seed(0))


def short(name):
    return name.removesuffix(".weight").rpartition(".")[2]


def summary(folds, block=""):
    """Each producer's last name, with those of its readers."""
    return {
        short(fold.producer): " ".join(sorted(map(short, fold.readers))) for fold in folds if block in fold.producer
    }


ATTENTION = {"input_layernorm": "k_proj q_proj v_proj", "v_proj": "o_proj"}
MLP = {"post_attention_layernorm": "gate_proj up_proj", "up_proj": "down_proj"}
NEOX = {"input_layernorm": "query_key_value", "query_key_value": "dense", "post_attention_layernorm": "dense_h_to_4h"}
MLA = {"input_layernorm": "kv_a_proj_with_mqa q_a_proj", "q_a_layernorm": "q_b_proj", "kv_a_layernorm": "kv_b_proj"}
SHARED = MLP | {"post_attention_layernorm": "gate gate_proj gate_up_proj up_proj", "gate_up_proj": "down_proj"}
EXPECTED = {
    "llama": ATTENTION | MLP,
    "gemma3": ATTENTION | {"pre_feedforward_layernorm": "gate_proj up_proj", "up_proj": "down_proj"},
    "olmo2": {"v_proj": "o_proj", "up_proj": "down_proj"},
    "gpt_neox": NEOX,
    "cohere": ATTENTION | {"input_layernorm": "gate_proj k_proj q_proj up_proj v_proj", "up_proj": "down_proj"},
    "nemotron": ATTENTION | {"post_attention_layernorm": "up_proj", "up_proj": "down_proj"},
    "deepseek_v3": MLA | {"kv_b_proj": "o_proj"} | SHARED,
    "gpt_oss": ATTENTION | {"post_attention_layernorm": "gate_up_proj router"},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_folds_of_a_block_are_those_that_its_code_allows(name):
    assert summary(find_folds(family(name)), ".1.") == EXPECTED[name]


def test_a_vocabulary_of_four_tokens_has_the_same_folds():
    assert summary(find_folds(family("llama", vocab_size=4, num_hidden_layers=1)), ".0.") == EXPECTED["llama"]


def test_grouped_heads_read_their_values_from_a_fused_projection():
    [fold] = [fold for fold in find_folds(family("phi3")) if fold.producer.endswith("0.self_attn.qkv_proj.weight")]
    values = torch.arange(128, 160).view(2, 16)  # after 6 query heads and 2 key heads
    assert torch.equal(fold.channels, values.repeat_interleave(3, dim=0).flatten())


def test_transposed_layers_and_biases_are_described():
    [fold] = [fold for fold in find_folds(gpt2()) if fold.producer == "transformer.h.0.attn.c_attn.weight"]
    assert (fold.readers, fold.output_dim) == ({"transformer.h.0.attn.c_proj.weight": -2}, -1)
    assert fold.bias == "transformer.h.0.attn.c_attn.bias"


def test_model_may_be_quantized_or_empty_and_is_left_alone():
    model, calls = llama(), []
    expected = summary(find_folds(model))
    quantize_(model.bfloat16().train(), Int8DynamicConfig())
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode():
        assert summary(find_folds(model)) == summary(find_folds(llama().to("meta"))) == expected
    assert model.training and model.config.use_cache and not calls


def test_one_block_has_the_folds_that_it_has_in_the_model():
    model, x = llama().model, torch.randn(1, 6, 96)
    kwargs = {"position_embeddings": model.rotary_emb(x, torch.arange(6)[None])}
    assert summary(find_folds(model.layers[0], (x,), kwargs)) == ATTENTION | MLP


def test_adapted_layer_counts_as_its_base_layer():
    from peft import LoraConfig, get_peft_model

    folds = find_folds(get_peft_model(llama(), LoraConfig(target_modules=["v_proj", "o_proj"])))
    [fold] = [fold for fold in folds if fold.producer.endswith("0.self_attn.v_proj.base_layer.weight")]
    assert [reader.partition("self_attn.")[2] for reader in fold.readers] == ["o_proj.base_layer.weight"]


class Block(nn.Module):
    def __init__(self, function, **extra):
        super().__init__()
        self.norm, self.up, self.down, self.function = nn.LayerNorm(16), nn.Linear(16, 24), nn.Linear(24, 16), function
        for name, module in extra.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


NORM, UP = {"norm": "up"}, {"up": "down"}
SOME_DEAD = torch.arange(24) % 5 > 0


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(lambda m, x: x + m.down(m.up(m.norm(x)).relu()), NORM | UP, id="plain"),
        pytest.param(lambda m, x: (h := m.norm(x)) + m.down(m.up(h).relu()), UP, id="residual reads the norm"),
        pytest.param(lambda m, x: (h := m.norm(x)).detach() + m.down(m.up(h)), UP, id="without a gradient"),
        pytest.param(lambda m, x: m.down(F.gelu(m.up(m.norm(x)))), NORM, id="gelu"),
        pytest.param(lambda m, x: m.down(m.up(m.norm(x)).clamp(max=1000)), NORM, id="distant clamp"),
        pytest.param(lambda m, x: m.down(m.up(m.norm(x)) * SOME_DEAD), NORM, id="channels that are never seen"),
        pytest.param(lambda m, x: m.down(m.up(m.norm(x))) + m.down(m.up(x)), UP, id="a layer with two inputs"),
        pytest.param(lambda m, x: m.down(m.up(m.norm(x))) * m.down.weight.sum(), NORM, id="a weight with another use"),
        pytest.param(lambda m, x: m.down(m.up(m.norm(x))) * m.norm.weight, UP, id="a norm with another use"),
    ],
)
def test_only_what_leaves_the_function_unchanged_is_a_fold(function, expected):
    assert summary(find_folds(Block(function), (X,))) == expected


def test_input_that_an_idle_layer_might_read_is_not_folded():
    block = Block(lambda m, x: m.down(m.up(m.norm(x))), for_images=nn.Linear(16, 40))
    assert summary(find_folds(block, (X,))) == UP


def test_module_that_cannot_run_is_named():
    with pytest.raises(ValueError, match="copy of Block cannot run"):
        find_folds(Block(lambda m, x: m.up(x) + x), (X,))
