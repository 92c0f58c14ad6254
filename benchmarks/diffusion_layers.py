"""Which layers of a diffusion model cost accuracy in int8: those in its blocks, or those outside them.

python -m benchmarks.diffusion_layers

The transformers have random weights and are narrow, so their int8 share is taken from the published sizes.
"""

import copy
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor

import qtensor
from tests import tiny_diffusers

DEPTHS = {
    "flux": {"num_layers": 4, "num_single_layers": 8},
    "sd3": {"num_layers": 12},
    "wan": {"num_layers": 12},
    "qwen_image": {"num_layers": 12},
}
PRETRAINED = "google/ddpm-cifar10-32"


@torch.no_grad()
def main() -> None:
    print("| Model | Output error | With `quantize_head=True` | Int8 share | With `quantize_head=True` |")
    print("|---|---|---|---|---|")
    for family, depth in DEPTHS.items():
        model = tiny_diffusers.denoiser(family, 128, **depth)
        compare(family, model, lambda each, family=family: tiny_diffusers.denoise(each, family), {})

    unet, scheduler = diffusers.UNet2DModel.from_pretrained(PRETRAINED), diffusers.DDIMScheduler()
    scheduler.set_timesteps(8)
    samples = [torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))]
    for step in scheduler.timesteps[:-1]:
        samples.append(scheduler.step(unet(samples[-1], step).sample, step, samples[-1]).prev_sample)
    compare(PRETRAINED, unet, lambda each: each(torch.cat(samples), scheduler.timesteps).sample, unet.config)


def compare(name: str, model: Any, run: Callable[..., Tensor], published: dict[str, Any]) -> None:
    expected, errors, shares = run(model), [], []
    for quantize_head in (False, True):
        config = qtensor.Int8DynamicConfig(quantize_head=quantize_head)
        qtensor.quantize_(int8 := copy.deepcopy(model), config)
        errors.append(f"{(run(int8) - expected).norm() / expected.norm():.2%}")
        with torch.device("meta"):
            full_size = type(model).from_config(published)
        shares.append(f"{qtensor.quantize_(full_size, config).int8_fraction:.1%}")
    print("|", " | ".join([name, *errors, *shares]), "|", flush=True)


if __name__ == "__main__":
    main()
