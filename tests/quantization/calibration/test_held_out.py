import copy
import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qtensor import Int8DynamicConfig, Int8StaticConfig, calibrate, quantize_
from tests.tiny_models import activations, family, llama, mlp, relative_error, tokens


def kl(model, exact, ids):
    ours, theirs = (each(ids).logits.log_softmax(dim=-1).flatten(0, 1) for each in (model, exact))
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()


def dynamic(batches, **options):
    return Int8DynamicConfig(calibration=batches, **options)


@pytest.mark.parametrize("rotate", [False, 16])
@pytest.mark.parametrize("config", [Int8StaticConfig, dynamic])
def test_kl_is_that_of_the_recipe_on_a_batch_that_it_was_not_calibrated_on(config, rotate):
    batches, exact = tokens(), llama()
    report = quantize_(model := llama(), config(iter(batches), rotate=rotate))
    quantize_(without := llama(), calibrate(without, config(batches[:-1], rotate=rotate)))
    assert report.kl == pytest.approx(kl(without, exact, batches[-1]), rel=1e-3) and report.output_error is None
    assert str(report).startswith(f"KL {report.kl:.2g} ") and not report.advice

    quantize_(with_all := llama(), calibrate(with_all, config(batches, rotate=rotate)))
    assert torch.equal(model(batches[0]).logits, with_all(batches[0]).logits)


def test_a_single_batch_is_split_by_sequences_if_it_can_be():
    ids, exact = tokens(1)[0], llama()
    quantize_(without := llama(), calibrate(without, Int8StaticConfig([ids[:3]])))
    assert quantize_(llama(), Int8StaticConfig([ids])).kl == pytest.approx(kl(without, exact, ids[3:]), rel=1e-3)
    unchecked = quantize_(llama(), Int8StaticConfig([ids[:1]]))
    assert unchecked.kl is None and "nothing to hold out" in str(unchecked).splitlines()[0]
    assert quantize_(llama(), Int8DynamicConfig()).kl is None
    only_pairs = nn.Sequential(nn.Linear(48, 8), nn.Unflatten(0, (2, 1)))
    assert quantize_(only_pairs, Int8StaticConfig(activations(1))).output_error is None


@pytest.mark.parametrize("count", [6, 7, 16, 33, 100])
@pytest.mark.parametrize("container", [list, iter])
def test_every_batch_calibrates_and_one_of_each_half_is_held_out(count, container):
    layer, seen = nn.Linear(1, 1), []
    layer.register_forward_pre_hook(lambda _, args: seen.append(int(args[0])))
    quantize_(layer, dynamic(container([torch.tensor([[float(index)]]) for index in range(count)])))
    first, second = seen[count : count + 2]
    assert sorted(seen[:count]) == list(range(count)) and seen[count - 2 : count] == [first, second]
    assert 0 < first < count / 2 <= second


@torch.no_grad()
def test_static_scales_from_one_short_sequence_are_nearly_as_good_as_from_ample_data():
    exact, ids, errors = family("qwen3_moe", num_experts=32, num_hidden_layers=1), tokens(seed=5)[0], []
    for batches in ([tokens(1, length=24)[0][:1]], tokens(1, length=256)):
        quantize_(model := copy.deepcopy(exact), calibrate(exact, Int8StaticConfig(batches)))
        errors.append(relative_error(model(ids).logits, exact(ids).logits))
    assert errors[0] < 2 * errors[1]


def test_a_model_without_logits_reports_its_output_error():
    batches, exact = activations(), mlp()
    report = quantize_(mlp(), Int8StaticConfig(batches))
    quantize_(without := mlp(), Int8StaticConfig(batches[:-1]))
    errors = (without(batches[-1]) - exact(batches[-1])).norm(dim=-1) / exact(batches[-1]).norm(dim=-1)
    assert report.kl is None and report.output_error == pytest.approx(errors.mean().item(), rel=1e-3)


class LongInputsOnly(nn.Sequential):
    def forward(self, x):
        return self[1](x) if len(x) > 2 else self[0](x)


def test_a_layer_that_only_the_last_batch_reaches_gets_scales():
    model = LongInputsOnly(nn.Linear(48, 8), nn.Linear(48, 8))
    report = quantize_(model, Int8StaticConfig([*activations(3), torch.randn(5, 48)], rotate=16))
    assert model[1].weight.is_static and 0 < report.output_error < 0.05


def with_a_massive_activation():
    """In the second block's MLP, one token is thousands of times as large as any other."""
    model = llama()
    model.lm_head.weight.data *= 2
    block = model.model.layers[1].mlp
    block.down_proj.register_forward_pre_hook(lambda _, args: args[0].index_fill(1, torch.tensor(0), 3e3))
    return model


def test_a_bad_result_warns_names_its_cause_and_gives_only_advice_that_holds():
    exact, ids = with_a_massive_activation(), tokens(seed=1)[0]
    with pytest.warns(UserWarning, match=r"large loss of accuracy.*most: model\.layers\.1\.mlp\.down_proj\."):
        report = quantize_(model := copy.deepcopy(exact), Int8StaticConfig(tokens()))
    assert len(report._held_out.remedies) == len(report.advice) - 1 == 2 and "rotate" not in str(report)
    for options, promised in report._held_out.remedies:
        quantize_(mended := copy.deepcopy(exact), Int8StaticConfig(tokens(), **options))
        assert promised / 2 < kl(mended, exact, ids) < min(2 * promised, kl(model, exact, ids) / 2)

    with warnings.catch_warnings(action="error", category=UserWarning), pytest.raises(UserWarning):
        quantize_(model := copy.deepcopy(exact), Int8StaticConfig(tokens()))
    assert torch.equal(model(ids).logits, exact(ids).logits)


@pytest.mark.parametrize("rotate", [False, True])
def test_calibration_makes_per_token_scales_more_accurate(rotate):
    torch.manual_seed(0)
    sizes = torch.ones(256).index_fill_(0, torch.tensor([3, 90, 200]), 100)
    exact, batches, unseen = nn.Linear(256, 64), list(torch.randn(4, 64, 256) * sizes), torch.randn(64, 256) * sizes
    exact.weight.data /= sizes
    errors = []
    for config in (
        dynamic(batches, rotate=rotate),
        dynamic(batches, rotate=rotate, smooth=False),
        dynamic(None, rotate=rotate),
    ):
        quantize_(layer := copy.deepcopy(exact), config)
        assert not layer.weight.is_static
        errors.append(relative_error(layer(unseen), exact(unseen)))
    assert errors[0] < 0.3 * errors[1] and errors[1] == errors[2]


@pytest.mark.parametrize("options", [{"smooth": 0.5}, {"kv_cache": True}, {"recalibrate": True}])
def test_options_that_need_batches_say_so(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.* needs batches"):
        Int8DynamicConfig(**options)


@pytest.mark.parametrize("config", [Int8StaticConfig, dynamic])
@pytest.mark.parametrize("rotate", [False, True])
def test_channels_that_calibration_never_saw_fire_are_not_magnified(config, rotate):
    torch.manual_seed(0)
    layer, batches, unseen = nn.Linear(512, 64), torch.randn(4, 64, 512).relu(), torch.randn(64, 512).relu()
    batches[..., torch.rand(512) < 0.6] = 0
    unseen *= 0.6
    expected = layer(unseen)
    quantize_(layer, config(list(batches), rotate=rotate))
    assert relative_error(layer(unseen), expected) < 0.05


@dataclasses.dataclass
class Prediction:
    values: torch.Tensor


class Wrapped(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.inner, self.call = mlp(), forward

    def forward(self, x):
        return self.call(self.inner, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda inner, x: inner(x + torch.randn_like(x)),
        lambda inner, x: inner(x.neg_()),
        lambda inner, x: Prediction(inner(x)),
        lambda inner, x: (inner(x), x.to_sparse()),
    ],
    ids=["random", "in place", "dataclass", "sparse"],
)
def test_an_unusual_forward_is_judged_by_its_rounding_alone(forward):
    assert 0 < quantize_(Wrapped(forward), dynamic(activations())).output_error < 0.05
