"""`qtensor quantize` and `qtensor inspect` on the folders of diffusers."""

import json
import shutil

import pytest
import torch

import qtensor
from tests.cli.helpers import assert_same_state
from tests.tiny_diffusers import denoise, denoiser, pipeline

diffusers = pytest.importorskip("diffusers")

NAMES = ["transformer", "text_encoder", "text_encoder_2"]


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    pipeline().save_pretrained(folder, max_shard_size="300KB")
    (folder / "LICENSE.md").write_text("terms")
    (folder / "single-file.safetensors").write_text("the same weights")
    return folder


def quantized_on_loading(folder, **options):
    config = diffusers.PipelineQuantizationConfig(quant_backend="qtensor")
    return diffusers.DiffusionPipeline.from_pretrained(folder, quantization_config=config, **options)


def test_a_pipeline_is_written_as_from_pretrained_quantizes_it(floats, succeeds, fails, tmp_path):
    assert "Copied  scheduler, tokenizer, tokenizer_2, vae" in succeeds("quantize", floats, "-o", tmp_path)
    assert {path.name for path in tmp_path.glob("*.*")} == {"LICENSE.md", "model_index.json"}
    pipe, expected = diffusers.DiffusionPipeline.from_pretrained(tmp_path), quantized_on_loading(floats)
    for name in [*NAMES, "vae"]:
        assert_same_state(pipe.components[name], expected.components[name])

    weights = {each for name in NAMES for each in pipe.components[name].parameters()}
    summary = json.loads(succeeds("inspect", tmp_path, "--json"))
    assert summary["int8_layers"] == {"dynamic": sum(isinstance(each, qtensor.Int8Weight) for each in weights)}
    assert "FluxTransformer2DModel" in succeeds("inspect", tmp_path / "transformer")
    assert "quantized already" in fails("quantize", tmp_path, "-o", tmp_path.with_name("twice"))
    (tmp_path / "text_encoder" / "model.safetensors").write_text("cut")
    assert "text_encoder" in fails("inspect", tmp_path)


def test_an_only_variant_keeps_its_name_and_dtype(succeeds, tmp_path):
    pipeline().to(torch.float16).save_pretrained(tmp_path / "in", variant="fp16")
    succeeds("quantize", tmp_path / "in", "-o", tmp_path / "out", "--max-part-size", "100KB")
    options = {"variant": "fp16", "dtype": torch.float16}
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", **options)
    expected = quantized_on_loading(tmp_path / "in", **options)
    for name in NAMES:
        assert_same_state(pipe.components[name], expected.components[name])


def test_a_modular_pipeline_with_an_old_vae_is_converted(floats, succeeds, tmp_path):
    pipe = diffusers.ModularPipeline.from_pretrained(str(floats))
    pipe.load_components()
    pipe.save_pretrained(str(tmp_path / "in"))
    shutil.rmtree(tmp_path / "in" / "vae")
    pipe.vae.save_pretrained(tmp_path / "in" / "vae", safe_serialization=False)
    succeeds("quantize", tmp_path / "in", "-o", tmp_path / "out")
    assert "FluxModularPipeline" in succeeds("inspect", tmp_path / "out")
    pipe, expected = diffusers.ModularPipeline.from_pretrained(str(tmp_path / "out")), quantized_on_loading(floats)
    pipe.load_components()
    for name in [*NAMES, "vae"]:
        assert_same_state(pipe.components[name], expected.components[name])


@pytest.mark.filterwarnings("ignore:.*ReduxImageEncoder")  # the name that its published index has is deprecated
def test_a_model_of_a_pipelines_own_package_is_converted(succeeds, tmp_path):
    kind = diffusers.ReduxImageEncoder
    kind(32, 32).save_pretrained(tmp_path / "in" / "embedder")
    (tmp_path / "in" / "model_index.json").write_text('{"embedder": ["flux", "ReduxImageEncoder"]}')
    succeeds("quantize", tmp_path / "in", "-o", tmp_path / "out")
    expected = kind.from_pretrained(tmp_path / "in" / "embedder", quantization_config=qtensor.QTensorConfig())
    assert_same_state(kind.from_pretrained(tmp_path / "out" / "embedder"), expected)


def test_a_model_takes_the_flags_and_keeps_its_fp32_layers(succeeds, tmp_path):
    denoiser("wan").save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "model_index.json").write_text('{"unet": ["diffusers", "Wan"]}')  # as in DDPM's flat folders
    flags = "--dtype", "bf16", "--skip", "blocks.0", "--quantize-head", "--no-rotate"
    succeeds("quantize", tmp_path / "in", "-o", tmp_path / "out", *flags)
    kind = diffusers.WanTransformer3DModel
    expected = kind.from_pretrained(tmp_path / "in", dtype=torch.bfloat16)
    qtensor.quantize_(expected, qtensor.Int8DynamicConfig(skip="blocks.0", quantize_head=True, rotate=False))
    assert_same_state(kind.from_pretrained(tmp_path / "out", dtype=torch.bfloat16), expected)


def test_skip_names_a_pipelines_models_and_their_modules(floats, succeeds, tmp_path):
    output = succeeds("quantize", floats, "-o", tmp_path, "--skip", "text_enc*", "--skip", "transformer.single_*")
    assert "Quantized 14 layers" in output and "Copied  scheduler, text_encoder, text_encoder_2," in output


@pytest.mark.parametrize(("output", "file"), [("flux.safetensors", ""), ("out", "transformer.safetensors")])
def test_comfys_file_holds_the_transformer_exactly(floats, succeeds, tmp_path, output, file):
    succeeds("quantize", floats, "-o", tmp_path / output, "--format", "comfy")
    qtensor.quantize_(expected := denoiser(), qtensor.Int8DynamicConfig())
    qtensor.load(model := denoiser(), tmp_path / output / file)
    assert torch.equal(denoise(model), denoise(expected))
    assert "comfy, version 1" in succeeds("inspect", tmp_path / output / file)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--static", "--static needs the model to run"),
        ("--format ascend", "No engine reads"),
        ("--skip unet", "'unet' matches no module"),
        ("--skip *", "no layer to quantize"),
    ],
)
def test_what_does_not_apply_is_refused(floats, fails, tmp_path, flags, message):
    assert message in fails("quantize", floats, "-o", tmp_path / "out", *flags.split())
    assert not any(tmp_path.iterdir())


def test_a_folder_that_does_not_fit_its_config_is_refused(floats, fails, model_folder, tmp_path):
    assert "is neither" in fails("quantize", model_folder, "-o", tmp_path / "out", "--format", "comfy")
    path = shutil.copytree(floats / "transformer", tmp_path / "in") / "config.json"
    config = json.loads(path.read_text())
    for change, message in [({"in_channels": 8}, "calls for"), ({"num_layers": 2}, "has no tensor")]:
        path.write_text(json.dumps(config | change))
        assert message in fails("quantize", path.parent, "-o", tmp_path / "out")
