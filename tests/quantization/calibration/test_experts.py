import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from qtensor import Int8DynamicConfig, Int8MeasuredConfig, Int8StaticConfig, Int8Weight, calibrate, quantize_
from tests.own_experts import Listed, Stacked
from tests.tiny_models import activations, family, relative_error, tokens

GOLDEN = Path(__file__).parents[2] / "golden" / "v3" / "measured.safetensors"


def scales_of(model, config):
    return {name: vars(scales) for name, scales in calibrate(model, config)._layers.items()}


def assert_same_scales(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def one_block(name, **options):
    return family(name, num_hidden_layers=1, **{"first_k_dense_replace": 0} | options)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_every_implementation_gets_the_same_scales_and_follows_the_float_experts(name):
    found = []
    for implementation in ("eager", "batched_mm", "grouped_mm"):
        block = one_block(name, experts_implementation=implementation).model.layers[0].mlp
        found.append(scales_of(block, config := Int8StaticConfig(list(torch.randn(4, 1, 48, 96, generator=seeded())))))
        routing = (torch.arange(128).view(64, 2) % 4, torch.rand(64, 2))
        expected = block.experts(inputs := torch.randn(64, 96, generator=seeded(1)), *routing)
        report = quantize_(block, config)
        assert block.experts.down_proj.input_scale.shape == (4,) and all(0 < each.error < 0.2 for each in report.layers)
        assert 0 < relative_error(block.experts(inputs, *routing), expected) < 0.1
    assert_same_scales(found[1], found[0])
    assert_same_scales(found[2], found[0])


@pytest.mark.parametrize("options", [{}, {"rotate": 16}, {"dynamic_fraction": 0.5}, {"dynamic_fraction": 1}])
@pytest.mark.parametrize("make", [Listed, Stacked, lambda: Stacked("grouped")])
@torch.no_grad()
def test_an_expert_that_no_token_reaches_gets_scales_that_fit_it(make, options):
    model, x = make(), activations(seed=1)[0]
    (model.experts[3][0].weight if isinstance(model, Listed) else model.up[3]).mul_(50)  # unlike any other expert
    model.choose.bias[3] = 1e4
    expected = model(x)
    model.choose.bias[3] = -1e4
    report = quantize_(model, Int8StaticConfig(activations(16), **options))
    model.choose.bias[3] = 1e4
    assert relative_error(model(x), expected) < 0.05
    assert report.rare_experts["experts.3" if isinstance(model, Listed) else "3"] == 0 and "1 had none" in str(report)


def test_an_expert_with_enough_tokens_is_calibrated_on_those_alone():
    model, batches = Stacked(), activations(16)
    model.choose.bias.data[0] = 1e4
    dense = nn.Sequential(nn.Linear(48, 48, bias=False), nn.GELU(), nn.Linear(48, 48, bias=False))
    dense[0].weight.data, dense[2].weight.data = model.up.data[0].clone(), model.down.data[0].clone()
    assert quantize_(model, Int8StaticConfig(batches)).rare_experts == {"1": 0, "2": 0, "3": 0}
    quantize_(dense, Int8StaticConfig(batches))
    assert torch.equal(model.down[0].dequantize(), dense[2].weight.dequantize())
    assert model.down.input_scale[0] == dense[2].weight.input_scale


@pytest.mark.parametrize(("name", "shared"), [("deepseek_v3", "shared_experts"), ("llama4", "shared_expert")])
@pytest.mark.parametrize("exportable", [False, True])
def test_the_tokens_have_one_smoothing_for_all_experts_and_the_shared_one(name, shared, exportable):
    quantize_(model := one_block(name), Int8StaticConfig(tokens(), exportable=exportable))
    block = next(module for module in model.modules() if hasattr(module, "experts"))
    first, second, beside = block.experts.gate_up_proj, block.experts.down_proj, getattr(block, shared).up_proj.weight
    assert (first.smoothing == beside.smoothing).all() and beside.smoothing.std() > 0
    assert not torch.equal(second.smoothing[0], second.smoothing[1])
    assert beside.is_static and first.is_static == second.is_static == (not exportable)


def test_listed_experts_share_the_smoothing_of_their_tokens():
    quantize_(model := Listed(), Int8DynamicConfig(calibration=activations()))
    assert all(torch.equal(expert[0].weight.smoothing, model.shared[0].weight.smoothing) for expert in model.experts)


def test_padding_sets_no_scale_of_an_expert():
    ids, mask = tokens(1)[0], torch.ones(4, 32).index_fill_(1, torch.arange(20, 32), 0)
    padded = scales_of(one_block("mixtral"), Int8StaticConfig([{"input_ids": ids, "attention_mask": mask}]))
    assert_same_scales(padded, scales_of(one_block("mixtral"), Int8StaticConfig([ids[:, :20]])))


def calibrates_alike_on_ranks():
    batches, own = activations(36), slice(dist.get_rank(), None, 2)
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    for make in (Listed, Stacked):
        model = make()
        model.choose.bias.data[:] = torch.tensor([3.0, 0, 0, -1e4])  # some are rare on each rank, and not on both
        expected = scales_of(model, Int8StaticConfig(batches, rotate=16, process_group=alone))
        assert_same_scales(scales_of(model, Int8StaticConfig(batches[own], rotate=16)), expected)

    whole, sharded, mesh = one_block("mixtral"), one_block("mixtral"), init_device_mesh("cpu", (2,))
    experts = sharded.model.layers[0].mlp.experts
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(0)])))
    experts.num_experts = 2

    def forward(x, ids, weights):
        gathered = copy.copy(experts)
        gathered._parameters = {name: weight.full_tensor() for name, weight in experts.named_parameters()}
        gathered.num_experts = 4
        return type(experts).forward(gathered, x, ids, weights)

    experts.forward = forward
    quantize_(whole, Int8StaticConfig(tokens(), process_group=alone))
    assert quantize_(sharded, Int8StaticConfig(tokens()[own])).kl > 0
    expected = whole.model.layers[0].mlp.experts.down_proj
    assert torch.equal(experts.down_proj.full_tensor().dequantize(), expected.dequantize())


def test_scales_do_not_depend_on_how_batches_and_experts_are_split_over_ranks(ranks):
    ranks.run(2, calibrates_alike_on_ranks)


@pytest.mark.parametrize("through_torchao", [False, True])
def test_stored_scales_give_the_same_experts_and_report(tmp_path, through_torchao):
    direct, later, config = one_block("gpt_oss"), one_block("gpt_oss"), Int8StaticConfig(tokens(2))
    calibrate(direct, config).save(tmp_path / "scales")
    report, measured = quantize_(direct, config), Int8MeasuredConfig.load(tmp_path / "scales")
    if through_torchao:
        pytest.importorskip("torchao.quantization").quantize_(later, measured, filter_fn=None)
    else:
        assert quantize_(later, measured).rare_experts == report.rare_experts != {}
        with pytest.raises(ValueError, match="measured for 4 experts"):
            quantize_(one_block("gpt_oss", num_local_experts=6), measured)
    assert torch.equal(later(tokens()[0]).logits, direct(tokens()[0]).logits)


def test_the_golden_file_of_version_3():
    report = quantize_(model := Stacked(), Int8MeasuredConfig.load(GOLDEN))
    assert model.down.input_scale.tolist() == [0.25, 0.5, 1, 2] and model.down.zero_point.tolist() == [-3, 0, 1, 2]
    assert model.down.smoothing[:, 0].tolist() == [1, 2, 3, 4] and not model.up.is_static
    assert (report.rare_experts, report.unfolded) == ({"3": 7}, ["up"])


def test_experts_are_calibrated_again_and_their_clipping_is_counted():
    model, louder = Stacked(), [10 * batch for batch in activations()]
    report = quantize_(model, Int8StaticConfig(activations()))
    assert all(layer.clipped > 0 for layer in report.count_clipped(model, louder).layers)
    report = quantize_(model, Int8StaticConfig(louder, recalibrate=True))
    assert [layer.clipped for layer in report.count_clipped(model, louder).layers] == [0, 0]


def test_after_a_failure_the_experts_are_float():
    model = Stacked()
    model.down.data[2, 0, 0] = torch.nan
    for config in (Int8DynamicConfig(), Int8StaticConfig(activations())):
        with pytest.raises(ValueError, match="down has inf or NaN"):
            quantize_(model, config)
        assert not any(isinstance(each, Int8Weight) for each in model.parameters()) and not model._forward_pre_hooks
