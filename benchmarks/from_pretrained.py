"""Peak memory of `from_pretrained` with a `QTensorConfig`, in transformers and diffusers, above the int8 model's own.

    python -m benchmarks.from_pretrained

The peak is the resident size, mapped files included, of a new process. The checkpoints are synthetic, and take 1 GB in
the --output folder while it runs. It reads /proc, so it needs Linux.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from transformers import AutoConfig, AutoModelForCausalLM

import qtensor

from . import common
from .common import Row

TARGET = 2  # of the largest tensor in fp32

MODELS = {
    "Llama": ("llama", {"intermediate_size": 4096, "num_hidden_layers": 24}),
    "Qwen3 MoE": ("qwen3_moe", {"moe_intermediate_size": 512, "num_experts": 16, "num_hidden_layers": 8}),
}
CASES = [
    ("Llama", torch.bfloat16, torch.bfloat16),
    ("Llama", torch.bfloat16, torch.float32),
    ("Flux", torch.bfloat16, torch.bfloat16),
    ("Qwen3 MoE", torch.bfloat16, torch.bfloat16),
    ("Qwen3 MoE", torch.float32, torch.float32),
]


def build(name: str, toy: bool) -> Any:
    """Flux has its real widths. A vocabulary is small, so that the largest tensor, the allowance, is no embedding."""
    if name == "Flux":
        return FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=1 if toy else 24)
    model_type, sizes = MODELS[name]
    sizes = sizes | {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 4096}
    sizes |= {"hidden_size": 16, "num_hidden_layers": 1} if toy else {}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes))


def write_checkpoint(name: str, dtype: torch.dtype, folder: Path, toy: bool) -> None:
    with torch.device("meta"):
        model = build(name, toy).to(dtype)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().copy_(torch.randn(parameter.shape[-1]))
    model.save_pretrained(folder)


def measure(name: str, folder: Path, warmup: Path, dtype: torch.dtype) -> tuple[int, int, int]:
    """The peak growth, the model's own bytes, and those of its largest tensor in fp32."""
    models: list[Any] = []
    kind: Any = FluxTransformer2DModel if name == "Flux" else AutoModelForCausalLM

    def load(path: Path) -> None:
        model = kind.from_pretrained(path, dtype=dtype, quantization_config=qtensor.QTensorConfig())
        for parameter in model.parameters():
            getattr(parameter, "codes", parameter).detach().max()  # a float tensor is mapped, and not read yet
        models.append(model)

    load(warmup)  # imports do not count
    growth = common.peak_growth(lambda: load(folder))
    return growth, models[1].get_memory_footprint(), 4 * max(each.numel() for each in models[1].parameters())


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    for name, stored, dtype in CASES[-1:] if options.toy else CASES:
        with (
            tempfile.TemporaryDirectory(dir=options.output) as root,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
        ):
            write_checkpoint(name, stored, folder := Path(root, "model"), options.toy)
            write_checkpoint(name, stored, warmup := Path(root, "warmup"), True)
            growth, own, largest = child.submit(measure, name, folder, warmup, dtype).result()
            size = sum(path.stat().st_size for path in folder.iterdir())
        dtypes = f"{stored} as {dtype}".replace("torch.", "")
        figures = {"peak MB": growth / 1e6, "int8 model MB": own / 1e6, "checkpoint MB": size / 1e6}
        yield Row(f"Excess / largest fp32 tensor, {name}, {dtypes}", (growth - own) / largest, TARGET, figures)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
