import pytest
import torch

from qtensor import Int8StaticConfig, Int8Weight, quantize_
from qtensor.models.folds import find_folds
from qtensor.quantization.algorithms.folding import fold_smoothing, is_smoothed, with_inner, without_smoothing
from tests.tiny_models import FAMILIES, family, llama, relative_error, tokens

IDS = tokens()[0]


@torch.no_grad()
def float_logits(model, state):
    """Run a float model with the values that the state dict stands for."""
    model.load_state_dict(
        {key: value.dequantize() if isinstance(value, Int8Weight) else value for key, value in state.items()}
    )
    return model(IDS).logits


def smoothed_state(model, folds, exponents=(-2, 2)):
    """Quantize the readers of each fold but its routers, with random smoothing that the fold can take."""
    state, generator = {key: value.clone() for key, value in model.state_dict().items()}, torch.manual_seed(0)
    for fold in folds:
        experts = state[fold.producer].shape[:-2]
        factors = torch.empty(*experts, int(fold.channels.max()) + 1).uniform_(*exponents, generator=generator).exp2()
        for key, dim in fold.readers.items():
            if state[key].shape[-3 - dim] > 8:
                state[key] = Int8Weight.from_float(
                    state[key], smoothing=factors[..., fold.channels], transposed=dim == -2
                )
    return state


@pytest.mark.parametrize("name", [*FAMILIES, "llama4"])
def test_folding_alone_leaves_the_float_output_unchanged(name):
    model = family(name, tie_word_embeddings=False)
    state = smoothed_state(model, folds := find_folds(model))
    folded = fold_smoothing(state, folds, torch.float32)
    assert any(map(is_smoothed, state.values())) and not any(map(is_smoothed, folded.values()))
    assert relative_error(float_logits(model, folded), float_logits(model, state)) < 1e-4


def test_small_factors_survive_bf16_in_a_norm_that_adds_one():
    model, key = family("gemma3"), "model.layers.0.input_layernorm.weight"
    folds = [fold for fold in find_folds(model) if fold.producer == key]
    state = smoothed_state(model, folds, exponents=(-8, 0))
    folded = fold_smoothing(state, folds, torch.bfloat16)
    folded[key] = folded[key].bfloat16().float()
    assert not any(map(is_smoothed, folded.values()))
    naive = fold_smoothing(state, folds, torch.float32)
    naive[key], expected = naive[key].bfloat16().float(), float_logits(model, state)
    assert (
        relative_error(float_logits(model, folded), expected)
        < relative_error(float_logits(model, naive), expected) / 10
    )


def test_smoothing_that_readers_or_grouped_heads_do_not_share_stays_with_them():
    model = llama()
    state = smoothed_state(model, folds := find_folds(model))
    odd = {f"model.layers.0.self_attn.{name}_proj.weight" for name in "ko"}
    state |= {key: with_inner(state[key], smoothing=0.5 + torch.rand(96)) for key in odd}
    folded = fold_smoothing(state, folds, torch.float32)
    assert {key for key in folded if is_smoothed(folded[key])} == odd
    assert relative_error(float_logits(model, folded), float_logits(model, state)) < 1e-4


def test_static_layers_get_the_same_codes_after_folding():
    model = llama(attention_bias=True, mlp_bias=True)
    quantize_(model, Int8StaticConfig(tokens(), quantize_head=True))
    before = model(IDS).logits
    model.load_state_dict(fold_smoothing(model.state_dict(), find_folds(model), torch.float32), assign=True)
    assert not any(map(is_smoothed, model.parameters()))
    assert ((model(IDS).logits - before).norm(dim=-1) / before.norm(dim=-1)).median() < 1e-5


@pytest.mark.parametrize("shape", [(24, 32), (3, 24, 32)])
def test_removing_smoothing_rounds_the_same_values_again(shape):
    torch.manual_seed(0)
    weight = Int8Weight.from_float(torch.randn(shape), smoothing=0.1 + torch.rand(32), input_scale=0.1)
    plain = without_smoothing(weight)
    assert not is_smoothed(plain) and not plain.is_static
    assert ((plain.dequantize() - weight.dequantize()).abs() <= plain.scale[..., None] * 0.501).all()
