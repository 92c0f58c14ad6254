"""Int8 models under stock tensor parallelism, FSDP2 and torch.distributed.checkpoint, on real ranks."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import qtensor
from qtensor import (
    AdamW8bit,
    Int8ColwiseParallel,
    Int8DynamicConfig,
    Int8RowwiseParallel,
    Int8SequenceParallel,
    Int8StaticConfig,
    Int8Weight,
    quantize_,
)
from qtensor.attention.kv_cache import cache_keyword
from qtensor.ops import dequantized_backward
from qtensor.tensors.strict import strict_mode
from tests.tiny_models import activations, gpt2, llama, mlp, relative_error, tokens
from tests.traffic import Traffic

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

RECIPES = {
    "static": lambda batches: Int8StaticConfig(batches),
    "dynamic": lambda batches: Int8DynamicConfig(),
    "rotated": lambda batches: Int8StaticConfig(batches, rotate=32),
    "rotated dynamic": lambda batches: Int8StaticConfig(batches, rotate=32, dynamic_fraction=1),
}


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def quantized(recipe="static", seed=0, hidden=120):
    model = mlp(hidden=hidden, seed=seed)
    quantize_(model, RECIPES[recipe](activations(seed=seed)))
    return model


def shard(model, layout):
    if layout in ("fsdp", "meta"):
        return fully_shard(model, mesh=line())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")) if layout in ("2d", "hsdp") else None
    if layout == "hsdp":
        return fully_shard(model, mesh=mesh)
    colwise, rowwise = (
        (Int8ColwiseParallel, Int8RowwiseParallel) if "int8" in layout else (ColwiseParallel, RowwiseParallel)
    )
    outside = Shard(1) if "sequence" in layout else Replicate()
    plan = {"0": colwise(input_layouts=outside), "2": rowwise(output_layouts=outside)}
    parallelize_module(model, mesh["tp"] if mesh else line(), plan)
    return fully_shard(model, mesh=mesh["dp"]) if mesh else model


def own(x, layout):
    return x.chunk(dist.get_world_size(), dim=1)[dist.get_rank()] if "sequence" in layout else x


def output_and_gradients(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    with dequantized_backward():  # test_linear.py has the int8 one, whose rounding follows the shards
        (output * x.detach().flip(-1)).sum().backward()
    return (
        output.detach() + 0,
        x.grad,
        [
            bias.grad.full_tensor() if isinstance(bias.grad, DTensor) else bias.grad
            for bias in (model[0].bias, model[2].bias)
        ],
    )


def compare_with_unsharded(recipe, layout, quantize_first):
    x = activations(seed=5)[0]
    expected, expected_grad, expected_bias_grads = output_and_gradients(quantized(recipe), x)
    if quantize_first:
        model = shard(quantized(recipe), layout)
    else:
        model = shard(mlp(hidden=120), layout)
        quantize_(model, RECIPES[recipe]([own(batch, layout) for batch in activations()]))
    assert isinstance(model[2].weight.to_local(), Int8Weight)
    with torch.no_grad(), strict_mode():
        assert relative_error(model(own(x, layout)), own(expected, layout)) < 1e-3
    output, grad, bias_grads = output_and_gradients(model, own(x, layout))
    pairs = [
        (output, own(expected, layout)),
        (grad, own(expected_grad, layout)),
        *zip(bias_grads, expected_bias_grads, strict=True),
    ]
    return max(relative_error(*pair) for pair in pairs)


@pytest.mark.parametrize("quantize_first", [True, False])
@pytest.mark.parametrize(("layout", "world_size"), [("tp", 2), ("sequence", 3), ("int8 sequence", 2)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_tensor_parallelism_in_either_order_matches_the_unsharded_model(
    ranks, recipe, layout, world_size, quantize_first
):
    assert max(ranks.run(world_size, compare_with_unsharded, recipe, layout, quantize_first)) < 1e-3


@pytest.mark.parametrize(("layout", "world_size"), [("fsdp", 2), ("fsdp", 3), ("hsdp", 4), ("2d", 4)])
@pytest.mark.parametrize("recipe", ["static", "rotated dynamic"])
def test_fsdp2_after_quantizing_matches_the_unsharded_model(ranks, recipe, layout, world_size):
    assert max(ranks.run(world_size, compare_with_unsharded, recipe, layout, True)) < 1e-3


@pytest.mark.parametrize("recipe", ["static", "rotated dynamic"])
def test_fsdp2_on_one_rank_matches_the_unsharded_model(ranks, recipe):
    assert max(ranks.run(1, compare_with_unsharded, recipe, "fsdp", True)) < 1e-3


def transformer_under_fsdp(kind):
    model, ids = {"llama": llama, "gpt2": gpt2}[kind](), tokens()[0]
    quantize_(model, Int8StaticConfig(tokens(), quantize_head=True))
    expected = model(ids).logits
    fully_shard(
        model, mesh=line(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16 if kind == "llama" else None)
    )
    with torch.no_grad(), strict_mode():
        return max(relative_error(model(ids).logits, expected) for _ in range(2))


@pytest.mark.parametrize(("kind", "tolerance"), [("llama", 0.08), ("gpt2", 1e-6)])
def test_fsdp2_takes_uneven_shards_conv1d_ties_and_mixed_precision(ranks, kind, tolerance):
    assert max(ranks.run(3, transformer_under_fsdp, kind)) < tolerance


def quantize_after_fully_shard():
    with pytest.raises(ValueError, match="Quantize it first"):
        quantize_(fully_shard(mlp(), mesh=line()), Int8DynamicConfig())
    return True


def test_quantizing_after_fully_shard_is_refused_up_front(ranks):
    assert all(ranks.run(2, quantize_after_fully_shard))


def wrap_in_fsdp1():
    for use_orig_params in (False, True):
        model = quantized().requires_grad_(False)
        with pytest.raises(ValueError, match="fully_shard instead"):
            FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        assert isinstance(model[0].weight, Int8Weight)


def test_fsdp1_refuses_to_keep_int8_parameters(ranks):
    ranks.run(2, wrap_in_fsdp1)


def save_model(recipe, layout, folder, hidden):
    dcp.async_save(shard(quantized(recipe, hidden=hidden), layout).state_dict(), checkpoint_id=folder).result()


def load_model(recipe, layout, folder, hidden):
    model = quantized(recipe, seed=1, hidden=hidden)
    model = shard(model, layout) if layout else model
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)
    with torch.no_grad(), strict_mode():
        return model(activations(seed=5)[0]) + 0


@pytest.mark.parametrize(("recipe", "hidden"), [("static", 120), ("rotated", 120), ("dynamic", 120)])
@pytest.mark.parametrize(
    ("first", "second"), [((2, "tp"), (3, "fsdp")), ((3, "fsdp"), (4, "2d")), ((2, "tp"), (3, "tp"))]
)
def test_a_checkpoint_loads_under_any_other_layout(ranks, tmp_path, recipe, hidden, first, second):
    expected = quantized(recipe, hidden=hidden)(activations(seed=5)[0])
    ranks.run(first[0], save_model, recipe, first[1], tmp_path, hidden)
    assert torch.equal(load_model(recipe, None, tmp_path, hidden), expected)
    for output in ranks.run(second[0], load_model, recipe, second[1], tmp_path, hidden):
        assert relative_error(output, expected) < 1e-3


def test_empty_shards_are_saved_and_loaded(ranks, tmp_path):
    ranks.run(3, save_model, "static", "fsdp", tmp_path, 2)
    for output in ranks.run(4, load_model, "static", "fsdp", tmp_path, 2):
        assert torch.equal(output, quantized(hidden=2)(activations(seed=5)[0]))


def through_a_full_state_dict(layout, broadcast):
    options = StateDictOptions(full_state_dict=True, cpu_offload=broadcast, broadcast_from_rank0=broadcast)
    state = get_model_state_dict(shard(quantized(), layout), options=options)
    model = quantized(seed=1)
    if layout == "meta":
        model.to("meta")
    set_model_state_dict(shard(model, layout), state, options=options)
    return relative_error(model(activations()[0]), quantized()(activations()[0]))


@pytest.mark.parametrize(
    ("layout", "broadcast"), [("tp", False), ("fsdp", False), ("tp", True), ("fsdp", True), ("meta", True)]
)
def test_a_full_state_dict_brings_its_scales_to_a_sharded_model(ranks, layout, broadcast):
    assert max(ranks.run(2, through_a_full_state_dict, layout, broadcast)) < 1e-3


def own_model():
    """Calibration is a collective, so every rank makes both."""
    return [quantized(), quantized("rotated", seed=1)][dist.get_rank()]


def wrap_in_ddp():
    model = DistributedDataParallel(own_model())
    return torch.equal(model(activations()[0]), quantized()(activations()[0]))


def test_ddp_gives_every_rank_the_scales_and_the_rotation_of_the_first(ranks):
    assert all(ranks.run(2, wrap_in_ddp))


def load_as_accelerate_does():
    from accelerate.utils import fsdp2_load_full_state_dict

    accelerator = SimpleNamespace(is_main_process=dist.get_rank() == 0, device=torch.device("cpu"))
    model = own_model()
    state = model.state_dict()
    fsdp2_load_full_state_dict(accelerator, shard(model.to("meta"), "fsdp"), state, cpu_offload=False)
    return torch.equal(model(activations()[0]), quantized()(activations()[0]))


def test_accelerates_efficient_fsdp2_loading_keeps_the_int8_weights(ranks):
    assert all(ranks.run(2, load_as_accelerate_does))


def with_partial_input():
    layer, x = quantized()[0], activations()[0]
    expected, addend = layer(x), 500 * torch.randn_like(x)
    distribute_module(layer, line())
    partial = DTensor.from_local(x + addend if dist.get_rank() else -addend, line(), [Partial()])
    return relative_error(layer(partial).full_tensor(), expected)


def test_a_partial_input_is_reduced_before_it_is_quantized(ranks):
    assert max(ranks.run(2, with_partial_input)) < 1e-3


def traffic_and_output(name, recipe):
    def run(style):
        torch.manual_seed(0)
        width = 256 if recipe == "dynamic" else 64  # each rank holds whole rotation blocks
        layer, x = nn.Linear(width, 32).bfloat16(), torch.randn(4, 256, width).bfloat16()
        quantize_(layer, RECIPES[recipe]([x + 1]))
        expected = layer(x)
        parallelize_module(layer, line(), style)
        with Traffic() as traffic, torch.no_grad():
            output = layer(x.chunk(2, dim=-1 if name == "sequence" else 1)[dist.get_rank()])
        assert relative_error(output.full_tensor(), expected) < (1e-2 if name == "rowwise" else 1e-6)
        return traffic.nbytes / (x.nbytes / 2)

    styles = {
        "colwise": Int8ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "rowwise": Int8RowwiseParallel(input_layouts=Shard(1), output_layouts=Partial(), use_local_output=False),
        "sequence": Int8SequenceParallel(use_local_output=False),
    }
    return run(styles[name])


@pytest.mark.parametrize("name", ["colwise", "rowwise", "sequence"])
@pytest.mark.parametrize(("recipe", "share"), [("static", 0.505), ("rotated", 0.505), ("dynamic", 0.57)])
def test_the_int8_styles_send_half_of_bf16s_bytes(ranks, name, recipe, share):
    assert all(0.5 <= sent <= share for sent in ranks.run(2, traffic_and_output, name, recipe))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.common(x) + (self.rare(2 * x) if x.max() > 5 else 0)


def calibrate_on(peaks):
    model, peak = Experts(), peaks[dist.get_rank() if dist.is_initialized() else 0]
    batches = [] if peak is None else ["text"] if peak == "text" else [torch.full((512, 8), float(peak))]
    try:
        quantize_(model, Int8StaticConfig(batches, smooth=False))
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)
    return model.common.weight.input_scale.item(), model.rare.weight.input_scale.item()


def test_ranks_agree_on_the_widest_range_even_if_one_never_runs_a_layer(ranks):
    assert ranks.run(3, calibrate_on, [1, 10, None]) == [pytest.approx(calibrate_on([10]))] * 3


@pytest.mark.parametrize(("fault", "message"), [("text", "tokenized"), (torch.nan, "common was given inf or NaN")])
def test_a_failure_on_one_rank_is_raised_on_all(ranks, fault, message):
    assert all(message in error for error in ranks.run(2, calibrate_on, [10, fault]))


def llama_under_tensor_parallelism(quantize_first):
    config, ids = Int8StaticConfig(tokens(), kv_cache=True), tokens(seed=1)[0]
    plain, model = llama(), llama()
    quantize_(plain, config)
    plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in ("*.q", "*.k", "*.v", "*.gate", "*.up")}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("*.o", "*.down")}
    steps = [lambda: quantize_(model, config), lambda: parallelize_module(model, line(), plan)]
    for step in steps if quantize_first else steps[::-1]:
        step()
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    with torch.no_grad(), strict_mode():
        ours, theirs = (run(ids, **{cache_keyword(run): qtensor.Int8KVCache(run)}).logits for run in (model, plain))
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median().item()


@pytest.mark.parametrize("quantize_first", [True, False])
def test_a_llama_with_an_int8_cache_matches_under_tensor_parallelism(ranks, quantize_first):
    assert max(ranks.run(2, llama_under_tensor_parallelism, quantize_first)) < 1e-3


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up, self.base = nn.Linear(48, 96), nn.Linear(96, 48), quantized().requires_grad_(False)

    def forward(self, x):
        return self.base(x + 0.1 * self.up(self.down(x)))


def train_adapters():
    torch.manual_seed(0)
    model, x, losses = Adapted(), activations()[0], []
    if dist.is_initialized():
        for module in (model.base, model):
            fully_shard(module, mesh=line())
    optimizer = AdamW8bit(model.parameters(), lr=1e-2)
    for _ in range(10):
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_adapters_train_through_a_frozen_int8_model_under_fsdp2(ranks):
    losses = ranks.run(2, train_adapters)[0]
    assert losses == pytest.approx(train_adapters(), rel=1e-3) and losses[-1] < 0.5 * losses[0]
