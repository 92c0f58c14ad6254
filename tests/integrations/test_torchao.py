import pytest
import torch

from qtensor import Int8DynamicConfig, Int8StaticConfig, calibrate, quantize_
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


def test_torchao_is_told_to_calibrate_first():
    config = Int8StaticConfig(activations())
    assert isinstance(config, torchao.core.config.AOBaseConfig)
    with pytest.raises(ValueError, match=r"qtensor\.calibrate"):
        torchao.quantize_(mlp(), config)
