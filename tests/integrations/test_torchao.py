import pytest
import torch
from torch import nn

from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, calibrate, quantize_
from tests.tiny_models import activations, gpt2, llama, mlp, tokens

torchao = pytest.importorskip("torchao")


@pytest.mark.parametrize(("make", "options"), [(llama, {"kv_cache": True}), (gpt2, {"quantize_head": True})])
def test_torchao_applies_measured_scales_with_the_same_result(make, options):
    ours, theirs = make(), make()
    measured = calibrate(ours, Int8StaticConfig(tokens(), **options))
    quantize_(ours, measured)
    torchao.quantize_(theirs, measured, filter_fn=None)
    assert torch.equal(theirs(tokens()[0]).logits, ours(tokens()[0]).logits)
    assert theirs.state_dict().keys() == ours.state_dict().keys()
    assert len(list(theirs.parameters())) == len(list(ours.parameters()))


def test_torchao_applies_the_dynamic_config():
    ours, theirs = mlp(), mlp()
    quantize_(ours, Int8DynamicConfig())
    torchao.quantize_(theirs, Int8DynamicConfig())
    assert torch.equal(theirs(activations()[0]), ours(activations()[0]))


def test_torchao_applies_a_subclass_of_a_config():
    class Rotated(Int8DynamicConfig):
        pass

    ours, theirs = mlp(), mlp()
    quantize_(ours, Int8DynamicConfig(rotate=16))
    torchao.quantize_(theirs, Rotated(rotate=16))
    assert torch.equal(theirs(activations()[0]), ours(activations()[0]))


def test_torchao_applies_an_exportable_config_without_smoothing():
    ours, theirs = mlp(), mlp()
    quantize_(ours, Int8DynamicConfig(rotate=False))
    with pytest.warns(UserWarning, match="does not smooth"):
        torchao.quantize_(theirs, Int8DynamicConfig(exportable=True))
    assert torch.equal(theirs(activations()[0]), ours(activations()[0]))
    with pytest.raises(ValueError, match="whole model"):
        torchao.quantize_(mlp(), Int8DynamicConfig(exportable=True, calibration="random"))


def test_torchao_is_told_to_calibrate_first():
    config = Int8StaticConfig(activations())
    assert isinstance(config, torchao.core.config.AOBaseConfig)
    with pytest.raises(ValueError, match=r"qtensor\.calibrate"):
        torchao.quantize_(mlp(), config)


def test_a_config_survives_torchaos_json():
    config = Int8DynamicConfig(skip="*.down_proj", rotate=64)
    assert torchao.core.config.config_from_dict(torchao.core.config.config_to_dict(config)) == config


def dynamic(model, **options):
    torchao.quantize_(model, Int8DynamicConfig(**options))


def measured(model, seed):
    torchao.quantize_(model, calibrate(model, Int8StaticConfig(activations(seed=seed))), filter_fn=None)


@pytest.mark.parametrize(
    ("first", "change", "second"),
    [
        (dynamic, None, lambda model: dynamic(model, rotate=True)),
        (lambda model: measured(model, 0), None, lambda model: measured(model, 1)),
        (lambda model: measured(model, 0), None, dynamic),
        (dynamic, lambda weight, result: weight.detach().mul_(2), dynamic),
        (dynamic, lambda weight, result: weight.data.neg_(), dynamic),
        (dynamic, lambda weight, result: setattr(weight, "data", weight.data.flip(0)), dynamic),
        (dynamic, lambda weight, result: result.codes.zero_(), dynamic),
        (dynamic, lambda weight, result: result.requires_grad_(), dynamic),
    ],
    ids=["config", "scales", "static", "in place", "through data", "new data", "result changed", "result unfrozen"],
)
def test_quantizing_a_restored_float_weight_gives_a_fresh_result_that_stays_tied(first, change, second):
    def tied_model(weight):
        model = nn.Sequential(nn.Linear(48, 48, bias=False), nn.Linear(48, 48, bias=False))
        model[0].weight = model[1].weight = weight
        return model

    weight = nn.Linear(48, 48).weight
    first(earlier := tied_model(weight))
    if change:
        change(weight, earlier[0].weight)
    second(again := tied_model(weight))
    second(fresh := tied_model(nn.Parameter(weight.detach().clone())))
    assert again[0].weight is again[1].weight and not again[0].weight.requires_grad
    assert torch.equal(again(activations()[0]), fresh(activations()[0]))


def test_weights_on_the_meta_device_stay_tied():
    model = nn.Sequential(nn.Linear(8, 8, device="meta"), nn.Linear(8, 8, device="meta"))
    model[1].weight = model[0].weight
    dynamic(model)
    assert model[1].weight is model[0].weight and isinstance(model[0].weight, Int8Weight)
