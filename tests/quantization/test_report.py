import pytest
import torch
from torch import nn

from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, quantize_
from tests.tiny_models import activations, family, mlp


def test_errors_are_those_of_the_layers_and_the_largest_comes_first():
    model, x = nn.Sequential(nn.Linear(48, 48, bias=False), nn.Linear(48, 48, bias=False)), activations()[0]
    model[0].weight.data[7] *= 1000
    model[1].weight.data[:, 7] = 0
    expected = model[0](x)
    report = quantize_(model, Int8StaticConfig([x], smooth=False))
    error = ((model[0](x) - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()
    assert [layer.name for layer in report.layers] == ["1", "0"]
    assert report.layers[1].error == pytest.approx(error, rel=1e-3)
    assert "smooth=True" in str(report) and "skip=['1']" in str(report)


def test_clipped_values_are_counted_on_other_batches():
    layer = nn.Linear(48, 8)
    report = quantize_(layer, Int8StaticConfig(activations()))
    assert report.layers[0].clipped == 0 and not report.advice
    unseen = torch.zeros(10, 48).index_fill_(1, torch.tensor([1, 2, 3]), 1e4)
    counted = report.count_clipped(layer, [unseen, -unseen])
    assert (counted.layers[0].clipped, counted.layers[0].values) == (60, 960)
    assert "calibrate on more" in str(counted)


def test_the_plot_has_a_bar_for_each_layer_and_keeps_names_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    model = nn.Sequential()
    model.add_module(r"$\bad$", mlp())
    report = quantize_(model, Int8StaticConfig(activations()))
    figure = report.plot(tmp_path / "report.png")
    assert [bar.get_width() for bar in figure.axes[0].patches] == [100 * layer.error for layer in report.layers[::-1]]
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_every_parameter_is_accounted_for():
    model = family("qwen3_moe")
    report = quantize_(model, Int8DynamicConfig(skip="*.1.mlp.experts.down_proj"))
    floats = {name: each.numel() for name, each in model.named_parameters() if not isinstance(each, Int8Weight)}
    assert {name: tensor.numel for name, tensor in report.float_tensors.items()} == floats
    assert report.int8_fraction == pytest.approx(1 - sum(floats.values()) / model.num_parameters())
    assert next(iter(report.float_tensors)) == "model.layers.1.mlp.experts.down_proj"
    for name, reason in [
        ("model.layers.1.mlp.experts.down_proj", "matches skip="),
        ("model.embed_tokens.weight", "an embedding"),
        ("lm_head", "the output head"),
        ("model.layers.0.mlp.gate.weight", "a router"),
    ]:
        assert any(name in line and reason in line and "% of the" in line for line in str(report).splitlines())
