"""A folder of FP8 or MXFP4 weights gives what its float copy gives. Other libraries and plain arithmetic make that."""

import re

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from transformers.integrations import fbgemm_fp8
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import qtensor
from qtensor.cli import main
from qtensor.formats.detection import open_reader
from qtensor.formats.float_codes import CodedWeight, CodeScheme
from qtensor.formats.vllm_shards.writer import shard
from qtensor.io.safetensors_reader import TensorSpec
from tests.cli.helpers import assert_same_export, assert_same_state
from tests.formats.helpers import edit_json, edit_tensors, read_json, stored
from tests.tiny_models import family

pytestmark = pytest.mark.filterwarnings("ignore:.* of the exported weights", "ignore:.* has no place for")

CT = "compressed-tensors"
UP = "model.layers.0.mlp.up_proj"


def fp8(*shape):
    return (torch.randn(shape) * 60).clamp(-448, 448).to(torch.float8_e4m3fn)


def fp4(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def scales(*shape):
    return (1 + torch.rand(shape)) / 2000


def exponents(*shape):
    return torch.randint(116, 121, shape, dtype=torch.uint8)


def by_transformers(codes, scale):
    unpacked = Fp8Dequantize(None)._unpack_fp4(codes) if codes.dtype == torch.int8 else codes
    return Fp8Dequantize(None)._dequantize_one(unpacked, scale.float() if scale.is_floating_point() else scale).float()


def ragged_blocks(rows, columns):
    codes, scale = fp8(rows, columns), scales(-(-rows // 28), -(-columns // 40))
    factors = scale[torch.arange(rows)[:, None] // 28, torch.arange(columns) // 40]
    return {"weight": codes, "weight_scale_inv": scale}, codes.float() * factors


def powers_of_two(rows, columns):
    codes, scale = fp8(rows, columns), exponents(rows // 16, columns // 32).view(torch.float8_e8m0fnu)
    return {"weight": codes, "scale": scale}, by_transformers(codes, scale)


def fp4_in_int8(rows, columns):
    codes, scale = fp4(rows, columns // 2).view(torch.int8), exponents(rows, columns // 32)
    return {"weight": codes, "weight_scale_inv": scale}, by_transformers(codes, scale)


def packed_fp4(rows, columns):
    tensors, values = fp4_in_int8(rows, columns)
    return {"weight_packed": tensors["weight"].view(torch.uint8), "weight_scale": tensors["weight_scale_inv"]}, values


def per_tensor(rows, columns):
    codes, scale = fp8(rows, columns), scales()
    return {"weight": codes, "weight_scale": scale, "input_scale": scales()}, codes.float() * scale


def mxfp8(rows, columns):
    codes, scale = fp8(rows, columns), exponents(rows, columns // 32)
    return {"weight": codes, "weight_scale_inv": scale}, by_transformers(codes, scale)


def mistral(rows, columns):
    codes, scale = fp8(rows, columns), scales()
    return {"weight": codes, "qscale_weight": scale, "qscale_act": scales()}, by_transformers(codes, scale)


def per_row(rows, columns):
    codes, scale = fp8(rows, columns), scales(rows, 1)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def compressed(grid, **arguments):
    """The settings and the layers of compressed-tensors' FP8, given the shape of a weight's scales."""
    weights = {"type": "float", "num_bits": 8} | arguments

    def layer(rows, columns):
        codes, scale = fp8(rows, columns), scales(*grid(rows, columns))
        values = dequantize(codes, scale, args=QuantizationArgs(**weights), dtype=torch.float32)
        return {"weight": codes, "weight_scale": scale, "input_scale": scales(1)}, values

    return compressed_settings(weights), layer


def compressed_settings(weights):
    return {"quant_method": CT, "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [28, 40]}
FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
SCHEMES = {
    "ragged blocks": (BLOCKS, ragged_blocks),
    "E8M0 scales": (BLOCKS | {"weight_block_size": [16, 32]}, powers_of_two),
    "FP4 in int8": (BLOCKS, fp4_in_int8),
    "per tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, per_tensor),
    "MXFP8": ({"quant_method": "mxfp8"}, mxfp8),
    "Mistral's names": ({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}, mistral),
    "FBGEMM": (FBGEMM, per_row),
    "compressed per channel": compressed(lambda rows, _: (rows, 1), strategy="channel"),
    "compressed in groups": compressed(lambda rows, columns: (rows, columns // 32), strategy="group", group_size=32),
    "compressed in blocks": compressed(lambda n, k: (n // 16, k // 32), strategy="block", block_structure=[16, 32]),
    "compressed MXFP4": (compressed_settings({"type": "float", "num_bits": 4, "group_size": 32}), packed_fp4),
}


def publish(model, folder, settings, layer=None, *, nested=False):
    """Save a model with made-up codes for its projections, and a float copy with their values."""
    coded, floats = folder / "coded", folder / "floats"
    model.save_pretrained(coded)
    model.save_pretrained(floats)
    tensors, values = stored(coded), {}
    for key, weight in list(tensors.items()):
        if layer and re.search(r"_proj\w*\.weight$", key):
            own, values[key] = layer(*tensors.pop(key).shape)
            tensors |= {key.removesuffix("weight") + name: tensor for name, tensor in own.items()}
        elif key.endswith("_proj") and layer:  # a stack of experts
            own, each = zip(*(layer(*matrix.shape) for matrix in tensors.pop(key)), strict=True)
            tensors |= {key + name[6:]: torch.stack([expert[name] for expert in own]) for name in own[0]}
            values[key] = torch.stack(each)
        elif key.endswith("_proj"):
            experts, columns, rows = tensors.pop(key).shape
            blocks, scale = fp4(experts, rows, columns // 32, 16), exponents(experts, rows, columns // 32)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scale}
            values[key] = convert_moe_packed_tensors(blocks, scale)
        if key in values:
            values[key] = values[key].to(weight.dtype)
    tensors["model.layers.0.self_attn.k_scale"] = scales()  # for an FP8 cache
    tensors["model.layers.0.self_attn.v_fake_quantizer.qscale_act"] = scales()
    edit_tensors(coded, lambda old: (old.clear(), old.update(tensors)))
    edit_tensors(floats, lambda old: old.update(values))
    section = (lambda config: config["text_config"]) if nested else (lambda config: config)
    edit_json(coded / "config.json", lambda config: section(config).update(quantization_config=settings))
    return coded, floats


def command(*arguments):
    return main(list(map(str, arguments)))


def small_llama():
    return family("llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """DeepSeek's last block is the draft of the others."""
    deepseek = publish(family("deepseek_v3", num_hidden_layers=3), tmp_path_factory.mktemp("d"), BLOCKS, ragged_blocks)
    for folder in deepseek:
        edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=2, num_nextn_predict_layers=1))
    gpt_oss = family("gpt_oss", num_hidden_layers=1).bfloat16()
    return {
        "deepseek": deepseek,
        "gpt_oss": publish(gpt_oss, tmp_path_factory.mktemp("g"), {"quant_method": "mxfp4"}),
        "stacks": publish(gpt_oss, tmp_path_factory.mktemp("s"), BLOCKS, ragged_blocks),
        "nested": publish(family("qwen3_vl"), tmp_path_factory.mktemp("n"), BLOCKS, ragged_blocks, nested=True),
    }


@pytest.mark.parametrize("scheme", SCHEMES)
def test_reader_gives_the_values_and_no_scale(scheme, tmp_path):
    coded, floats = publish(small_llama(), tmp_path, *SCHEMES[scheme])
    files = open_reader(coded).files
    torch.testing.assert_close({key: files.read(key) for key in files.specs}, stored(floats), rtol=0, atol=0)


@pytest.mark.parametrize("inner", [96, 32])
def test_stacks_are_read_as_transformers_writes_them_for_fbgemm(inner, tmp_path, monkeypatch):
    """The scales of a square down_proj have the shape that those of its rows would have, and are its columns'."""

    def quantize_rows(weight):
        scale = weight.abs().amax(dim=1) / 448
        return (weight / scale[:, None]).to(torch.float8_e4m3fn), scale

    monkeypatch.setattr(fbgemm_fp8, "quantize_fp8_per_row", quantize_rows, raising=False)
    model = family("llama4", num_hidden_layers=1, intermediate_size=inner)
    coded, _ = publish(model, tmp_path, FBGEMM, per_row)
    stacks = {key: value.detach() for key, value in model.named_parameters() if value.ndim == 3}
    model.model.layers[0].feed_forward.experts.__class__ = fbgemm_fp8.FbgemmFp8Llama4TextExperts
    for key, stack in stacks.items():
        written = fbgemm_fp8.FbgemmFp8Quantize(None).convert({key: [stack]}, model)
        edit_tensors(coded, lambda old, new=written: old.update({k: each.data.contiguous() for k, each in new.items()}))
    files = open_reader(coded).files
    torch.testing.assert_close({key: files.read(key) for key in stacks}, stacks, rtol=2**-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_code_has_the_value_that_pytorch_gives_it(dtype):
    weight = CodedWeight("codes", "scale", (1, 1), (1, 1), is_transposed=False)
    for code in torch.arange(256, dtype=torch.uint8).view(dtype).view(-1, 1, 1):
        view = {"codes": code, "scale": torch.ones(())}.get
        if code.float().isfinite():
            assert weight.dequantize(view, torch.float32) == code.float()
        else:
            with pytest.raises(ValueError, match="inf or NaN"):
                weight.dequantize(view, torch.float32)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("deepseek", ["--format", CT, "--smooth", "false"]),
        ("deepseek", ["--format", "ascend", "--smooth", "false"]),
        ("deepseek", ["--in-memory", "--smooth", "false"]),
        ("gpt_oss", ["--format", CT, "--smooth", "false"]),
        ("stacks", ["--smooth", "false"]),
        ("nested", ["--format", CT, "--smooth", "false"]),
    ],
)
def test_command_writes_what_the_float_copy_gives(name, flags, sources, tmp_path):
    for source in sources[name]:
        assert command("quantize", source, "-o", tmp_path / source.name, *flags) == 0
    assert_same_export(tmp_path / "coded", tmp_path / "floats")
    assert (name == "deepseek") == any(key.startswith("model.layers.2.") for key in stored(tmp_path / "coded"))


@pytest.mark.parametrize("name", ["deepseek", "gpt_oss", "nested"])
def test_quantizing_on_load_gives_what_the_float_copy_gives(name, sources, tmp_path):
    for source in sources[name]:
        kind = getattr(transformers, read_json(source / "config.json")["architectures"][0])
        config = qtensor.QTensorConfig(qtensor.Int8DynamicConfig(smooth=False))
        kind.from_pretrained(source, quantization_config=config).save_pretrained(tmp_path / source.name)
    assert_same_export(tmp_path / "coded", tmp_path / "floats")


def test_weights_that_are_offloaded_to_disk_are_dequantized_too(tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers": "disk"}, "quantization_config": qtensor.QTensorConfig()}
    actual, expected = (
        transformers.LlamaForCausalLM.from_pretrained(source, offload_folder=source / "disk", **options)
        for source in publish(small_llama(), tmp_path, BLOCKS, ragged_blocks)
    )
    assert torch.equal(*(model(torch.arange(8)[None]).logits for model in (actual, expected)))


def test_folder_opens_as_a_float_model_and_is_not_sharded(tmp_path, capsys):
    coded, floats = publish(small_llama(), tmp_path, BLOCKS, ragged_blocks)
    assert_same_state(qtensor.from_pretrained(coded), qtensor.from_pretrained(floats))
    assert command("inspect", coded) == 0 and "float8_e4m3fn" in capsys.readouterr().out
    with pytest.raises(ValueError, match="Convert it with qtensor quantize first"):
        shard(coded, tmp_path / "shards", 1)


@pytest.mark.parametrize(
    ("settings", "scale", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, 1, "quant_method 'gptq', .* float release"),
        (compressed_settings({"type": "float", "num_bits": 4, "group_size": 16}), 1, "4-bit float.* float release"),
        (compressed_settings({"type": "int", "num_bits": 4}), 1, "4-bit int.* float release"),
        (BLOCKS | {"weight_block_size": [128, 128]}, 1, "weight_scale_inv in .* does not fit"),
        (BLOCKS | {"weight_block_size": "128"}, 1, "config.json is damaged"),
        (BLOCKS, torch.nan, f"{UP}.weight_scale_inv is inf or NaN"),
        (BLOCKS, -1, f"{UP}.weight_scale_inv has a negative scale"),
    ],
)
def test_what_cannot_be_dequantized_is_refused_by_name(settings, scale, message, tmp_path, capsys):
    coded, _ = publish(small_llama(), tmp_path, settings, ragged_blocks)
    edit_tensors(coded, lambda tensors: tensors[f"{UP}.weight_scale_inv"].mul_(scale))
    assert command("quantize", coded, "-o", tmp_path / "out", "--smooth", "false") == 1
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(coded, quantization_config=qtensor.QTensorConfig())


@pytest.mark.parametrize(
    ("settings", "codes", "scale"),
    [
        (BLOCKS, (56, 120), (3, 2)),
        ({"quant_method": "fp8"}, (64, 64), (1, 64)),
        ({"quant_method": "fp8"}, (4, 64, 64), (4, 64)),
    ],
)
def test_scale_that_could_be_applied_along_the_wrong_dimension_is_refused(settings, codes, scale, tmp_path):
    specs = {"x.weight": TensorSpec(torch.float8_e4m3fn, codes), "x.weight_scale": TensorSpec(torch.float32, scale)}
    with pytest.raises(ValueError, match="does not fit"):
        CodeScheme.parse(settings, tmp_path).find(specs, tmp_path)


def test_codes_without_their_scale_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"x\.weight in .* has no scale"):
        CodeScheme.parse(BLOCKS, tmp_path).find({"x.weight": TensorSpec(torch.float8_e4m3fn, (8, 8))}, tmp_path)
