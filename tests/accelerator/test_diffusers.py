"""Int8 diffusers models that move between the host and a device."""

import pytest
import torch

import qtensor
from tests.accelerator.usage import measure
from tests.integrations.diffusers.helpers import add_lora, int8, int8_names
from tests.tiny_diffusers import denoise, denoiser, generate, pipeline
from tests.tiny_models import relative_error

diffusers = pytest.importorskip("diffusers")

DEVICE = "mock:0"
BLOCKS = {"offload_type": "block_level", "num_blocks_per_group": 1}
GROUPS = {
    "blocks": BLOCKS,
    "leaves": {"offload_type": "leaf_level"},
    "copies": BLOCKS | {"low_cpu_mem_usage": True},
    "stream": {"offload_type": "leaf_level", "use_stream": True, "record_stream": True},
}


def int8_pipeline():
    pipe = pipeline()
    for model in (pipe.transformer, pipe.text_encoder, pipe.text_encoder_2):
        qtensor.quantize_(model, qtensor.Int8DynamicConfig())
    return pipe


@pytest.fixture(scope="module")
def image():
    return generate(int8_pipeline().to(DEVICE), steps=1).cpu()


@pytest.fixture(scope="module")
def prediction():
    return denoise(int8().to(DEVICE), device=DEVICE).cpu()


@pytest.mark.parametrize("kind", ["model", "sequential", "group"])
def test_an_offloaded_pipeline_gives_the_resident_ones_image_and_is_saved(kind, image, tmp_path):
    pipe = int8_pipeline()
    names = int8_names(pipe.transformer)
    if kind == "group":
        pipe.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level")
    else:
        getattr(pipe, f"enable_{kind}_cpu_offload")(device=DEVICE)
    for _ in range(2):
        assert torch.equal(generate(pipe, steps=1).cpu(), image)
    assert int8_names(pipe.transformer) == names
    assert DEVICE not in {str(pipe.transformer.get_parameter(name).codes.device) for name in names}
    pipe.transformer.save_pretrained(tmp_path)
    assert torch.equal(denoise(diffusers.FluxTransformer2DModel.from_pretrained(tmp_path)), denoise(int8()))


@pytest.mark.parametrize("options", GROUPS.values(), ids=GROUPS)
def test_group_offloading_moves_int8_bytes_and_keeps_parameters(options, prediction):
    model = int8()
    model.enable_group_offload(torch.device(DEVICE), **options)
    denoise(model, device=DEVICE)
    with measure() as usage:
        output = denoise(model, device=DEVICE)
    assert torch.equal(output.cpu(), prediction) and usage.uploaded < 1.05 * model.get_memory_footprint()
    assert all(isinstance(each, torch.nn.Parameter) and each.is_cpu for each in model.parameters())


def test_a_lora_is_fused_and_unfused_under_group_offloading():
    def outputs(model):
        for step in (model.fuse_lora, model.unfuse_lora):
            step()
            yield denoise(model, device=DEVICE)

    model = add_lora(int8())
    model.enable_group_offload(torch.device(DEVICE), **GROUPS["copies"])
    assert all(map(torch.equal, outputs(model), outputs(add_lora(int8()).to(DEVICE))))


@pytest.mark.parametrize("kind", ["group", "model"])
def test_compiled_blocks_are_offloaded(kind):
    from accelerate import cpu_offload_with_hook

    expected, model = denoise(int8("wan").to(DEVICE), "wan", device=DEVICE), int8("wan")
    if kind == "group":
        model.enable_group_offload(torch.device(DEVICE), **BLOCKS)
    else:
        hook = cpu_offload_with_hook(model, DEVICE)[1]
    model.compile_repeated_blocks(backend="aot_eager")
    for _ in range(2):
        assert relative_error(denoise(model, "wan", device=DEVICE), expected) < 1e-3
        if kind == "model":
            hook.offload()
        assert all(each.is_cpu for each in model.parameters())


@pytest.mark.parametrize("saved", [denoiser, int8])
def test_a_model_loads_straight_to_the_device(saved, tmp_path):
    saved().save_pretrained(tmp_path)
    options = {"quantization_config": qtensor.QTensorConfig()} if saved is denoiser else {}
    with measure() as usage:
        model = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path, device_map=DEVICE, **options)
    assert usage.peak_memory < 0.75 * denoiser().get_memory_footprint()
    assert relative_error(denoise(model, device=DEVICE).cpu(), denoise(int8())) < 2e-3


def test_a_saved_pipeline_is_balanced_by_its_int8_sizes(image, tmp_path):
    pipe = int8_pipeline()
    pipe.save_pretrained(tmp_path)
    size = sum(each.get_memory_footprint() for each in pipe.components.values() if isinstance(each, torch.nn.Module))
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path, device_map="balanced", max_memory={0: int(1.1 * size)})
    assert set(pipe.hf_device_map.values()) == {0}
    assert relative_error(generate(pipe, steps=1).cpu(), image) < 1e-3
