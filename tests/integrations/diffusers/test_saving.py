"""`save_pretrained` for int8 diffusers models and pipelines."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

import qtensor
from tests.integrations.diffusers.helpers import add_lora, assert_same_weights, int8, int8_names
from tests.tiny_diffusers import denoise, denoiser, generate, pipeline
from tests.tiny_models import relative_error

diffusers = pytest.importorskip("diffusers")

GOLDEN = Path(__file__).parent / "golden"
Flux = diffusers.FluxTransformer2DModel


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("options", [{}, {"variant": "int8"}, {"variant": "int8", "max_shard_size": "10KB"}])
def test_a_pipeline_round_trips(tmp_path, options):
    pipe, names = pipeline(), ["transformer", "text_encoder", "text_encoder_2"]
    for name in names:
        qtensor.quantize_(pipe.components[name], qtensor.Int8DynamicConfig())
    pipe.save_pretrained(tmp_path, **options)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, variant=options.get("variant"))
    assert relative_error(generate(loaded), generate(pipe)) < 1e-5  # float kernels depend on alignment
    for name in names:
        assert_same_weights(loaded.components[name], pipe.components[name])
        assert json.loads((tmp_path / name / "config.json").read_text())["quantization_config"]["version"] == 3
    qtensor.load(model := denoiser(), tmp_path / "transformer")
    assert_same_weights(model, pipe.transformer)


def test_save_writes_what_save_pretrained_does(tmp_path):
    qtensor.save(int8("wan"), tmp_path / "ours")
    int8("wan").save_pretrained(tmp_path / "theirs")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")
    with pytest.raises(ValueError, match="its own class's from_pretrained"):
        qtensor.from_pretrained(tmp_path / "ours")


def test_the_golden_folder_opens():
    model = diffusers.WanTransformer3DModel.from_pretrained(GOLDEN / "v3", variant="int8")
    assert len(int8_names(model)) == 10
    assert relative_error(denoise(model, "wan"), load_file(GOLDEN / "float_output.safetensors")["output"]) < 0.01


def test_a_folder_holds_the_last_save_and_other_files(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    denoiser().save_pretrained(tmp_path, max_shard_size="300KB")
    model = Flux.from_pretrained(tmp_path, quantization_config=qtensor.QTensorConfig())
    model.save_pretrained(tmp_path)
    model.save_config(tmp_path)
    assert contents(tmp_path).keys() == {"README.md", "config.json", "diffusion_pytorch_model.safetensors"}
    assert b"crc32" in contents(tmp_path)["config.json"]
    assert_same_weights(Flux.from_pretrained(tmp_path), model)
    Flux.from_config(model.config).save_pretrained(tmp_path)
    assert b"quantization_config" not in contents(tmp_path)["config.json"]


@pytest.mark.parametrize(("first", "second"), [(denoiser, int8), (int8, denoiser), (int8, int8)])
def test_a_second_variant_would_cost_the_first_its_config_and_is_refused(tmp_path, first, second):
    first().save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="another variant"):
        second().save_pretrained(tmp_path, variant="other")
    assert contents(tmp_path) == before


def test_what_would_not_load_again_is_refused(tmp_path):
    with pytest.raises(ValueError, match="safe_serialization=False"):
        int8().save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(ValueError, match="file's name"):
        int8().save_pretrained(tmp_path, variant="a/b")
    with pytest.raises(ValueError, match="holds an adapter"):
        add_lora(int8()).save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_a_flipped_bit_is_found(tmp_path):
    int8().save_pretrained(tmp_path)
    path = tmp_path / "diffusion_pytorch_model.safetensors"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="checksum"):
        Flux.from_pretrained(tmp_path)
