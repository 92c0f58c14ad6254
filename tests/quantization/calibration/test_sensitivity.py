import contextlib

import pytest
import torch

from qtensor import Int8StaticConfig, calibrate, quantize_
from qtensor.quantization.calibration.runner import Batch, ModelRunner
from qtensor.quantization.calibration.sensitivity import output_costs
from qtensor.quantization.selection import select
from tests.quantization.calibration.test_held_out import kl
from tests.quantization.calibration.test_pipeline import Branches
from tests.tiny_models import activations, family, llama, tokens


def test_costs_are_the_kl_of_quantizing_each_layer_alone():
    exact, ids = family("mixtral", num_hidden_layers=1, num_experts_per_tok=4), tokens()[0]
    measured, layers = calibrate(exact, Int8StaticConfig(tokens())), select(exact, (), False, None).layers
    (costs,) = output_costs(ModelRunner(exact, []), [Batch((ids,), {})], layers, [measured._layers])
    for layer in layers:
        model = family("mixtral", num_hidden_layers=1, num_experts_per_tok=4)
        weight = measured._layers[layer.name].quantize(layer.name, layer.weight, layer.transposed)
        setattr(model.get_submodule(layer.keys[0].rpartition(".")[0]), layer.attribute, weight)
        directions, halved = 4, 2  # KL is half of the quadratic form
        assert costs[layer.name] / (directions * halved * ids.numel()) == pytest.approx(kl(model, exact, ids), rel=0.5)


def test_the_number_of_passes_does_not_grow_with_the_depth():
    passes = []
    for depth in (1, 4):
        model = llama(num_hidden_layers=depth)
        model.register_forward_pre_hook(lambda *_, depth=depth: passes.append(depth))
        calibrate(model, Int8StaticConfig(tokens(2), dynamic_fraction=0.3))
    assert passes == [1] * 3 + [4] * 3


@pytest.mark.parametrize("building", [contextlib.nullcontext, torch.inference_mode])
def test_sensitive_layers_are_found_in_inference_mode_and_leave_no_gradients(building):
    with building():
        model = Branches().requires_grad_(building is contextlib.nullcontext)
    with torch.inference_mode():
        quantize_(model, Int8StaticConfig(activations(), dynamic_fraction=0.2))
    assert [branch.weight.is_static for branch in model.branches] == [True, True, False, True, True]
    assert all(parameter.grad is None for parameter in model.parameters())
