import pytest
import torch

from qtensor.attention.kv_cache import cache_keyword
from qtensor.models.module_view import attention_layers
from qtensor.quantization.rotary import watch_rotary
from tests.attention.helpers import decoder
from tests.tiny_models import tokens

HALVES, NEIGHBOURS, NONE = [4, 5, 6, 7, 0, 1, 2, 3], [1, 0, 3, 2, 5, 4, 7, 6], [*range(8)]


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("qwen2", {}, [HALVES] * 2),
        ("cohere", {}, [NEIGHBOURS] * 2),
        ("glm", {}, [NEIGHBOURS[:4] + NONE[4:]] * 2),
        ("phi", {}, [[2, 3, 0, 1, *NONE[4:]]] * 2),
        ("llama4_text", {"no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 8}, [NEIGHBOURS, NONE]),
        ("gpt2", {}, [NONE] * 2),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_pairs_are_those_that_the_model_rotates(kind, options, expected, dtype):
    model, partners = decoder(kind, hidden_size=32, head_dim=8, **options).to(dtype), {}
    for name, parameter in model.named_parameters():
        if name.endswith("k_proj.bias"):
            parameter.data.fill_(3)
    with watch_rotary(attention_layers(model), partners):
        cache = model(tokens()[0])[cache_keyword(model)]
    assert [each.tolist() for each in partners.values()] == expected
    assert cache.get_seq_length() == tokens()[0].shape[1]


def test_neither_dropout_nor_a_batch_of_one_token_hides_the_pairs():
    model, partners = decoder("cohere", hidden_size=32, head_dim=8, num_hidden_layers=1), {}
    attention = model.model.layers[0].self_attn
    attention.k_proj = torch.nn.Sequential(torch.nn.Dropout(), attention.k_proj)
    with watch_rotary({"layer": attention}, partners):
        for ids in (tokens()[0][:1, :1], tokens()[0], tokens()[0][:1, :1]):
            model(ids)
    assert partners["layer"].tolist() == NEIGHBOURS
    assert attention.k_proj.training and not attention.training
