"""`compile_generate_`, with eager decoding as the judge. Most tests run the rewritten graph without Inductor."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from qtensor import Int8DynamicConfig, Int8KVCache, Int8StaticConfig, Int8Weight, compile_generate_, quantize_
from qtensor.attention.kv_cache import cache_keyword
from qtensor.integrations.transformers import decoding
from qtensor.tensors.int8.binding import BindingBackend
from tests import tiny_models


@pytest.fixture
def graphs(monkeypatch):
    """The example inputs of each graph that would reach Inductor."""
    seen = []
    monkeypatch.setattr(decoding, "_inductor_compile", lambda module, inputs, **_: seen.append(inputs) or module)
    return seen


def compiled(model, **options):
    quantize_(model, Int8DynamicConfig(**options))
    compile_generate_(model)
    return model


def assert_decodes_as_eagerly(model, length=5, padding=0, **options):
    ids = torch.randint(3, tiny_models.VOCABULARY, (2 if padding else 1, length))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    def generate(**more):
        torch.manual_seed(0)
        return model.generate(input_ids=ids, attention_mask=mask, pad_token_id=0, **options, **more)

    actual, expected = generate(), generate(disable_compile=True)
    assert torch.equal(actual.sequences, expected.sequences)
    # A sum in another order can move an input across the boundary between two codes.
    assert tiny_models.relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 5e-3


def test_inductor_compiles_once_for_any_length_with_padding_and_sampling():
    model = compiled(tiny_models.llama(num_hidden_layers=1))
    assert_decodes_as_eagerly(model, padding=2, do_sample=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (2, 16, 40):
            assert_decodes_as_eagerly(model, length, padding=1)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=tiny_models.VOCABULARY, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize("make", [tiny_models.gpt2, t5, lambda: tiny_models.llama("Qwen2", num_hidden_layers=1)])
def test_one_graph_serves_any_length_and_takes_no_int8_weight(graphs, make):
    model = compiled(make())
    for length in (5, 4, 16):
        assert_decodes_as_eagerly(model, length)
    (inputs,) = graphs
    assert not any(isinstance(each, Int8Weight) for each in inputs)


def test_experts_decode_in_one_graph(graphs):
    model = compiled(tiny_models.family("qwen3_moe", num_hidden_layers=1))
    for length in (5, 9):
        assert_decodes_as_eagerly(model, length, padding=2)
    assert len(graphs) == 1


def test_a_sliding_window_needs_one_graph_inside_it_and_one_beyond(graphs):
    model = compiled(tiny_models.llama("Mistral", num_hidden_layers=1, sliding_window=12))
    for length in (4, 6, 20, 31, 10):
        assert_decodes_as_eagerly(model, length)
    assert len(graphs) <= 2


def test_the_step_follows_weights_that_change_and_adapters_that_are_turned_off(graphs):
    base = tiny_models.llama(num_hidden_layers=1)
    quantize_(base, Int8DynamicConfig())
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    compile_generate_(model)
    assert_decodes_as_eagerly(model)
    mlp = base.model.layers[0].mlp
    mlp.up_proj.weight.data.copy_(Int8Weight.from_float(torch.randn(160, 96), rotation=128))
    mlp.down_proj.weight = nn.Parameter(Int8Weight.from_float(torch.randn(96, 160)), requires_grad=False)
    assert_decodes_as_eagerly(model)
    assert len(graphs) == 1
    with model.disable_adapter():
        assert_decodes_as_eagerly(model)


def test_other_caches_and_ways_to_generate_keep_working(graphs):
    model = tiny_models.llama(num_hidden_layers=1)
    quantize_(model, Int8StaticConfig(tiny_models.tokens(), kv_cache=True))
    eager, ids = copy.deepcopy(model), tiny_models.tokens()[0][:1, :6]
    compile_generate_(model)
    for options in (
        lambda model: {"cache_implementation": "static"},
        lambda model: {"num_beams": 2},
        lambda model: {"use_cache": False},
        lambda model: {"prompt_lookup_num_tokens": 2},
        lambda model: {cache_keyword(model): Int8KVCache(model)},
    ):
        assert torch.equal(*(each.generate(ids, max_new_tokens=3, **options(each)) for each in (model, eager)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_decodes_with_its_own_weights(graphs, duplicate):
    model = compiled(tiny_models.llama(num_hidden_layers=1))
    other = duplicate(model)
    model.lm_head.weight.data.zero_()
    assert_decodes_as_eagerly(other)
    assert len(graphs) == 1


@pytest.mark.parametrize(("device", "capacity"), [("cuda", 64), ("cpu", None), ("ipu", None)])
def test_a_static_cache_is_taken_only_where_a_cuda_graph_follows(monkeypatch, device, capacity):
    model = compiled(tiny_models.llama(num_hidden_layers=1))
    monkeypatch.setattr(type(model), "device", torch.device(device), raising=False)
    config, inputs = transformers.GenerationConfig(max_length=40, num_beams=1, num_return_sequences=1), {}
    model._prepare_cache_for_generation(config, inputs, transformers.generation.GenerationMode.SAMPLE, 1, 39)
    (cache,) = inputs.values()
    assert getattr(cache.layers[0], "max_cache_len", None) == capacity


def test_a_model_that_does_not_generate_is_refused():
    with pytest.raises(TypeError, match="LlamaModel is not a transformers model that generates"):
        compile_generate_(tiny_models.llama().model)


@torch.no_grad()
def test_layers_do_not_share_an_input_that_is_written_between_them():
    first, second = (Int8Weight.from_float(torch.randn(8, 16)) for _ in range(2))

    def layers(x):
        x = x + 1
        before = F.linear(x, first)
        x[:, :4].mul_(3)
        return before, F.linear(x, second, None)

    x = torch.randn(2, 16)
    actual = torch.compile(layers, backend=BindingBackend(lambda module, inputs: module), fullgraph=True)(x)
    torch.testing.assert_close(actual, layers(x), rtol=0, atol=0)


@pytest.mark.parametrize("heads", [2, 6])
@pytest.mark.parametrize(
    "mask", [None, torch.arange(14).view(2, 1, 1, 7) > 8, torch.linspace(-2, 2, 84).view(2, 6, 1, 7)]
)
def test_attention_for_one_query_is_pytorchs(heads, mask):
    states = torch.randn(2, 6, 1, 8), torch.randn(2, heads, 7, 8), torch.randn(2, heads, 7, 4)
    expected = F.scaled_dot_product_attention(*states, mask, enable_gqa=True)
    torch.testing.assert_close(decoding._attention(*states, mask, enable_gqa=True), expected)
