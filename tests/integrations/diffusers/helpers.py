"""Int8 denoisers, and what they are compared by."""

import torch

import qtensor
from tests.tiny_diffusers import denoiser


def int8(family="flux", config=None, **options):
    model = denoiser(family, **options)
    qtensor.quantize_(model, config or qtensor.Int8DynamicConfig())
    return model


def int8_names(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, qtensor.Int8Weight)}


def assert_same_weights(actual, expected):
    assert int8_names(actual) == int8_names(expected) != set()
    own = actual.state_dict()
    for key, tensor in expected.state_dict().items():
        assert own[key].dtype == tensor.dtype and torch.equal(own[key], tensor), key


def add_lora(model, name="default", **options):
    """An adapter that changes the output far more than int8 does."""
    from peft import LoraConfig

    torch.manual_seed(1)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False, **options), name)
    return model
