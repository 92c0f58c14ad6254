import pytest
import torch
from torch import nn

from qtensor.formats.engines.config_view import DecoderSpec
from qtensor.models.module_view import unwrap
from tests.tiny_models import family, llama, mlp


@pytest.mark.parametrize("kind", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_layers_match_the_transformers_model(kind):
    model = llama(kind, attention_bias=True, mlp_bias=True)
    layers = list(DecoderSpec(model.config.to_dict(), "The config").layers())
    shapes = {f"{layer.name}.weight": layer.shape for layer in layers}
    shapes |= {f"{layer.name}.bias": layer.shape[:1] for layer in layers if layer.has_bias}
    assert shapes == {key: tensor.shape for key, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen3_moe", {"moe_intermediate_size": "64"}, "moe_intermediate_size='64', which is not a positive integer"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers=1, which is not a list"),
        ("qwen3_vl", {"vision_config": None}, "has no vision_config"),
        ("qwen3_moe", {"architectures": ["Qwen3MoeForSequenceClassification"]}, "ForSequenceClassification"),
    ],
)
def test_unusable_config_is_refused_by_name(model_type, changes, message):
    with pytest.raises(ValueError, match=message):
        list(DecoderSpec(family(model_type).config.to_dict() | changes, "The config").modules())


def test_unwrap_strips_a_users_own_wrapper_only_on_request():
    model = mlp()
    own_wrapper = nn.ModuleDict({"module": model})
    wrapped = torch.compile(nn.DataParallel(own_wrapper))
    assert unwrap(wrapped) is own_wrapper and unwrap(wrapped, any_wrapper=True) is model
