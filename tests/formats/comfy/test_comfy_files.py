import json
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import qtensor
from qtensor import Int8DynamicConfig, Int8Weight
from qtensor.formats.comfy.writer import ComfyWriter
from tests import tiny_diffusers
from tests.tiny_models import relative_error

diffusers = pytest.importorskip("diffusers")
kitchen = pytest.importorskip("comfy_kitchen.tensor")

GOLDEN = Path(__file__).parent / "golden"
pytestmark = pytest.mark.filterwarnings("ignore:qtensor does not know ComfyUI's names")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def layer(width=256, rows=24):
    return nn.Sequential(nn.Linear(width, rows, bias=False))


def marker(**fields):
    return torch.tensor(list(json.dumps({"format": "int8_tensorwise"} | fields).encode()), dtype=torch.uint8)


def by_kitchen(weight, group=256):
    """comfy-kitchen's tensors for a layer named "0"."""
    options = {"convrot": True, "convrot_groupsize": group} if group else {}
    codes, params = kitchen.TensorWiseINT8Layout.quantize(weight, per_channel=True, **options)
    return {"0.weight": codes, "0.weight_scale": params.scale, "0.comfy_quant": marker(**options)}


def kitchen_weight(tensors, group=256):
    codes, options = tensors["0.weight"], {"convrot": bool(group), "convrot_groupsize": group or 256}
    params = kitchen.TensorWiseINT8Layout.Params(tensors["0.weight_scale"], torch.float32, codes.shape, **options)
    return kitchen.QuantizedTensor(codes, "TensorWiseINT8Layout", params)


def loaded(path, tensors, metadata=None):
    safetensors.torch.save_file(tensors, path, metadata)
    model = layer(*next(each for each in tensors.values() if each.dtype == torch.int8).shape[::-1])
    qtensor.load(model, path)
    return model


def int8_weights(model):
    return {name: each for name, each in model.named_parameters() if isinstance(each, Int8Weight)}


@pytest.mark.parametrize("group", [None, 4, 16, 64, 256])
def test_a_layer_that_comfy_kitchen_quantized_has_its_outputs_and_is_written_back_as_it_was(path, group):
    tensors, x = by_kitchen(torch.randn(24, 512), group), torch.randn(3, 512)
    model = loaded(path, tensors)
    assert isinstance(model[0].weight, Int8Weight)
    assert relative_error(model(x), F.linear(x, kitchen_weight(tensors, group))) < 1e-5
    qtensor.export(model, path, "comfy", overwrite=True)
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors, rtol=0, atol=0)


def test_the_codes_of_minus_128_that_bf16_gives_are_read_exactly_and_survive_saving_and_updates(path, tmp_path):
    tensors = by_kitchen(torch.randn(200, 256).bfloat16())
    expected, model = kitchen_weight(tensors).dequantize(), loaded(path, tensors)
    assert (model[0].weight.scale < 0).any()
    qtensor.save(model, tmp_path / "own")
    qtensor.load(model := layer(256, 200), tmp_path / "own")
    torch.testing.assert_close(model[0].weight.dequantize(), expected)
    qtensor.export(model, path, "comfy", overwrite=True)
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors, rtol=0, atol=0)
    update = torch.randn(200, 256)
    assert relative_error(model[0].weight.data.add_(update).dequantize(), expected + update) < 0.015


def test_codes_that_cannot_be_held_are_counted(path):
    tensors = by_kitchen(torch.randn(1, 4), 4) | {"0.weight": torch.full((1, 4), -128, dtype=torch.int8)}
    with pytest.warns(UserWarning, match="codes of -128"):
        model = loaded(path, tensors)
    assert relative_error(model[0].weight.dequantize(), kitchen_weight(tensors, 4).dequantize()) < 0.01


@pytest.mark.parametrize("shape", [(), (1,), (24,), (24, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scales_of_every_shape_are_read(path, shape, dtype):
    codes, scale = torch.randint(-128, 128, (24, 10), dtype=torch.int8), (torch.rand(shape) + 1).to(dtype)
    model = loaded(path, {"0.weight": codes, "0.weight_scale": scale, "0.comfy_quant": marker()})
    assert torch.equal(model[0].weight.dequantize(), codes * scale.float().view(-1, 1))


def test_a_whole_checkpoint_with_nested_markers_in_its_header_and_smoothing_is_read_through_a_link(path, tmp_path):
    tensors, x = by_kitchen(torch.randn(24, 256)), torch.randn(3, 256)
    tensors["0.pre_quant_scale"] = torch.rand(256) + 0.5
    del tensors["0.comfy_quant"]
    stored = {f"model.diffusion_model.{key}": each for key, each in tensors.items()} | {"vae.weight": torch.ones(1)}
    layers = {"model.diffusion_model.0": {"format": "int8_tensorwise", "params": {"convrot": True}}}
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / path.name).symlink_to(path)
    safetensors.torch.save_file(stored, path, {"_quantization_metadata": json.dumps({"layers": layers})})
    qtensor.load(model := layer(), tmp_path / "links" / path.name)
    assert relative_error(model(x), F.linear(x * tensors["0.pre_quant_scale"], kitchen_weight(tensors))) < 1e-5


def test_a_layer_that_asks_for_a_float_input_is_float(path):
    tensors = by_kitchen(torch.randn(24, 256)) | {
        "0.comfy_quant": marker(convrot=True, full_precision_matrix_mult=True)
    }
    model = loaded(path, tensors)
    assert not int8_weights(model)
    torch.testing.assert_close(model[0].weight, kitchen_weight(tensors).dequantize())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.comfy_quant": marker(format="nvfp4")}, "0 in .* has the format 'nvfp4'"),
        ({"0.comfy_quant": marker(convrot=True, convrot_groupsize=1024)}, "convrot_groupsize=1024"),
        ({"0.comfy_quant": marker()[:-1]}, "0.comfy_quant in .* is not a JSON object"),
        ({"0.comfy_quant": None}, "no layer in ComfyUI's int8 format"),
        ({"0.weight_scale": None}, "no tensor 0.weight_scale"),
        ({"0.weight_scale": torch.ones(24, 2)}, r"must be .* \[24, 1\]"),
        ({"0.weight_scale": torch.full((24, 1), torch.nan)}, "0.weight_scale .* inf or NaN"),
        ({"0.weight": torch.ones(24, 64, dtype=torch.int8)}, "whole groups of 256"),
        ({"1.weight": torch.ones(2, 2, dtype=torch.int8)}, "1.weight .* has no comfy_quant"),
        ({"1.weight_scale": torch.ones(2)}, "1.weight_scale .* has no comfy_quant"),
        ({"0.weight_correction": torch.ones(2)}, "0.weight_correction .* no part of an int8 layer"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_the_model_is_unchanged(path, changes, message):
    tensors, model = by_kitchen(torch.randn(24, 256)) | changes, layer()
    safetensors.torch.save_file({key: each for key, each in tensors.items() if each is not None}, path)
    with pytest.raises(ValueError, match=message):
        qtensor.load(model, path)
    assert not int8_weights(model)


@pytest.mark.parametrize("family", tiny_diffusers.FAMILIES)
def test_a_model_with_the_default_options_is_written_exactly_and_diffusers_opens_it(family, path, tmp_path):
    model = tiny_diffusers.denoiser(family).half()
    model.save_config(tmp_path)
    qtensor.quantize_(model, Int8DynamicConfig())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ComfyUI has one kind")
        qtensor.export(model, path, format="comfy")
    expected = tiny_diffusers.denoise(model.float(), family)

    ours = tiny_diffusers.denoiser(family).half().float()  # which rounds the rotary tables alike
    qtensor.load(ours, path)
    assert int8_weights(ours).keys() == int8_weights(model).keys()
    assert torch.equal(tiny_diffusers.denoise(ours, family), expected)

    config = diffusers.ComfyQuantizationConfig(compute_dtype=torch.float16)
    theirs = type(model).from_single_file(str(path), config=str(tmp_path), quantization_config=config)
    assert relative_error(tiny_diffusers.denoise(theirs, family, dtype=torch.float16).float(), expected) < 0.01


@pytest.mark.parametrize(
    "config",
    [
        lambda batches: Int8DynamicConfig(calibration=batches),
        lambda batches: qtensor.Int8StaticConfig(batches),
        lambda batches: Int8DynamicConfig(rotate=128),
    ],
    ids=["smoothed", "static", "another rotation"],
)
def test_other_weights_are_rounded_again_and_the_cost_is_told(config, path):
    model, x = layer(), torch.randn(8, 256)
    expected = model(x)
    qtensor.quantize_(model, config([x]))
    with pytest.warns(UserWarning, match=r"1 weights were rounded again. That added 0\.\d\d%"):
        qtensor.export(model, path, "comfy")
    tensors = safetensors.torch.load_file(path)
    assert tensors.keys() == {"0.weight", "0.weight_scale", "0.comfy_quant"}
    assert relative_error(F.linear(x, kitchen_weight(tensors)), expected) < 0.02


def test_an_exportable_diffusers_model_is_calibrated_and_written_exactly(path):
    model, batches = tiny_diffusers.denoiser("wan"), [tiny_diffusers.inputs("wan", seed) for seed in range(2)]
    assert 0 < qtensor.quantize_(model, Int8DynamicConfig(calibration=batches, exportable=True)).output_error < 0.02
    qtensor.export(model, path, "comfy")
    qtensor.load(other := tiny_diffusers.denoiser("wan"), path)
    assert torch.equal(tiny_diffusers.denoise(other, "wan"), tiny_diffusers.denoise(model, "wan"))


def test_a_model_on_the_meta_device_is_written_from_tensors_that_are_read_once_each(path, tmp_path):
    model, empty = tiny_diffusers.denoiser("sd3"), tiny_diffusers.denoiser("sd3").to("meta")
    for each in (model, empty):
        qtensor.quantize_(each, Int8DynamicConfig(skip="*.0.attn.to_k"))
    qtensor.export(model, path, "comfy", torch.bfloat16)
    ComfyWriter(empty, torch.bfloat16).write(tmp_path / "streamed.safetensors", model.state_dict().pop)
    assert (tmp_path / "streamed.safetensors").read_bytes() == path.read_bytes()
    stored = safetensors.torch.load_file(path)
    qkv = [stored[f"joint_blocks.{index}.x_block.attn.qkv.weight"].dtype for index in range(2)]
    assert qkv == [torch.bfloat16, torch.int8]  # a fused layer with one float part is float


@pytest.mark.filterwarnings("ignore:ComfyUI has one kind")
@pytest.mark.parametrize("change", ["compile", "offload"])
def test_a_compiled_block_or_offloading_does_not_change_the_file(change, path, tmp_path):
    model = nn.Sequential(layer())
    qtensor.quantize_(model, Int8DynamicConfig(calibration=[torch.randn(8, 256)], rotate=False))
    qtensor.export(model, path, "comfy")
    if change == "compile":
        model[0] = torch.compile(model[0], backend="eager")
    else:
        pytest.importorskip("accelerate").cpu_offload(model, "cpu")
    qtensor.export(model, tmp_path / "changed.safetensors", "comfy")
    assert (tmp_path / "changed.safetensors").read_bytes() == path.read_bytes()


def test_tied_embeddings_stay_tied(path):
    model = nn.Sequential(nn.Linear(256, 24), nn.Embedding(5, 4), nn.Embedding(5, 4))
    model[2].weight = model[1].weight
    qtensor.quantize_(model, Int8DynamicConfig(rotate="convrot"))
    qtensor.export(model, path, "comfy")
    qtensor.load(model, path)
    assert model[2].weight is model[1].weight


def test_what_cannot_be_written_is_refused_and_leaves_nothing(path, tmp_path):
    model = tiny_diffusers.denoiser("flux")
    with pytest.raises(ValueError, match="no int8 layers"):
        qtensor.export(model, path, "comfy")
    qtensor.quantize_(model, Int8DynamicConfig())
    with pytest.raises(ValueError, match=r"not a \.safetensors file"):
        qtensor.export(model, tmp_path / "folder", "comfy")
    path.write_text("kept")
    with pytest.raises(FileExistsError):
        qtensor.export(model, path, "comfy")
    model.proj_out.bias.data[0] = 1e6
    with pytest.raises(ValueError, match=r"proj_out\.bias has values that are inf"):
        qtensor.export(model, path, "comfy", torch.float16, overwrite=True)
    model.fuse_qkv_projections()
    with pytest.raises(ValueError, match="unfuse_qkv_projections"):
        qtensor.export(model, path, "comfy", overwrite=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "kept"


def test_the_golden_file_opens():
    model = nn.Sequential(nn.Linear(256, 16), nn.Linear(16, 6), nn.Linear(6, 2))
    qtensor.load(model, GOLDEN / "v1.safetensors")
    assert [each.rotation for each in int8_weights(model).values()] == [256, 16, 1]
    for module in model:
        values = torch.arange(module.weight.numel()).square().remainder(97).view(module.weight.shape) / 97 - 0.5
        assert relative_error(module.weight.dequantize(), values) < 0.015


def test_a_newer_version_is_refused(path):
    with pytest.raises(ValueError, match="Upgrade qtensor"):
        loaded(path, by_kitchen(torch.randn(24, 256)), {"qtensor_comfy_version": "2"})
