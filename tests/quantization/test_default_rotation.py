import pytest
import torch
from transformers import ViTConfig, ViTModel

from qtensor import Int8DynamicConfig, quantize_
from tests.tiny_models import relative_error


@pytest.mark.parametrize(
    ("width", "options", "rotation"),
    [(256, {}, 256), (192, {}, 64), (96, {}, 128), (256, {"rotate": True}, 128), (256, {"exportable": True}, 1)],
)
def test_a_vision_model_takes_convrot_where_its_groups_are_large(width, options, rotation):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2, "num_hidden_layers": 1}
    model, images = ViTModel(ViTConfig(image_size=8, patch_size=4, **sizes)).eval(), torch.randn(2, 3, 8, 8)
    expected = model(images).last_hidden_state
    report = quantize_(model, Int8DynamicConfig(**options))
    assert {model.get_submodule(layer.name).weight.rotation for layer in report.layers} == {rotation}
    assert relative_error(model(images).last_hidden_state, expected) < 0.02
