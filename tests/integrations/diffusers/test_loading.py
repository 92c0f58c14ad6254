"""`QTensorConfig` in diffusers' own calls."""

import io
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, QTensorConfig
from tests.integrations.diffusers.helpers import assert_same_weights, int8, int8_names
from tests.tiny_diffusers import FAMILIES, denoise, denoiser, generate, inputs, pipeline
from tests.tiny_models import relative_error

diffusers = pytest.importorskip("diffusers")


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    pipeline().save_pretrained(folder)
    return folder


def load(folder, config=None, **options):
    given = QTensorConfig(config)
    return diffusers.AutoModel.from_pretrained(
        str(folder), subfolder="transformer", quantization_config=given, **options
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_loads_as_quantize_makes_it_and_round_trips(family, tmp_path):
    original = denoiser(family)
    original.save_pretrained(tmp_path / "float", max_shard_size="300KB")
    model = type(original).from_pretrained(tmp_path / "float", quantization_config=QTensorConfig())
    assert_same_weights(model, int8(family))
    assert 0 < relative_error(denoise(model, family), denoise(original, family)) < 0.02
    assert model.is_quantized and not any(model.get_parameter(name).requires_grad for name in int8_names(model))

    model.save_pretrained(tmp_path / "int8", max_shard_size="200KB")
    loaded, info = type(original).from_pretrained(tmp_path / "int8", output_loading_info=True)
    assert_same_weights(loaded, model)
    assert torch.equal(denoise(loaded, family), denoise(model, family)) and not any(info.values())
    assert loaded.get_memory_footprint() == sum(each.nbytes for each in [*model.parameters(), *model.buffers()])


def test_no_float_weight_of_an_int8_layer_is_ever_in_the_model(floats):
    placed = []
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(lambda *call: placed.append(call))
    try:
        model = load(floats)
    finally:
        hook.remove()
    layer = model.transformer_blocks[0].attn.to_q
    _, loaded = (value for module, name, value in placed if module is layer and name == "weight")  # after __init__'s
    assert isinstance(loaded, Int8Weight)


def test_the_layers_outside_the_blocks_stay_float_since_they_cause_most_of_the_error():
    default, everything = int8(), int8(config=Int8DynamicConfig(quantize_head=True))
    added = {name.partition(".")[0] for name in int8_names(everything) - int8_names(default)}
    assert added == {"time_text_embed", "context_embedder", "x_embedder", "norm_out", "proj_out"}
    expected = denoise(denoiser())
    assert relative_error(denoise(default), expected) < relative_error(denoise(everything), expected) / 2


def test_what_a_model_keeps_in_fp32_stays_so(tmp_path):
    kind, half = diffusers.WanTransformer3DModel, {"dtype": torch.bfloat16}
    denoiser("wan").save_pretrained(tmp_path)
    expected = kind.from_pretrained(tmp_path, **half)
    config = QTensorConfig(Int8DynamicConfig(quantize_head=True))
    kind.from_pretrained(tmp_path, quantization_config=config, **half).save_pretrained(tmp_path)
    model = kind.from_pretrained(tmp_path, **half)
    assert [each.dtype for each in model.parameters()] == [each.dtype for each in expected.parameters()]
    kept = {name for name, each in expected.named_parameters() if each.dtype == torch.float32}
    assert "condition_embedder.time_embedder.linear_1.weight" in kept and kept.isdisjoint(int8_names(model))
    assert all(torch.equal(model.get_parameter(name), expected.get_parameter(name)) for name in kept)
    outputs = (denoise(each, "wan", dtype=torch.bfloat16) for each in (model, expected))
    assert relative_error(*outputs) < 0.03


@pytest.mark.parametrize("measured", [False, True])
def test_a_config_with_batches_or_with_scales_gives_what_quantize_does(floats, measured):
    config = Int8StaticConfig([inputs(seed=seed) for seed in range(2)])
    config = qtensor.calibrate(denoiser(), config) if measured else config
    assert_same_weights(load(floats, config), int8(config=config))


def test_a_device_map_is_planned_with_int8_sizes_and_the_disk_is_refused(floats):
    size = int8().get_memory_footprint()
    assert set(load(floats, device_map="auto", max_memory={"cpu": 2 * size}).hf_device_map.values()) == {"cpu"}
    with pytest.raises(NotImplementedError, match="on 'disk'"):
        load(floats, device_map="auto", max_memory={"cpu": size // 2})


def test_a_bare_config_and_another_shape_are_refused(floats):
    with pytest.raises(TypeError, match="no bare Int8DynamicConfig"):
        diffusers.AutoModel.from_pretrained(floats / "transformer", quantization_config=Int8DynamicConfig())
    with pytest.raises(ValueError, match="expected shape"):
        load(floats, attention_head_dim=8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_a_single_file_is_quantized_unless_it_has_scales(floats, tmp_path, dtype):
    expected, path = denoiser().to(dtype), str(tmp_path / "flux.safetensors")
    state, options = expected.state_dict(), {"config": str(floats / "transformer")}
    save_file(state, path)
    qtensor.quantize_(expected.float(), Int8DynamicConfig())
    model = type(expected).from_single_file(path, quantization_config=QTensorConfig(), **options)
    assert_same_weights(model, expected)
    with pytest.raises(ValueError, match="quantized already"):
        scaled = state | {"proj_out.weight_scale": torch.ones(1)}
        type(expected).from_single_file(scaled, quantization_config=QTensorConfig(), **options)


NAMES = ["transformer", "text_encoder", "text_encoder_2"]


@pytest.mark.parametrize(
    "options",
    [
        {"quant_mapping": {name: QTensorConfig() for name in NAMES}},
        {"quant_backend": "qtensor"},
        {"quant_backend": "qtensor", "quant_kwargs": {"config": Int8DynamicConfig()}, "components_to_quantize": NAMES},
    ],
    ids=["mapping", "backend", "options"],
)
def test_a_pipeline_is_quantized_with_its_text_encoders(floats, options):
    config = diffusers.PipelineQuantizationConfig(**options)
    pipe, expected = diffusers.DiffusionPipeline.from_pretrained(floats, quantization_config=config), pipeline()
    assert relative_error(generate(pipe), generate(expected)) < 0.02
    for name in NAMES:
        qtensor.quantize_(expected.components[name], Int8DynamicConfig())
        assert_same_weights(pipe.components[name], expected.components[name])
    assert not int8_names(pipe.vae)


def test_a_vae_that_is_asked_for_is_quantized(floats):
    config = diffusers.PipelineQuantizationConfig(quant_backend="qtensor", components_to_quantize="vae")
    assert int8_names(diffusers.DiffusionPipeline.from_pretrained(floats, quantization_config=config).vae)


def test_a_pattern_that_fits_only_another_part_of_the_pipeline_names_this_one(floats):
    options = {"config": Int8DynamicConfig(skip="*.ff.*")}
    config = diffusers.PipelineQuantizationConfig("qtensor", options, ["transformer", "text_encoder"])
    with pytest.raises(ValueError, match=r"no module of this CLIPTextModel.*leave it out"):
        diffusers.DiffusionPipeline.from_pretrained(floats, quantization_config=config)


def test_a_loaded_model_is_cast_pickled_and_dequantized(floats, tmp_path):
    model = load(floats)
    expected = denoise(model)
    torch.save(model, file := io.BytesIO())
    copied = torch.load(io.BytesIO(file.getvalue()), weights_only=False).to(torch.bfloat16)
    assert int8_names(copied) == int8_names(model) and copied.is_quantized
    assert relative_error(denoise(copied, dtype=torch.bfloat16), expected) < 0.1
    assert relative_error(denoise(copied.half().float()), expected) < 0.1

    model.dequantize().save_pretrained(tmp_path)
    assert "qtensor" not in (tmp_path / "config.json").read_text().replace(str(floats), "")
    plain = type(model).from_pretrained(tmp_path)
    assert not int8_names(plain) and relative_error(denoise(plain), expected) < 0.01


def test_diffusers_may_be_imported_first_and_needs_no_transformers(floats, pytestconfig):
    """In the other tests qtensor is first."""
    program = """
import sys
sys.modules.update(transformers=None, peft=None, torchao=None)
from diffusers import FluxTransformer2DModel
import qtensor
model = FluxTransformer2DModel.from_pretrained(sys.argv[1], quantization_config=qtensor.QTensorConfig())
model.fuse_qkv_projections()
assert isinstance(model.transformer_blocks[0].attn.to_qkv.weight, qtensor.Int8Weight)
"""
    command = [sys.executable, "-c", program, floats / "transformer"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0 and "which qtensor wraps" not in done.stderr, done.stderr
