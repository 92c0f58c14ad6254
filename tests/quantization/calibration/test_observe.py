import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

from qtensor import Int8StaticConfig, calibrate, quantize_
from qtensor.quantization.calibration.observe import observe
from qtensor.quantization.calibration.runner import ModelRunner
from qtensor.quantization.calibration.statistics import InputStatistics
from qtensor.quantization.selection import select
from tests.tiny_models import activations, llama, relative_error, tokens


@pytest.fixture
def reductions():
    with mock.patch.object(InputStatistics, "of", wraps=InputStatistics.of) as spy:
        yield spy


def observed(model, batches):
    inputs = observe(ModelRunner(model, batches), select(model, (), False, None).layers).inputs
    return {tuple(layer.name for layer in layers): statistics for statistics, layers in inputs}


class TwoReaders(nn.Module):
    """The second layer reads `between(x)`, after the first has read `x`."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(48, 8), nn.Linear(48, 8), between

    def forward(self, x):
        x = x.clone()
        return self.first(x) + self.second(self.between(x))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(("rotate", "passes"), [(False, 1), (True, 2)])
def test_statistics_are_computed_once_per_input(reductions, mode, rotate, passes):
    model = llama()
    with mode():
        calibrate(model, Int8StaticConfig(tokens(3), rotate=rotate))
    assert reductions.call_count == passes * 3 * 2 * 4  # 3 batches and 2 blocks, whose 7 layers have 4 inputs


def test_readers_of_equal_copies_share_their_statistics(reductions):
    assert list(observed(TwoReaders(torch.clone), activations(3))) == [("first", "second")]
    assert reductions.call_count == 3


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("changed_batch", [0, 1, 2])
def test_readers_diverge_when_one_batch_is_changed_in_place_between_them(mode, changed_batch):
    batches, gains = activations(3), [100 if index == changed_batch else 1 for index in range(3)]
    remaining = iter(gains)
    with mode():
        inputs = observed(TwoReaders(lambda x: x.mul_(next(remaining))), batches)
    scaled = [batch * gain for batch, gain in zip(batches, gains, strict=True)]
    for name, seen in [("first", batches), ("second", scaled)]:
        torch.testing.assert_close(inputs[name,], InputStatistics.of(torch.cat(seen).flatten(0, 1)))


@pytest.mark.parametrize("options", [{}, {"rotate": 16, "dynamic_fraction": 0.3}])
def test_layers_whose_weight_is_read_without_a_call_stay_float_and_the_report_says_why(options):
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(vocab_size=128, hidden_size=32, num_hidden_layers=2, state_size=4)
    model, batches = transformers.MambaForCausalLM(config).eval(), tokens(2, length=8)
    expected = model(batches[0]).logits
    report = quantize_(model, Int8StaticConfig(batches, **options))
    uncalled = [name for name, reason in report.skipped.items() if "without calling it" in reason]
    assert uncalled == ["backbone.layers.0.mixer.dt_proj", "backbone.layers.1.mixer.dt_proj"]
    assert len(report.layers) == 6 and 0 < relative_error(model(batches[0]).logits, expected) < 0.05


def test_one_message_names_every_layer_that_no_batch_reaches():
    model = nn.Linear(48, 8)
    model.first, model.second = nn.Linear(4, 4), nn.Linear(4, 4)
    model.register_forward_pre_hook(lambda module, args: args[0].to(module.first.weight.dtype))
    with pytest.raises(ValueError, match=r"^first, second saw no input"):
        quantize_(model, Int8StaticConfig(activations()))
