"""What is done next with an int8 diffusers model: adapters, fused projections and compiling."""

import pytest
import torch

import qtensor
from qtensor.tensors.strict import strict_mode
from tests.integrations.diffusers.helpers import add_lora, int8, int8_names
from tests.tiny_diffusers import FAMILIES, denoise, denoiser, generate, inputs, pipeline
from tests.tiny_models import relative_error

diffusers = pytest.importorskip("diffusers")


def test_a_pipeline_loads_fuses_and_unfuses_a_lora(tmp_path):
    from peft import get_peft_model_state_dict

    floats, pipe = pipeline(), pipeline()
    floats.save_lora_weights(tmp_path / "lora", get_peft_model_state_dict(add_lora(denoiser())))
    qtensor.quantize_(pipe.transformer, qtensor.Int8DynamicConfig())
    names, base = int8_names(pipe.transformer), generate(pipe)
    for each in (floats, pipe):
        each.load_lora_weights(tmp_path / "lora")
    expected = generate(floats)
    effect = relative_error(base, expected)
    assert relative_error(generate(pipe), expected) < effect / 5
    pipe.fuse_lora()
    assert relative_error(generate(pipe), expected) < effect / 5
    pipe.unfuse_lora()
    pipe.unload_lora_weights()
    assert relative_error(generate(pipe), base) < effect / 20

    pipe.load_lora_weights(tmp_path / "lora")
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    pipe.save_pretrained(tmp_path / "fused")
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "fused")
    assert int8_names(loaded.transformer) == names and relative_error(generate(loaded), expected) < effect / 5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_lora_gets_the_float_models_gradients(family):
    def gradients(model):
        add_lora(model).enable_gradient_checkpointing()
        model.train()(**inputs(family))[0].square().mean().backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])

    assert relative_error(gradients(int8(family)), gradients(denoiser(family))) < 0.05


@pytest.mark.parametrize("family", ["flux", "sd3", "wan", "unet"])
@pytest.mark.parametrize("calibrated", [False, True])
def test_fused_projections_are_int8_and_give_the_same_output(family, calibrated):
    model = int8(family, qtensor.Int8DynamicConfig(calibration=[inputs(family, seed=1)] if calibrated else None))
    names, expected = int8_names(model), denoise(model, family)
    model.fuse_qkv_projections()
    fused = {name for name, _ in model.named_parameters() if name.endswith("kv.weight")}
    assert fused and int8_names(model) == names | fused
    with strict_mode():
        assert relative_error(denoise(model, family), expected) < 1e-5
    model.unfuse_qkv_projections()
    assert torch.equal(denoise(model, family), expected)


def test_an_adapter_for_fused_projections_fuses_those_of_a_loaded_model(tmp_path):
    floats, key = denoiser(), "transformer.transformer_blocks.0.attn.to_qkv"
    floats.save_pretrained(tmp_path)
    model = type(floats).from_pretrained(tmp_path, quantization_config=qtensor.QTensorConfig())
    lokr, base = {f"{key}.lokr_w1": torch.randn(8, 8), f"{key}.lokr_w2": torch.randn(24, 8)}, denoise(floats)
    for each in (floats, model):
        each.load_lora_adapter(dict(lokr))
    assert "transformer_blocks.0.attn.to_qkv.base_layer.weight" in int8_names(model)
    assert relative_error(denoise(model), denoise(floats)) < relative_error(base, denoise(floats)) / 5


def test_projections_that_are_partly_float_are_not_fused():
    model = int8(config=qtensor.Int8DynamicConfig(skip=["*.add_k_proj"]))
    expected = denoise(model)
    with pytest.raises(ValueError, match=r"add_k_proj.*cannot be fused"):
        model.fuse_qkv_projections()
    assert torch.equal(denoise(model), expected) and not hasattr(model.transformer_blocks[0].attn, "to_qkv")


def test_repeated_blocks_share_one_graph_of_int8_ops():
    graphs = []

    def record(graph, _):
        graphs.append(graph)
        return graph

    from torch._dynamo.backends.common import aot_autograd

    model = int8("wan")
    expected = denoise(model, "wan")
    model.compile_repeated_blocks(backend=aot_autograd(fw_compiler=record), fullgraph=True)
    assert relative_error(denoise(model, "wan"), expected) < 1e-3
    assert len(graphs) == 1 and "ops.qtensor" in graphs[0].code and "aten.addmm" not in graphs[0].code


def test_what_cannot_work_is_refused_before_anything_changes(tmp_path):
    model = int8("unet")
    expected = denoise(model, "unet")
    with pytest.raises(ValueError, match="layerwise casting"):
        model.enable_layerwise_casting()
    with pytest.raises(ValueError, match="int8 weights, which diffusers' tensor parallelism"):
        model.enable_parallelism(config=diffusers.TensorParallelConfig(tp_degree=2))
    with pytest.raises(ValueError, match="Leave out offload_to_disk_path"):
        model.enable_group_offload("cpu", offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    assert torch.equal(denoise(model, "unet"), expected) and not any(tmp_path.iterdir())

    model = denoiser()
    model.enable_group_offload("cpu", offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    with pytest.raises(ValueError, match="Quantize it first"):
        qtensor.quantize_(model, qtensor.Int8DynamicConfig())
