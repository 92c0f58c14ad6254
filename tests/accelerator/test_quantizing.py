"""Quantizing a model that is on an accelerator."""

import pytest
import torch

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, quantize_
from qtensor.cli import main
from tests.accelerator import transformers_choices
from tests.accelerator.helpers import BATCHES, error_of, load, logits_of, nbytes, one_block
from tests.accelerator.usage import measure
from tests.tiny_models import llama, relative_error

pytestmark = pytest.mark.usefixtures("reference_kernels")

PADDED = [{"input_ids": ids, "attention_mask": (torch.arange(8) > 1).long().expand_as(ids)} for ids in BATCHES]
RECIPES = {
    "random tokens": ("llama", Int8DynamicConfig(calibration="random", quantize_head=True)),
    "static": ("llama", Int8StaticConfig(PADDED, exportable=True, kv_cache=True, dynamic_fraction=0.3)),
    "transposed weights": ("gpt2", Int8StaticConfig(BATCHES, symmetric=True, rotate=True)),
    "experts": ("qwen3_moe", Int8StaticConfig(BATCHES, exportable=True)),  # which run as batched_mm for so few tokens
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_as_good_as_on_the_cpu_whatever_the_default_device(recipe):
    model_type, config = RECIPES[recipe]
    float_model, on_cpu, on_device = one_block(model_type), one_block(model_type), one_block(model_type).to("mock:1")
    quantize_(on_cpu, config)
    with torch.device("mock:0"):
        quantize_(on_device, config)
    assert {tensor.device for tensor in on_device.state_dict().values()} == {torch.device("mock:1")}
    assert nbytes(on_device) == nbytes(on_cpu)
    assert error_of(on_device, float_model) == pytest.approx(error_of(on_cpu, float_model), rel=0.25)


def test_the_default_recipe_leaves_the_weights_on_the_device():
    model = one_block().to("mock")
    with measure() as usage:
        quantize_(model, Int8DynamicConfig())
    assert usage.downloaded == 0 and usage.uploaded < nbytes(model) / 50


def test_measured_scales_serve_a_model_on_another_device():
    scales = qtensor.calibrate(one_block().to("mock:1"), Int8StaticConfig(BATCHES))
    on_cpu, on_device = one_block(), one_block().to("mock:0")
    quantize_(on_cpu, scales)
    quantize_(on_device, scales)
    assert relative_error(logits_of(on_device), logits_of(on_cpu)) < 1e-3


def test_smoothing_folds_beside_hub_kernels_and_a_training_model_keeps_those_for_training(tmp_path):
    if not pytest.importorskip("transformers.utils").is_kernels_available():
        pytest.skip("needs a version of kernels that this transformers takes")
    one_block().save_pretrained(tmp_path)
    model = load(tmp_path, device_map="mock", use_kernels=True).train()
    quantize_(model, Int8DynamicConfig(calibration=BATCHES, exportable=True))
    assert model.model.layers[0].self_attn.q_proj.weight.smoothing.ne(1).any()
    assert model.model.norm.forward.__func__ is transformers_choices.training_kernel


def test_the_command_runs_its_blocks_on_the_device(tmp_path):
    float_model = llama()
    float_model.save_pretrained(tmp_path / "float")
    with measure() as usage:
        assert main(["quantize", str(tmp_path / "float"), "-o", str(tmp_path / "int8"), "--device", "mock:1"]) == 0
    assert usage.uploaded >= nbytes(float_model.model.layers)
    model = qtensor.from_pretrained(tmp_path / "int8")
    assert isinstance(model.model.layers[1].mlp.up_proj.weight, Int8Weight) and error_of(model, float_model) < 0.03
