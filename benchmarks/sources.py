"""`qtensor quantize` on FP8 models: its peak memory at DeepSeek-V3's widths, and its accuracy.

    python -m benchmarks.sources [--toy] [--only experts|ends|whole|KL] [--format FORMAT] [--folder DIR]

Each run of the command is a fresh process, whose peak is its whole resident size, read from Linux's /proc. The whole
model is not run. The command plans it from sparse files with the real headers, and its estimate is taken, which the
other rows compare with a measured peak. This needs 9 GB of disk.
"""

import argparse
import contextlib
import functools
import io
import json
import math
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

import qtensor
from qtensor.cli import main, resources
from qtensor.io.safetensors_reader import TensorSpec
from qtensor.io.safetensors_writer import MAX_PART_SIZE, PartWriter, header_bytes, part_name, size_of, write_index
from qtensor.models.hf.conversions import to_checkpoint

from . import common
from .common import Row
from .streaming import write_tokenizer

BLOCK = 128
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
TOY = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "vocab_size": 256}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32}
EXPERTS = (24, 48)  # both are above the size from which a block's experts are read in groups
SHORT_CALIBRATION = ("--samples", "1", "--sequence-length", "16")
TARGET = 8


def is_fp8(key: str) -> bool:
    return "_proj" in key and key.endswith(".weight")


def write_deepseek(folder: Path, toy: bool, *, sparse: bool = False, **sizes: int) -> None:
    """Write a block-FP8 DeepSeek-V3, whose config's defaults are the real sizes. Its matrices repeat one noise."""
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    write_tokenizer(folder)
    config = DeepseekV3Config(dtype=torch.bfloat16, quantization_config=FP8, **sizes | (TOY if toy else {}))
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(config).bfloat16()
    specs = {key: TensorSpec.of(value) for key, value in to_checkpoint(model, model.state_dict()).items()}
    for key in list(filter(is_fp8, specs)):
        specs[f"{key}_scale_inv"] = TensorSpec(torch.float32, tuple(-(-size // BLOCK) for size in specs[key].shape))
        specs[key] = specs[key]._replace(dtype=torch.float8_e4m3fn)
    writer = PartWriter(folder, functools.partial(part_name, "model"), specs, MAX_PART_SIZE)
    write_index(folder, "model", writer.parts)
    if sparse:
        for name, own in writer.parts.items():
            os.truncate(folder / name, (folder / name).write_bytes(header_bytes(own)) + size_of(own))
        return
    noise = torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0))
    matrices = {torch.float8_e4m3fn: (noise * 64).to(torch.float8_e4m3fn), torch.bfloat16: (noise * 0.02).bfloat16()}
    matrices[torch.float32] = torch.full_like(noise, 0.02 / 64)
    with writer:
        for key in writer.order:
            dtype, shape = specs[key]
            values = matrices[dtype] if len(shape) > 1 else torch.ones(shape, dtype=dtype)
            for start in range(0, math.prod(shape), len(values)):
                writer.append(values[: math.prod(shape) - start])


def run_command(arguments: list[str], only_plan: bool) -> tuple[float, float]:
    estimates = []

    def note_estimate(needed: int, *_: Any) -> None:
        estimates.append(common.resident_bytes("VmRSS") + needed)
        if only_plan:
            raise MemoryError("Only the plan was asked for.")

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):  # noqa: SIM117
        with mock.patch.object(resources, "check_memory", note_estimate):
            status = main(arguments)
    if not estimates or (status and not only_plan):
        raise RuntimeError(f"qtensor {' '.join(arguments)} failed. {errors.getvalue()}")
    return common.resident_bytes("VmHWM") / 1e9, estimates[0] / 1e9


def peak_and_estimate(
    scratch: Path, options: argparse.Namespace, *, sparse: bool = False, **sizes: int
) -> tuple[float, float]:
    """The GB of a run on a short text, or of planning one on the default amount, and the command's estimate."""
    write_deepseek(scratch / "model", options.toy, sparse=sparse, **sizes)
    arguments = ["quantize", scratch / "model", "-o", scratch / "output", "--format", options.format]
    arguments += ["--calibration", scratch / "text.txt", *(() if sparse else SHORT_CALIBRATION)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        result = fresh_process.submit(run_command, list(map(str, arguments)), sparse).result()
    for name in ("model", "output"):
        shutil.rmtree(scratch / name, ignore_errors=True)
    return result


def experts(scratch: Path, options: argparse.Namespace) -> Iterator[Row]:
    peaks = []
    for count in EXPERTS:
        sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "vocab_size": 256, "n_routed_experts": count}
        peak, estimate = peak_and_estimate(scratch, options, sparse=False, **sizes)
        peaks.append(peak)
        yield Row(f"Peak memory for a block of {count} experts, GB", peak, TARGET, {"estimate": estimate})
    slope = max(0, peaks[1] - peaks[0]) / (EXPERTS[1] - EXPERTS[0])
    yield Row("The same, extrapolated to 256 experts", peaks[1] + slope * (256 - EXPERTS[1]), TARGET)


def ends(scratch: Path, options: argparse.Namespace) -> Iterator[Row]:
    peak, estimate = peak_and_estimate(scratch, options, num_hidden_layers=1)
    yield Row("Peak memory for the embedding, a dense block and the head, GB", peak, TARGET, {"estimate": estimate})


def whole(scratch: Path, options: argparse.Namespace) -> Iterator[Row]:
    peak, estimate = peak_and_estimate(scratch, options, sparse=True, num_hidden_layers=4 if options.toy else 61)
    yield Row("Estimate for all of DeepSeek-V3, on 32 × 256 tokens, GB", estimate, TARGET, {"peak of planning": peak})


def to_block_fp8(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, the scales, and their product. The blocks at the edges may be partial."""
    scale = F.max_pool2d(weight.float().abs()[None], BLOCK, ceil_mode=True)[0] / 448
    factors = scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / factors).to(torch.float8_e4m3fn)
    return codes, scale, (codes.float() * factors).to(weight.dtype)


@torch.no_grad()
def kl(scratch: Path, options: argparse.Namespace) -> Iterator[Row]:
    model = common.language_model(options.toy, dtype=torch.bfloat16)
    coded = {key: value.detach() for key, value in model.named_parameters()}
    floats = dict(coded)
    for key in filter(is_fp8, floats):
        coded[key], coded[f"{key}_scale_inv"], floats[key] = to_block_fp8(floats[key])
    rows = common.token_rows(common.texts(options)[1], 4, options.toy).split(1)
    exact = [model.float()(row).logits[0].log_softmax(dim=1) for row in rows]

    def divergence(name: str, tensors: dict[str, Tensor], settings: dict[str, Any]) -> float:
        (scratch / name).mkdir()
        save_file(tensors, scratch / name / "model.safetensors")
        (scratch / name / "config.json").write_text(json.dumps(model.config.to_diff_dict() | settings))
        with contextlib.redirect_stdout(io.StringIO()):
            main(["quantize", str(scratch / name), "-o", str(scratch / f"{name}-int8"), "--format", options.format])
        int8 = qtensor.from_pretrained(scratch / f"{name}-int8", dtype=torch.float32)
        actual = (int8(row).logits[0].log_softmax(dim=1) for row in rows)
        return sum(
            F.kl_div(*pair, reduction="batchmean", log_target=True).item() for pair in zip(actual, exact, strict=True)
        ) / len(rows)

    ours, baseline = divergence("fp8", coded, {"quantization_config": FP8}), divergence("floats", floats, {})
    yield Row.ratio("SmolLM2-135M KL from a block-FP8 copy / from it dequantized first", ours, baseline, "KL", 1)


MEASURES: dict[str, Callable[[Path, argparse.Namespace], Iterator[Row]]] = {
    "experts": experts,
    "ends": ends,
    "whole": whole,
    "KL": kl,
}


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        scratch = Path(folder)
        (scratch / "text.txt").write_text(common.texts(options)[0])
        for name in [options.only] if options.only else MEASURES:
            yield from MEASURES[name](scratch, options)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=MEASURES, help="take one measure")
    parser.add_argument("--format", default="qtensor", help="the command's --format (default: qtensor)")
    parser.add_argument("--folder", type=Path, help="a folder for the checkpoints (default: the temporary folder)")
    common.run(benchmark, parser)
