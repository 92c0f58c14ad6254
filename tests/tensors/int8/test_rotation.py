"""The rotation as state that `copy_` brings along, and input channels that cut through its blocks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from qtensor import Int8DynamicConfig, Int8Weight, quantize_
from tests.optim.helpers import reloaded
from tests.tiny_models import family, relative_error, tokens

SHAPE = 6, 43
rotations = st.sampled_from([1, 8, 16])
layouts = st.tuples(st.sampled_from([(), (2,)]), st.booleans())  # experts, and whether it is transposed
ranges = st.lists(st.integers(0, SHAPE[1]), min_size=2, max_size=2, unique=True).map(lambda ends: slice(*sorted(ends)))


def make(rotation, layout=((), False), seed=0):
    generator = torch.Generator().manual_seed(seed)
    experts, transposed = layout
    values = torch.randn(*experts, *SHAPE, generator=generator)
    smoothing = torch.rand(*experts, SHAPE[1], generator=generator) + 0.5
    return Int8Weight.from_float(
        values.mT if transposed else values, smoothing=smoothing, rotation=rotation, transposed=transposed
    )


def columns(weight, channels, layout=((), False)):
    return weight[..., channels, :] if layout[1] else weight[..., channels]


def tiles(tensor, rows, width):
    return [tile for band in tensor.chunk(rows, -2) for tile in band.chunk(width, -1)]


def assert_identical(weight, expected):
    assert weight._format == expected._format
    torch.testing.assert_close(weight._inner, expected._inner, rtol=0, atol=0)


@pytest.mark.parametrize(("old", "new"), [(16, 1), (1, 16), (8, 16)])
def test_a_copy_brings_its_rotation_to_every_view_and_to_a_planned_launch(old, new):
    weight, source, x = torch.nn.Parameter(make(old), False), make(new, seed=1), torch.randn(3, SHAPE[1])
    view, clone = weight.T[5:], weight.clone()
    with torch.no_grad():
        before = F.linear(x, weight)
        weight.data.copy_(source)
        assert torch.equal(F.linear(x, weight), F.linear(x, source))
    assert view.rotation == new and torch.equal(view, source.dequantize().T[5:])
    assert torch.equal(F.linear(x, clone), before)


def test_a_compiled_layer_follows_a_new_rotation():
    layer, x = torch.nn.Linear(*SHAPE[::-1], bias=False), torch.randn(3, SHAPE[1])
    layer.weight = torch.nn.Parameter(make(16), False)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for source in (make(16, seed=1), make(1, seed=2)):
        layer.load_state_dict({"weight": source})
        assert torch.equal(compiled(x), F.linear(x, source))


@settings(max_examples=60)
@given(rotations, rotations, layouts, ranges, st.integers(1, 2), st.integers(1, 3), st.booleans(), st.randoms())
def test_tiles_in_any_order_make_an_exact_copy_of_any_shard(old, new, layout, channels, rows, width, blank, random):
    weight = columns(make(old, layout), channels, layout).clone()
    weight = torch.zeros_like(weight) if blank else weight
    source = columns(make(new, layout, seed=1), channels, layout)
    pairs = list(zip(tiles(weight, rows, width), tiles(source, rows, width), strict=True))
    for destination, tile in random.sample(pairs, len(pairs)):
        destination.copy_(tile.clone())
    assert_identical(weight, source.clone())


@pytest.mark.parametrize("dim", [0, 1])
def test_a_weight_that_is_left_with_two_rotations_raises_until_the_rest_arrives(dim):
    weight, source, x = make(16), make(1, seed=1), torch.randn(3, SHAPE[1])
    F.linear(x, weight)
    (first, second), (new_first, new_second) = weight.chunk(2, dim), source.chunk(2, dim)
    first.copy_(new_first)
    uses = [lambda w: F.linear(x, w), lambda w: F.embedding(torch.tensor([0]), w), lambda w: w.add_(1)]
    for use in [*uses, Int8Weight.dequantize, reloaded, torch.zeros_like(weight).copy_]:
        with pytest.raises(ValueError, match="another rotation"):
            use(weight)
    second.copy_(new_second)
    assert_identical(weight, source)


@settings(max_examples=40)
@given(layouts, ranges, st.integers(1, 3))
def test_a_shard_has_the_values_of_its_channels(layout, channels, parts):
    whole, dim = make(16, layout), -2 if layout[1] else -1
    shard, expected = reloaded(columns(whole, channels, layout)), columns(whole.dequantize(), channels, layout)
    assert isinstance(shard, Int8Weight) and torch.equal(shard.dequantize(), expected)
    assert_identical(torch.cat([part.clone() for part in shard.chunk(parts, dim)], dim), shard)
    widths = (0, 0, 0, 5) if layout[1] else (0, 5)
    assert torch.equal(F.pad(shard, widths).dequantize(), F.pad(expected, widths))


def test_a_shard_is_a_layer_and_an_embedding():
    whole, x, ids = make(16), torch.randn(9, 20, requires_grad=True), torch.tensor([[4, 0, 4]])
    shard, values = whole[:, 5:25].clone(), whole.dequantize()[:, 5:25]
    output = F.linear(x, shard)
    assert relative_error(output, x @ values.T) < 0.02
    assert relative_error(torch.autograd.grad(output.sum(), x)[0], values.sum(0).expand(9, -1)) < 0.02
    assert torch.equal(F.embedding(ids, shard), values[ids])
    experts, rows = make(16, ((2,), False))[..., 5:25].clone(), torch.randn(2, 9, 20)
    assert relative_error(torch.bmm(rows, experts.mT), rows @ experts.dequantize().mT) < 0.02


@settings(max_examples=40)
@given(layouts, ranges, ranges, st.sampled_from(["floats", "update", "codes", "shifted codes"]))
def test_a_write_to_some_channels_of_a_shard_leaves_the_others(layout, outer, inner, kind):
    shard = columns(make(16, layout), outer, layout).clone()
    other = make(16, layout, seed=1)
    other = columns(other, slice(0, outer.stop - outer.start) if kind == "shifted codes" else outer, layout)
    expected, source = shard.dequantize(), columns(other, inner, layout)
    for target in (columns(shard, inner, layout), columns(expected, inner, layout)):
        if kind == "update":
            target.add_(source.dequantize())
        else:
            target.copy_(source.dequantize() if kind == "floats" else source)
    torch.testing.assert_close(shard.dequantize(), expected, rtol=0, atol=0.15)


@pytest.mark.parametrize("rotation", [1, 16])
def test_shards_that_floats_were_written_to_join_and_load_with_their_values(rotation):
    shards = [shard.clone() for shard in make(16).chunk(3, dim=1)]
    for shard in shards:
        shard.add_(torch.randn(shard.shape))
    expected, weight = torch.cat([shard.dequantize() for shard in shards], dim=1), make(rotation, seed=1)
    assert torch.equal(torch.cat(shards, dim=1), expected)
    for destination, shard in zip(weight.chunk(3, dim=1), shards, strict=True):
        destination.copy_(shard)
    assert relative_error(weight.dequantize(), expected) < 0.01 and torch.equal(weight.smoothing, make(16).smoothing)


def test_shards_out_of_order_or_of_other_codes_join_as_floats():
    scale = torch.ones(SHAPE[0])
    first, second = (Int8Weight.from_codes(make(16, seed=seed).codes, scale, rotation=16) for seed in (0, 1))
    for parts in [(first[:, 20:], first[:, :20]), (first[:, :20], second[:, 20:])]:
        assert torch.equal(torch.cat(parts, dim=1), torch.cat([part.dequantize() for part in parts], dim=1))


@pytest.mark.parametrize(("stored", "built", "route"), [(False, True, "dcp"), (True, False, "load_state_dict")])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@torch.no_grad()
def test_experts_and_a_tied_head_load_across_rotations(stored, built, route, tmp_path):
    source, model = (family("qwen3_moe", tie_word_embeddings=True) for _ in range(2))
    quantize_(source, Int8DynamicConfig(rotate=stored, quantize_head=True))
    quantize_(model, Int8DynamicConfig(rotate=built, quantize_head=True))
    ids = tokens()[0]
    assert not torch.equal(model(ids).logits, source(ids).logits)
    if route == "dcp":
        dcp.async_save(source.state_dict(), checkpoint_id=tmp_path).result()
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    else:
        model.load_state_dict(source.state_dict())
    assert torch.equal(model(ids).logits, source(ids).logits)


@settings(max_examples=40)
@given(rotations, rotations, st.integers(0, 42), st.integers(1, 20), st.integers(1, 3), st.booleans(), st.randoms())
def test_tiles_make_an_exact_copy_in_a_shard_that_fsdp2_has_padded(old, new, start, padding, width, merged, random):
    own, source = make(old)[:, start:], make(new, seed=1)[:, start:]
    weight = own.new_zeros(SHAPE[0] + 1, own.shape[1] + padding)[: SHAPE[0], : own.shape[1]].copy_(own)
    if merged:
        weight.add_(0.1)
    pairs = list(zip(tiles(weight, 2, width), tiles(source, 2, width), strict=True))
    for destination, tile in random.sample(pairs, len(pairs)):
        destination.copy_(tile.clone())
    assert_identical(weight.clone(), source.clone())
