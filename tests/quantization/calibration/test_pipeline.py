import copy
import weakref

import pytest
import torch
from torch import nn

from qtensor import Int8MeasuredConfig, Int8StaticConfig, Int8Weight, calibrate, quantize_
from tests.optim.helpers import reloaded
from tests.tiny_models import activations, gpt2, llama, mlp, relative_error, tokens


class Masked(nn.Module):
    def __init__(self, flatten=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.flatten = nn.Linear(48, 8), flatten

    def forward(self, x, attention_mask=None):
        return self.layer(x.flatten(0, -2) if self.flatten else x)


def assert_same_scales(ours, theirs):
    for name in ("input_scale", "zero_point", "smoothing"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=1e-4, atol=0)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("rotate", [False, True])
def test_padding_sets_no_range_in_batches_of_any_form_from_a_generator(flatten, rotate):
    real = []

    def batches():
        for index, length in enumerate((5, 12, 9)):
            x, mask = torch.randn(3, length, 48), torch.arange(length) < torch.tensor([[length], [3], [0]])
            real.append(x[mask])
            x[~mask] = (1e4, torch.nan, -1e4)[index]
            yield (x, mask) if index else {"x": x, "attention_mask": mask.long()}
        real.append(torch.randn(7, 48))
        yield real[-1]

    padded, unpadded = Masked(flatten), Masked(flatten)
    quantize_(padded, Int8StaticConfig(batches(), rotate=rotate))
    quantize_(unpadded, Int8StaticConfig([torch.cat(real)], rotate=rotate))
    assert_same_scales(padded.layer.weight, unpadded.layer.weight)


def test_batches_are_not_kept():
    alive = []

    class Batches:
        def __iter__(self):
            for _ in range(30):
                alive.append(weakref.ref(batch := torch.randn(4, 48)))
                assert sum(reference() is not None for reference in alive) <= 4
                yield batch

    calibrate(mlp(), Int8StaticConfig(Batches(), rotate=True))
    assert len(alive) == 60


def test_calibration_leaves_modes_and_batch_norm_alone():
    model = nn.Sequential(nn.Linear(48, 12), nn.BatchNorm1d(12), nn.Dropout().eval())
    calibrate(model, Int8StaticConfig(activations()))
    assert [module.training for module in model] == [True, True, False] and not model[1].running_mean.any()


@pytest.mark.parametrize("options", [{}, {"smooth": False}, {"smooth": 0.8}, {"rotate": True}, {"dynamic_fraction": 1}])
@pytest.mark.parametrize("batch", [torch.zeros(4, 48), torch.eye(48)[:1], torch.full((4, 48), 1e-30)])
def test_zero_inputs_and_zero_weights_get_finite_positive_scales(options, batch):
    model = nn.Sequential(nn.Linear(48, 8, bias=False), nn.Linear(8, 8))
    model[0].weight.data[3] = model[0].weight.data[:, 5] = 0
    model[1].weight.data.zero_()
    expected = model(batch)
    quantize_(model, Int8StaticConfig([batch], **options))
    for layer in model:
        scales = [layer.weight.scale, layer.weight.smoothing, *[layer.weight.input_scale] * layer.weight.is_static]
        assert all((scale > 0).all() and scale.isfinite().all() for scale in scales)
    assert torch.equal(model(batch), expected)


def test_layers_that_share_an_input_share_its_scales_and_keep_their_own_weight_scales():
    model = llama()
    attention, block = model.model.layers[0].self_attn, model.model.layers[0].mlp
    attention.k_proj.weight.data *= 0.01
    attention.v_proj.weight.data *= 10
    floats = [copy.deepcopy(layer.weight) for layer in (attention.k_proj, attention.v_proj)]
    quantize_(model, Int8StaticConfig(tokens()))
    for first, other in [
        (attention.q_proj, attention.k_proj),
        (attention.q_proj, attention.v_proj),
        (block.gate_proj, block.up_proj),
    ]:
        assert_same_scales(first.weight, other.weight)
    assert relative_error(attention.k_proj.weight, floats[0]) < 0.03
    assert relative_error(attention.v_proj.weight, floats[1]) < 0.03


def error_with(**options):
    """The error on unseen input of a layer with three input channels that are 100 times as large as the rest."""
    torch.manual_seed(0)
    layer, sizes = nn.Linear(256, 128, bias=False), torch.ones(256).index_fill_(0, torch.tensor([3, 90, 200]), 100)
    layer.weight.data /= sizes.sqrt()
    batches, unseen = list(torch.randn(4, 64, 256) * sizes), 1.2 * torch.randn(256, 256) * sizes
    expected = layer(unseen)
    quantize_(layer, Int8StaticConfig(batches, **options))
    return relative_error(layer(unseen), expected)


def test_smoothing_beats_none_and_needs_no_search_for_a_strength():
    assert error_with() < 0.3 * error_with(smooth=False)
    assert error_with() < 1.1 * min(error_with(smooth=strength) for strength in (0.3, 0.5, 0.7, 0.9))


def test_rotation_spreads_large_channels():
    assert error_with(smooth=False, rotate=True) < 0.4 * error_with(smooth=False)


def test_a_one_sided_input_gets_all_the_codes_unless_it_must_be_symmetric():
    for symmetric, zero_point in [(False, -128), (True, 0)]:
        model = mlp()
        quantize_(model, Int8StaticConfig(activations(), symmetric=symmetric))
        assert model[2].weight.zero_point == zero_point


class Branches(nn.Module):
    """The third branch's input has one token that is far larger than the rest."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(48, 48) for _ in range(5))

    def forward(self, x):
        inputs = [x + index for index in range(5)]
        inputs[2][:, 0] *= 300
        return [branch(input) for branch, input in zip(self.branches, inputs, strict=True)]


@pytest.mark.parametrize(("fraction", "expected"), [(0.19, []), (0.2, [2]), (0.39, [2]), (1, [0, 1, 2, 3, 4])])
def test_dynamic_fraction_goes_to_the_most_sensitive_layers(fraction, expected):
    model = Branches()
    quantize_(model, Int8StaticConfig(activations(), dynamic_fraction=fraction))
    assert [index for index, branch in enumerate(model.branches) if not branch.weight.is_static] == expected


def through_a_file(measured, folder):
    measured.save(folder / "new" / "scales.safetensors")
    return Int8MeasuredConfig.load(folder / "new" / "scales.safetensors")


@pytest.mark.parametrize("stored", [through_a_file, lambda measured, _: reloaded(measured)])
def test_measured_scales_are_saved_and_give_the_same_model(tmp_path, stored):
    config = Int8StaticConfig(tokens(), dynamic_fraction=0.3, rotate=True, kv_cache=True, skip=["*0.mlp"])
    direct, later = llama(), llama()
    measured = calibrate(direct, config)
    assert not any(isinstance(parameter, Int8Weight) for parameter in direct.parameters())
    assert quantize_(later, stored(measured, tmp_path)).skipped == quantize_(direct, config).skipped
    assert torch.equal(later(tokens()[0]).logits, direct(tokens()[0]).logits)
    torch.testing.assert_close(later.state_dict(), direct.state_dict(), rtol=0, atol=0)


def test_scales_of_another_model_or_a_damaged_file_are_refused(tmp_path):
    measured = calibrate(mlp(), Int8StaticConfig(activations()))
    with pytest.raises(ValueError, match="scales for 0, but this model has no such layer"):
        quantize_(gpt2(), measured)
    with pytest.raises(ValueError, match="2 has 64 input features, but its scales were measured for 100"):
        quantize_(mlp(hidden=64), measured)
    measured.save(path := tmp_path / "scales.safetensors")
    whole = path.read_bytes()
    for damaged, message in [
        (whole[:-9], "cannot be read"),
        (whole.replace(b'version\\": 2', b'version\\": 7'), "format version 7"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            Int8MeasuredConfig.load(path)
