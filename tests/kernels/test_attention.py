"""Each backend's attention over int8 codes, against PyTorch's attention in fp64 over their values."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from qtensor.attention.cached_states import CachedStates, attend
from qtensor.attention.code_buffers import KEYS, VALUES, Span
from qtensor.attention.kv_cache import CacheScales
from qtensor.kernels import reference
from qtensor.kernels.attention import Int8States, Softmax
from tests.kernels.cases import float_dtypes, generators, layouts, lengths, misalignments, random_codes, with_layout


def operands(generator, B=2, kv_heads=2, group=4, L=1, T=40, key_size=16, value_size=16):
    query = torch.randn(B, kv_heads * group, L, key_size, generator=generator)
    keys, values = (
        Int8States(
            random_codes((B, kv_heads, T + 3, size), generator, torch.int8)[:, :, 1:-2],
            (torch.rand(kv_heads, size, generator=generator) + 0.1) / 64,
        )
        for size in (key_size, value_size)
    )
    return query, keys, values


def exact(query, keys, values, softmax):
    group = query.shape[1] // keys.codes.shape[1]
    k, v = ((codes * scale.double()[:, None]).repeat_interleave(group, 1) for codes, scale in (keys, values))
    q, (scale, softcap, mask, sinks) = query.double(), softmax
    bias = torch.zeros(*q.shape[:3], k.shape[2], dtype=torch.double)
    if softcap:
        logits = q @ k.mT * scale
        bias += softcap * (logits / softcap).tanh() - logits
    if mask is not None:
        bias = bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    if sinks is not None:  # one more token, with a key and a value of zero
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        bias = torch.cat([bias, sinks.double()[:, None, None].expand(*q.shape[:3], 1)], dim=-1)
    return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)


def check(backend, *arguments, misalignment=0):
    expected, dtype = exact(*arguments), arguments[0].dtype
    outputs = {
        backend.name: backend.run("int8_attention", *arguments, misalignment=misalignment),
        "reference": reference.int8_attention(*arguments),
    }
    for name, output in outputs.items():
        assert output.dtype == dtype and output.is_contiguous()
        tolerance = {"rtol": torch.finfo(dtype).eps, "atol": 4e-3 if name == "triton" else 2e-5}  # it multiplies fp16
        torch.testing.assert_close(output.double(), expected, **tolerance, equal_nan=True)


@settings(max_examples=20)
@given(data=st.data(), generator=generators, dtype=float_dtypes, layout=layouts, misalignment=misalignments)
def test_attention_matches_pytorchs(backend, data, generator, dtype, layout, misalignment):
    group, L = data.draw(st.sampled_from([(4, 1), (7, 1), (1, 4), (4, 5), (3, 1)]))
    B, kv_heads, T = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2)), data.draw(lengths(600))
    query, keys, values = operands(
        generator, B, kv_heads, group, L, T, data.draw(lengths(130)), data.draw(lengths(130))
    )
    keys, values = (Int8States(*(with_layout(each, layout) for each in states)) for states in (keys, values))
    shape = (*query.shape[:3], T)
    noise = torch.randn([size if data.draw(st.booleans()) else 1 for size in shape], generator=generator)
    mask = [None, (noise > 0).expand(shape), noise.to(dtype).expand(shape)][data.draw(st.integers(0, 2))]
    sinks = torch.randn(shape[1], generator=generator) + 2 if data.draw(st.booleans()) else None
    softmax = Softmax(query.shape[-1] ** -0.5, data.draw(st.sampled_from([None, 1.5])), mask, sinks)
    check(backend, with_layout(query.to(dtype), layout), keys, values, softmax, misalignment=misalignment)


@pytest.mark.parametrize("fill", [None, -torch.inf, torch.finfo(torch.float32).min])
def test_padding_may_cover_whole_splits(backend, fill):
    attended = torch.arange(1100) >= torch.tensor([0, 1030])[:, None, None, None]
    mask = attended if fill is None else torch.where(attended, 0.0, fill)
    check(backend, *operands(torch.Generator(), kv_heads=1, T=1100), Softmax(0.25, mask=mask.expand(2, 4, 1, -1)))


def test_many_splits_and_the_largest_heads(backend):
    check(backend, *operands(torch.Generator(), B=1, kv_heads=1, T=4200), Softmax(0.5))
    check(backend, *operands(torch.Generator(), B=1, kv_heads=1, key_size=512, value_size=512), Softmax(0.04))


def test_a_nan_reaches_only_its_own_head_and_a_query_with_no_tokens_gets_zeros(backend):
    query, keys, values = operands(torch.Generator())
    query[0, 1, 0, 3] = torch.nan
    mask = torch.tensor([True, False])[:, None, None, None].expand(2, 8, 1, 40)
    output = backend.run("int8_attention", query, keys, values, Softmax(0.25, mask=mask))
    assert output[0].isnan().all(dim=-1).flatten().tolist() == [head == 1 for head in range(8)]
    assert output[0, 2:].isfinite().all() and not output[1].any()
    assert not backend.run("int8_attention", *operands(torch.Generator(), T=0), Softmax(0.25)).any()


def test_huge_logits_pick_one_token(backend):
    query, keys, values = operands(torch.Generator())
    check(backend, query * 1e8, keys, values, Softmax(1.0))


@settings(max_examples=10)
@given(data=st.data(), generator=generators, dtype=float_dtypes, layout=layouts, misalignment=misalignments)
def test_new_states_are_rounded_into_their_tokens_alone(backend, data, generator, dtype, layout, misalignment):
    B, kv_heads, new = (data.draw(st.integers(1, most)) for most in (2, 3, 9))
    _, *caches = operands(generator, B, kv_heads, T=11, key_size=data.draw(lengths(130)), value_size=32)
    states = [torch.randn(B, new, kv_heads, each.scale.shape[1], generator=generator).to(dtype) for each in caches]
    states = [with_layout(states[0].transpose(1, 2), layout), states[1].transpose(1, 2)]
    _, (*_, keys, values, _) = backend.run_in_place("append_states", *states, *caches, 1, misalignment=misalignment)
    for actual, floats, (codes, scale) in zip((keys, values), states, caches, strict=True):
        levels = (floats.float() / scale[:, None]).round().clamp(-128, 127)
        assert torch.equal(
            actual.codes, torch.cat([codes[:, :, :1], levels.to(torch.int8), codes[:, :, 1 + new :]], dim=2)
        )


def test_ties_round_to_even_infinities_saturate_and_a_nan_is_zero(backend):
    states = 3 * torch.tensor([[[[0.5, 1.5, -2.5, 127.5, -1e30, torch.inf, -torch.inf, torch.nan]]]])
    expected, scale = [0, 2, -2, 127, -128, 127, -128, 0], torch.full((1, 8), 3.0)
    cache = Int8States(torch.ones(1, 1, 1, 8, dtype=torch.int8), scale)
    _, (*_, keys, values, _) = backend.run_in_place("append_states", states, states, cache, cache, 0)
    reference.append_states(states, states, cache, cache, 0)
    assert [each.codes.flatten().tolist() for each in (keys, values, cache)] == [expected] * 3


@pytest.mark.parametrize(("prompt", "window"), [(254, None), (6, 5)], ids=["past a split", "sliding out of alignment"])
def test_planned_steps_follow_the_cache_as_it_grows(backend, monkeypatch, prompt, window):
    monkeypatch.setenv("QTENSOR_BACKEND", backend.name)
    generator, span, start = torch.Generator().manual_seed(0), None, 0
    query, keys, values = operands(generator, kv_heads=1, T=prompt + 4, key_size=16, value_size=6)
    scales = CacheScales(keys.scale.to(backend.device), values.scale.to(backend.device), "")
    for stop in range(prompt, prompt + 5):
        new = [(each.codes[:, :, start:stop] * each.scale[:, None]).to(backend.device) for each in (keys, values)]
        span = (span or Span.with_room([torch.empty(0)] * 2, *new, scales)).append(*new, scales)
        first = max(start - window, 0) if window else 0
        seen = [Int8States(each.codes[:, :, first:stop], each.scale) for each in (keys, values)]
        shape = [(2, 1, 1, stop - first), (1, 4, 1, stop - first), (stop - first,), (1, 4, 1, 1)][stop % 4]
        mask = torch.rand(shape, generator=generator) > 0.2
        states = (CachedStates(span, part, torch.float32) for part in (KEYS, VALUES))
        output = attend(query.to(backend.device), *states, mask.to(backend.device), 0.25).cpu().double()
        torch.testing.assert_close(output, exact(query, *seen, Softmax(0.25, mask=mask)), rtol=0, atol=4e-3)
        span, start = span.last(window or stop), stop
