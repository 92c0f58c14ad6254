import copy
import warnings

import pytest
import torch
from torch import nn

from qtensor import AdamW8bit, Int8DynamicConfig, Int8StaticConfig, Int8Weight, quantize_
from tests.tiny_models import activations, gpt2, llama, mlp, relative_error, tokens


def int8_names(model):
    return {name for name, module in model.named_modules() if isinstance(getattr(module, "weight", None), Int8Weight)}


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize(
    "options",
    [None, {}, {"symmetric": True}, {"smooth": 0.5}, {"rotate": True}, {"dynamic_fraction": 0.5, "rotate": 16}],
)
def test_a_quantized_transformer_follows_the_float_one_and_generates(make, options):
    model, ids = make(), tokens(seed=1)[0]
    expected = model(ids).logits
    report = quantize_(model, Int8DynamicConfig() if options is None else Int8StaticConfig(tokens(), **options))
    assert 0 < relative_error(model(ids).logits, expected) < 0.07
    assert {layer.name for layer in report.layers} == int8_names(model) and len(report.layers) in (8, 14)
    assert list(report.skipped) == ["lm_head"] and report.bytes_after < 0.3 * report.bytes_before
    assert model.generate(ids[:1], max_new_tokens=3, min_new_tokens=3, pad_token_id=0).shape == (1, 35)


def test_a_tied_head_stays_float_or_is_quantized_with_its_embedding():
    for quantize_head in (False, True):
        model, ids = gpt2(), tokens(seed=1)[0]
        expected = model(ids).logits
        report = quantize_(model, Int8StaticConfig(tokens(), quantize_head=quantize_head))
        assert model.lm_head.weight is model.transformer.wte.weight
        assert isinstance(model.lm_head.weight, Int8Weight) == quantize_head
        assert ("Skipped lm_head: the output head" in str(report)) != quantize_head
        assert relative_error(model(ids).logits, expected) < 0.05


def test_layers_that_share_a_weight_still_do_and_both_inputs_fit():
    model = nn.Sequential(nn.Linear(48, 48), nn.Linear(48, 48))
    model[1].weight = model[0].weight
    model[0].weight.data *= 10
    expected = model(activations()[0])
    quantize_(model, Int8StaticConfig(activations()))
    assert model[1].weight is model[0].weight and relative_error(model(activations()[0]), expected) < 0.1


def test_a_bare_linear_layer_and_a_sequential_have_no_head():
    for model in (nn.Linear(48, 8), mlp()):
        assert not quantize_(model, Int8StaticConfig(activations())).skipped and int8_names(model)


def test_skip_and_filter_fn_leave_layers_float_with_reasons():
    model = llama()
    config = Int8StaticConfig(tokens(), skip=["model.layers.0", "*.down_proj"])
    report = quantize_(model, config, lambda module, name: "attn" not in name)
    assert int8_names(model) == {"model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"}
    assert report.skipped["model.layers.0.mlp.up_proj"] == "matches skip='model.layers.0'"
    assert report.skipped["model.layers.1.self_attn.q_proj"] == "left out by filter_fn"


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"skip='down_proj' matches no module.*'\*down_proj\*'"):
        quantize_(llama(), Int8DynamicConfig(skip="down_proj"))


def test_layers_that_cannot_be_quantized_are_reported():
    model = nn.ModuleDict({"wide": nn.Linear(70_000, 1), "fp64": nn.Linear(4, 4).double()})
    model["normed"] = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    skipped = quantize_(model, Int8DynamicConfig()).skipped
    assert "overflow" in skipped["wide"] and "float64" in skipped["fp64"] and "computed" in skipped["normed"]


def test_torchs_own_transformer_is_quantized_around_its_attention():
    layer = nn.TransformerEncoderLayer(48, 4, 96, batch_first=True)
    model, padding = nn.TransformerEncoder(layer, 2).eval(), torch.arange(12) >= torch.tensor([[12], [7]])
    batches = [{"src": x, "src_key_padding_mask": padding} for x in activations()]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        expected = model(**batches[0])[~padding]
        report = quantize_(model, Int8StaticConfig(batches))
        assert 0 < relative_error(model(**batches[0])[~padding], expected) < 0.03
    assert "MultiheadAttention" in report.skipped["layers.0.self_attn.out_proj"]


def test_quantizing_twice_changes_nothing():
    model = mlp()
    quantize_(model, Int8StaticConfig(activations()))
    weight = model[0].weight
    report = quantize_(model, Int8StaticConfig(activations(seed=1)))
    assert model[0].weight is weight and set(report.skipped.values()) == {"already quantized"}


class FailsWhenQuantized(nn.Linear):
    def forward(self, input):
        if isinstance(self.weight, Int8Weight):
            raise KeyboardInterrupt
        return super().forward(input)


def unreached():
    model = nn.Sequential(nn.Linear(48, 8))
    model[0].spare = nn.Linear(4, 4)
    return model


def nan_weight():
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("make", "batches", "error", "message"),
    [
        (unreached, activations(), ValueError, "0.spare saw no input"),
        (mlp, [*activations(), torch.full((2, 48), torch.nan)], ValueError, "^0 was given inf or NaN"),
        (nan_weight, activations(), ValueError, "^2 has inf or NaN in its weight"),
        (mlp, iter([]), ValueError, "generator"),
        (mlp, ["some text"], TypeError, "tokenized"),
        (mlp, [*activations(), torch.ones(2, 5)], ValueError, "^0 takes 48 input features"),
        (lambda: nn.Sequential(nn.Linear(48, 8), FailsWhenQuantized(8, 8)), activations(), KeyboardInterrupt, None),
    ],
)
def test_after_a_failure_the_model_is_unchanged(make, batches, error, message):
    model = make()
    parameters, values = list(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        quantize_(model, Int8StaticConfig(batches))
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0, equal_nan=True)
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    "options", [{"smooth": 2}, {"dynamic_fraction": -1}, {"rotate": 48}, {"skip": [3]}, {"calibration": torch.ones(2)}]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Int8StaticConfig(**{"calibration": []} | options)


def test_lora_adapters_from_peft_train_on_a_frozen_int8_model():
    peft = pytest.importorskip("peft")
    model, ids = llama(), tokens()[0]
    quantize_(model, Int8StaticConfig(tokens()))
    codes = model.model.layers[0].self_attn.q_proj.weight.codes.clone()
    model = peft.get_peft_model(model, peft.LoraConfig(r=48, target_modules=["q_proj", "down_proj"]))
    optimizer, losses = AdamW8bit(model.parameters(), lr=1e-2), []
    for _ in range(12):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.85 * losses[0]
    assert torch.equal(model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.weight.codes, codes)


def test_an_in_place_op_may_follow_a_layer_in_training():
    model = nn.Sequential(nn.Linear(48, 8), nn.ReLU(inplace=True))
    quantize_(model, Int8DynamicConfig())
    output = model(activations()[0])
    output.sum().backward()
    assert torch.equal(model[0].bias.grad, (output > 0).sum((0, 1)).float())


def test_a_model_quantized_under_inference_mode_loads_a_state_dict_outside_it():
    model, other = mlp(), mlp(seed=1)
    with torch.inference_mode():
        quantize_(model, Int8StaticConfig(activations()))
    quantize_(other, Int8StaticConfig(activations()))
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(activations()[0]), other(activations()[0]))
