"""Image models: the time and bytes of a block of Flux, and a vision transformer's error beside plain ConvRot's.

    python -m benchmarks.diffusion --images FOLDER

The block has Flux.1's real shapes and random weights. The error needs a folder of photographs: every other one is for
calibration, and the rest are held out. The published figures are on those that scikit-image ships.

Without data both sides round alike, so their ratio is 1 but for chance: the last bit of a float flips a code, and all
later layers then round differently.
"""

import argparse
import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from diffusers import FluxTransformer2DModel
from PIL import Image, ImageOps
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModel

from qtensor import Int8DynamicConfig, quantize_

from . import common
from .common import Row

IMAGE_TOKENS, TEXT_TOKENS = 768, 256


def block_rows(options: argparse.Namespace) -> Iterator[Row]:
    model = FluxTransformer2DModel(num_layers=0, num_single_layers=1, num_attention_heads=2 if options.toy else 24)
    models = {"fp32": model, "bf16": copy.deepcopy(model).bfloat16()}
    for name in list(models):
        models[f"int8 {name}"] = copy.deepcopy(models[name])
        quantize_(models[f"int8 {name}"], Int8DynamicConfig())
    blocks = {name: each.single_transformer_blocks[0] for name, each in models.items()}
    sizes = {name: sum(each.nbytes for each in block.parameters()) / 1e6 for name, block in blocks.items()}
    yield Row.ratio("Flux block's bytes / bf16's", sizes["int8 bf16"], sizes["bf16"], "MB", 0.52)

    def run(name: str, image_tokens: int, text_tokens: int) -> None:
        shapes = (1, image_tokens), (1, text_tokens), (1,)
        inputs = (torch.randn(*shape, model.inner_dim).to(models[name].dtype) for shape in shapes)
        blocks[name](*inputs, model.pos_embed(torch.zeros(image_tokens + text_tokens, 3)))

    for name in blocks:
        run(name, 48, 16)  # compiles the kernels
    timers = [functools.partial(run, name, IMAGE_TOKENS, TEXT_TOKENS) for name in blocks]
    rounds = common.interleave([functools.partial(common.seconds, each) for each in timers], options.rounds, warmup=0)
    times = dict(zip(blocks, common.column_medians(zip(*rounds, strict=True)), strict=True))
    for name, target in {"bf16": 0.65, "fp32": None}.items():
        yield Row.ratio(f"Flux block's time / {name}'s, 1,024 tokens", times[f"int8 {name}"], times[name], "s", target)


def photographs(paths: list[Path], model: str) -> Tensor:
    """Each photograph, and the mirror image of its centre."""
    images = [Image.open(path).convert("RGB") for path in paths]
    images += [ImageOps.mirror(ImageOps.crop(image, min(image.size) // 5)) for image in images]
    return AutoImageProcessor.from_pretrained(model)(images, return_tensors="pt").pixel_values


def with_plain_convrot(model: nn.Module, layers: list[str]) -> nn.Module:
    """Quantize the same layers with comfy-kitchen."""
    for name in layers:
        layer: Any = model.get_submodule(name)
        group = next(size for size in (256, 64, 16) if layer.in_features % size == 0)
        settings = {"per_channel": True, "convrot": True, "convrot_groupsize": group}
        weight = QuantizedTensor.from_float(layer.weight, "TensorWiseINT8Layout", **settings)
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


def error_rows(options: argparse.Namespace) -> Iterator[Row]:
    if options.images is None:
        print("Pass --images to measure the error.")
        return
    paths = sorted(path for path in options.images.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    calibration, held_out = (photographs(paths[start::2], options.model) for start in range(2))
    model = AutoModel.from_pretrained(options.model).eval()

    def outputs(each: Any) -> Tensor:
        return torch.cat([each(batch).last_hidden_state for batch in held_out.split(4)])

    def error(each: nn.Module) -> float:
        return 100 * ((outputs(each) - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()

    expected, errors = outputs(model), {}
    configs = {
        "no data": (Int8DynamicConfig(), 1.0),
        "calibrated": (Int8DynamicConfig(calibration=calibration.split(2)), 0.8),
    }
    for name, (config, _) in configs.items():
        quantized = copy.deepcopy(model)
        report = quantize_(quantized, config)
        errors[name] = error(quantized)
    plain = error(with_plain_convrot(model, [layer.name for layer in report.layers]))
    for name, (_, target) in configs.items():
        yield Row.ratio(f"Output error per token / plain ConvRot's, {name}", errors[name], plain, "%", target)


PARTS = {"block": block_rows, "error": error_rows}


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    torch.manual_seed(0)
    for part in options.only:
        yield from PARTS[part](options)


if __name__ == "__main__":
    arguments = common.parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    arguments.add_argument("--images", type=Path, help="a folder of photographs")
    arguments.add_argument("--model", default="google/vit-base-patch16-224", help="the vision transformer")
    arguments.add_argument("--rounds", type=int, default=1, help="timed calls of each block")
    common.run(benchmark, arguments)
