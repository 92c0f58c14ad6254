"""The peak memory and the time of `qtensor quantize`, which works block by block.

    python -m benchmarks.streaming [--toy] [--only growth|8B|time|calibrated-time] [--folder DIR]

Each run of the command is a fresh process. Its peak is the whole resident size, with the interpreter and mapped files.
That is read from /proc, so it needs Linux. The 8B model needs 32 GB of disk.
"""

import argparse
import contextlib
import functools
import io
import multiprocessing
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from qtensor.cli import main
from qtensor.io.safetensors_reader import TensorSpec
from qtensor.io.safetensors_writer import MAX_PART_SIZE, PartWriter, part_name, size_of, write_index

from . import common
from .common import Row

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "num_attention_heads": 32}
SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 8000, "num_attention_heads": 16}
TOY = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256, "num_attention_heads": 8}
SHORT_CALIBRATION = ("--samples", "2", "--sequence-length", "64")


def write_tokenizer(folder: Path) -> None:
    """Write a tokenizer of bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(
        models.BPE({char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def write_checkpoint(folder: Path, blocks: int, sizes: dict[str, int]) -> int:
    """Write a bf16 Llama whose matrices repeat one piece of noise, with a tokenizer. Return its size."""
    from transformers import LlamaConfig, LlamaForCausalLM

    write_tokenizer(folder)
    config = LlamaConfig(num_hidden_layers=blocks, num_key_value_heads=8, dtype=torch.bfloat16, **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        specs = {key: TensorSpec.of(value) for key, value in LlamaForCausalLM(config).bfloat16().state_dict().items()}
    noise = (torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    with PartWriter(folder, functools.partial(part_name, "model"), specs, MAX_PART_SIZE) as writer:
        for key in writer.order:
            count = torch.Size(shape := specs[key].shape).numel()
            values = noise if len(shape) > 1 else torch.ones(count, dtype=torch.bfloat16)
            for start in range(0, count, len(values)):
                writer.append(values[: count - start])
    write_index(folder, "model", writer.parts)
    return size_of(specs)


def run_command(arguments: list[str]) -> tuple[float, int]:
    statuses = []
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = common.seconds(lambda: statuses.append(main(arguments)))
    if statuses != [0]:
        raise RuntimeError(f"qtensor {' '.join(arguments)} failed.")
    return seconds, common.resident_bytes("VmHWM")


def quantize(model: Path | str, scratch: Path, *flags: object) -> tuple[float, int]:
    """Run the command in a fresh process, and return its seconds and its peak memory."""
    arguments = ["quantize", model, "-o", scratch / "output", *flags]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        result = fresh_process.submit(run_command, list(map(str, arguments))).result()
    shutil.rmtree(scratch / "output")
    return result


def size_and_peak(scratch: Path, blocks: int, sizes: dict[str, int]) -> tuple[int, int]:
    size = write_checkpoint(scratch / "model", blocks, sizes)
    _, peak = quantize(scratch / "model", scratch, "--calibration", scratch / "text.txt", *SHORT_CALIBRATION)
    shutil.rmtree(scratch / "model")
    return size, peak


def growth(scratch: Path, toy: bool) -> Row:
    (small, low), (large, high) = (size_and_peak(scratch, blocks, TOY if toy else SMALL) for blocks in (4, 40))
    figures = {"MB at 4 blocks": low / 1e6, "MB at 40": high / 1e6, "MB of checkpoint added": (large - small) / 1e6}
    return Row(
        "Peak memory added per byte of checkpoint, from 4 blocks to 40", (high - low) / (large - small), 0.1, figures
    )


def llama_8b(scratch: Path, toy: bool) -> Row:
    size, peak = size_and_peak(scratch, 2 if toy else 32, TOY if toy else LLAMA_8B)
    return Row("Peak memory for a bf16 Llama of 8B parameters, GB", peak / 1e9, 4, {"GB of checkpoint": size / 1e9})


def time_ratio(scratch: Path, toy: bool, *, with_text: bool) -> Row:
    if toy:
        write_checkpoint(scratch / "toy", 2, TOY)
    flags = ["--calibration", scratch / "text.txt"] if with_text else []
    run = functools.partial(quantize, scratch / "toy" if toy else common.MODEL, scratch, *flags)
    results = common.interleave([run, functools.partial(run, "--in-memory")], 1 if toy else 3, warmup=0, flip=True)
    ours, in_memory = (statistics.median(seconds for seconds, _ in own) for own in results)
    return Row.ratio(
        f"Time / that with --in-memory, {'on text' if with_text else 'by default'}", ours, in_memory, "s", 1.5
    )


MEASURES: dict[str, Callable[[Path, bool], Row]] = {
    "growth": growth,
    "8B": llama_8b,
    "time": functools.partial(time_ratio, with_text=False),
    "calibrated-time": functools.partial(time_ratio, with_text=True),
}


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        scratch = Path(folder)
        (scratch / "text.txt").write_text(common.texts(options)[0])
        size_and_peak(scratch, 1, TOY)  # compiling the kernels takes time and memory, once on a machine
        for name in [options.only] if options.only else MEASURES:
            yield MEASURES[name](scratch, options.toy)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=MEASURES, help="take one measure")
    parser.add_argument("--folder", type=Path, help="a folder for the checkpoints (default: the temporary folder)")
    common.run(benchmark, parser)
