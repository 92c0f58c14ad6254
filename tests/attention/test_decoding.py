"""Decoding reads the cache's codes, and gives what attention over their values gives."""

import copy

import pytest
import torch
import torch.nn.functional as F

import qtensor
from qtensor.attention import cached_states
from qtensor.attention.cached_states import CachedStates
from qtensor.attention.code_buffers import KEYS, VALUES, Span
from qtensor.attention.kv_cache import CacheScales, cache_keyword
from qtensor.integrations.transformers import kv_cache
from tests.attention.helpers import decoder
from tests.attention.test_kv_cache import with_cache_scales
from tests.tiny_models import tokens

OPTIONS = {"max_new_tokens": 20, "min_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture
def dequantized(monkeypatch):
    """The lengths of the keys and values that were dequantized."""
    lengths, dequantize = [], cached_states.dequantize
    monkeypatch.setattr(
        cached_states, "dequantize", lambda codes, *rest: lengths.append(codes.shape[2]) or dequantize(codes, *rest)
    )
    return lengths


def generate(model, ids, **options):
    output = model.generate(ids, **{cache_keyword(model): qtensor.Int8KVCache(model)}, **OPTIONS, **options)
    return torch.stack(output.logits)


def by_the_stock_update(monkeypatch, *arguments, **options):
    """Generate as a traced model does: by concatenating, and dequantizing everything."""
    with monkeypatch.context() as patch:
        patch.setattr(kv_cache, "is_traced", lambda: True)
        return generate(*arguments, **options)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("kind", "implementation", "options"),
    [
        ("llama", "sdpa", {"num_attention_heads": 8}),
        ("mistral", "sdpa", {"num_attention_heads": 8, "sliding_window": 8}),
        ("gemma2", "int8_cache", {"num_attention_heads": 8, "sliding_window": 8, "attn_logit_softcapping": 0.002}),
        ("gpt_oss", "int8_cache", {"num_attention_heads": 8, "num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_only_the_prompt_is_dequantized(monkeypatch, dequantized, kind, implementation, options, padded):
    model, ids = with_cache_scales(decoder(kind, **options)), tokens()[0][:2]
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [29 * padded]])).long()
    if implementation == "int8_cache":
        model.set_attn_implementation("eager")  # SDPA would drop the softcapping
    expected = by_the_stock_update(monkeypatch, model, ids, attention_mask=mask)
    model.set_attn_implementation(implementation)
    torch.testing.assert_close(generate(model, ids, attention_mask=mask), expected, rtol=0, atol=3e-4)
    assert set(dequantized) == {ids.shape[1]}


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gemma2", {}), ("diffllama", {}), ("mistral", {"num_beams": 2}), ("mistral", {"prompt_lookup_num_tokens": 3})],
)
def test_other_uses_of_the_keys_and_of_the_cache_give_the_same_result(monkeypatch, kind, options):
    window = {"sliding_window": 36} if kind == "mistral" else {}
    model, ids = with_cache_scales(decoder(kind, **window)), tokens()[0][:1, :8].repeat(1, 4)
    expected = by_the_stock_update(monkeypatch, model, ids, **options)
    torch.testing.assert_close(generate(model, ids, **options), expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize("window", [None, 40])
def test_the_cache_seldom_moves_and_holds_little_spare_room(window):
    layer, moves = qtensor.Int8KVCache(with_cache_scales(decoder("mistral", sliding_window=window))).layers[0], 0
    states = torch.randn(1, 2, 1200, 16) * layer.scales[0][:, None] * 30
    layer.update(states[:, :, :1000], states[:, :, :1000])
    for step in states[:, :, 1000:].split(1, dim=2):
        before = layer.keys.untyped_storage()
        keys, _ = layer.update(step, step)
        moves += layer.keys.untyped_storage() is not before
        assert layer.keys.untyped_storage().nbytes() <= 32 * (keys.shape[2] + 128)
    assert moves <= (2 if window else 1)
    assert ((keys - states[:, :, -(window or 1200) :]).abs() <= 0.501 * layer.scales[0][:, None]).float().mean() > 0.999


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_and_crops_of_a_layer_do_not_write_over_each_other(duplicate):
    first, ones = qtensor.Int8KVCache(with_cache_scales(decoder("llama"))).layers[0], torch.ones(1, 2, 1, 16)
    with torch.inference_mode():
        first.update(0 * ones, ones)
    first.update(0 * ones, ones)
    second = duplicate(first)
    keys, _ = first.update(99 * ones, ones)
    second.update(-99 * ones, ones)
    first.crop(-1)
    first.update(0 * ones, ones)
    assert [each[0, 0, :, 0].tolist() for each in (keys.span.view(KEYS), second.keys)] == [[0, 0, 127], [0, 0, -128]]


def test_a_compiled_model_can_take_over_a_cache_and_hand_it_back():
    model, ids = with_cache_scales(decoder("llama", num_attention_heads=8)), tokens()[0][:1]
    cache = {cache_keyword(model): qtensor.Int8KVCache(model)}
    with torch.no_grad():
        model(ids[:, :-2], **cache)
        torch.compile(model, backend="eager", fullgraph=True)(ids[:, -2:-1], **cache)
        whole = model(ids, **{cache_keyword(model): qtensor.Int8KVCache(model)}).logits[:, -1:]
        torch.testing.assert_close(model(ids[:, -1:], **cache).logits, whole, rtol=0, atol=1e-3)


def test_gradients_autocast_causality_and_edits_are_honored():
    codes, scale = torch.randint(-128, 128, (1, 2, 5, 8), dtype=torch.int8), torch.rand(2, 8) / 99
    query, values = torch.randn(1, 2, 3, 8, requires_grad=True), codes * scale[:, None]
    span = Span.with_room([codes, codes], values, values, CacheScales(scale, scale, ""))

    def results(make):
        yield torch.autograd.grad(F.scaled_dot_product_attention(query, make(KEYS), make(VALUES)).sum(), query)[0]
        yield F.scaled_dot_product_attention(query.detach(), make(KEYS), make(VALUES), is_causal=True)
        (edited := make(KEYS))[:, :, 0] = 1
        yield F.scaled_dot_product_attention(query.detach(), edited, make(VALUES))
        with torch.autocast("cpu"):
            output = F.scaled_dot_product_attention(query.detach(), make(KEYS), make(VALUES))
        yield output

    cached, plain = results(lambda part: CachedStates(span, part, torch.float32)), results(lambda _: values.clone())
    for ours, theirs in zip(cached, plain, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.02 if ours.dtype == torch.bfloat16 else 0)


@torch.no_grad()
def test_a_stock_cache_that_is_built_from_ours_gets_values_and_not_codes():
    from transformers import DynamicCache

    model = with_cache_scales(decoder("llama"))
    ours, stock = qtensor.Int8KVCache(model), DynamicCache()
    for cache in (ours, stock):
        model(tokens()[0], **{cache_keyword(model): cache})
    for copied, expected in zip(DynamicCache(ours), stock, strict=True):
        torch.testing.assert_close(copied[:2], expected[:2], rtol=0, atol=0.02)


@torch.no_grad()
def test_no_launch_is_repeated_on_operands_that_have_changed():
    layer = qtensor.Int8KVCache(with_cache_scales(decoder("llama"))).layers[0]

    def step(query, states, **options):
        keys, values = layer.update(states, 2 * states.clone())
        output = F.scaled_dot_product_attention(query, keys, values, enable_gqa=True, **options)
        expected = F.scaled_dot_product_attention(query, keys.dense(), values.dense(), enable_gqa=True, **options)
        torch.testing.assert_close(output, expected, rtol=0, atol=2e-2 if query.dtype == torch.bfloat16 else 1e-5)
        return keys.dense()[:, :, -1:]

    query, states = torch.randn(2, 4, 1, 16), layer.scales.key[:, None] * torch.randint(-60, 60, (2, 2, 1, 16))
    step(query, states)
    step(query, states, scale=9.0)
    step(query, states, attn_mask=torch.randn(2, 1, 1, 3))
    step(query, states, attn_mask=torch.tensor([[True, False, True, True]]))
    step(query.bfloat16(), states.bfloat16())
    for _ in range(2):
        torch.testing.assert_close(step(torch._neg_view(query), torch._neg_view(states)), -states)
    layer.keys = layer.keys.clone()
    torch.testing.assert_close(step(query, states), states)
    with pytest.raises(ValueError, match="batch of 2, not 1"):
        step(query[:1], states[:1])
    assert layer.get_seq_length() == 8
    for freed, name in ((states, "the tensor of new keys"), (layer.values, "the cache of values")):
        others = query[:, :2].clone()
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"{name} .* freed or shrunk"):
            layer.update(states, others)
        states = others.clone()
