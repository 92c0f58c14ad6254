"""The accuracy that a user gets with no options, beside that of bitsandbytes and torchao.

    python -m benchmarks.defaults --calibration FILE --evaluation FILE [--only PART ...]

KL is as in benchmarks.accuracy, on 4 × 256 tokens. The part `order` calibrates the command on a file of three topics,
once sorted and once shuffled. Each other model's part compares `Int8DynamicConfig()` with `rotate=False`.
"""

import argparse
import contextlib
import importlib.util
import inspect
import io
import json
import random
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import qtensor
from qtensor import Int8DynamicConfig, QTensorConfig, cli, quantize_

from . import common, peers
from .accuracy import MAIN, Evaluator, modified_copy, torchao_in_floats
from .common import Row
from .subjects import SUBJECTS

PARTS = ["python", "command", "order", *(name for name in SUBJECTS if name != MAIN)]
_RECORDS, _RECORD_TOKENS = 64, 128  # of each topic


def load(folder: Path, config: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def from_command(folder: Path, *flags: object) -> Any:
    output = folder.with_name("command")
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main(["quantize", *map(str, (folder, "-o", output, "--overwrite", *flags))]):
            raise SystemExit("The command failed.")
    return qtensor.from_pretrained(output)


def in_python(folder: Path, evaluator: Evaluator, theirs: dict[str, float]) -> Iterator[Row]:
    model = load(folder, QTensorConfig())
    yield Row(f"{MAIN} KL, QTensorConfig()", figure := evaluator.distance(model), 0.012, theirs)
    with warnings.catch_warnings(action="ignore"):
        qtensor.export(model, exported := folder.with_name("exported"))
    yield Row(f"{MAIN} KL, that model exported", evaluator.distance(qtensor.from_pretrained(exported)), 0.020)
    unrotated = evaluator.distance(load(folder, QTensorConfig(Int8DynamicConfig(rotate=False))))
    yield Row.ratio(f"{MAIN}: default / rotate=False", figure, unrotated, "distance", 1)


def other_libraries(folder: Path, model: Any, evaluator: Evaluator) -> Iterator[tuple[str, float]]:
    if importlib.util.find_spec("bitsandbytes"):
        with warnings.catch_warnings(action="ignore"):  # of a cast in every layer
            figure = evaluator.distance(load(folder, transformers.BitsAndBytesConfig(load_in_8bit=True)))
        yield "bitsandbytes", figure
    with torchao_in_floats():
        figure = evaluator.distance(modified_copy(model, peers.torchao_dynamic_))
    yield "torchao", figure


def order(options: argparse.Namespace, folder: Path, model: Any) -> Iterator[Row]:
    """The topics are prose, source code and a manual. One record of each is kept out of the file, to evaluate on."""
    texts = common.texts(options)[0], inspect.getsource(inspect), common.python_manual()[-100_000:]
    topics = [common.token_rows(text[:100_000], _RECORDS + 1, options.toy, length=_RECORD_TOKENS) for text in texts]
    evaluator = Evaluator(model, [{"input_ids": rows[:1]} for rows in topics])
    records = [json.dumps({"input_ids": ids}) for rows in topics for ids in rows[1:].tolist()]
    file = folder.with_name("calibration.jsonl")
    sizes = "--samples", options.samples, "--sequence-length", _RECORD_TOKENS
    for scales, flags in {"per-token": (), "static": ("--static",)}.items():
        figures = []
        for lines in (records, random.Random(0).sample(records, len(records))):
            file.write_text("\n".join(lines))
            figures.append(evaluator.distance(from_command(folder, "--calibration", file, *sizes, *flags)))
        yield Row.ratio(f"{MAIN} KL from a sorted file / shuffled, {scales}", figures[0], figures[1], "KL", 1.3)


def against_unrotated(options: argparse.Namespace, name: str) -> Row:
    model, _, evaluation = SUBJECTS[name](options)
    evaluator = Evaluator(model, evaluation[: len(evaluation) // 2 or 1])
    configs = Int8DynamicConfig(), Int8DynamicConfig(rotate=False)
    default, unrotated = (evaluator.distance(modified_copy(model, quantize_, config)) for config in configs)
    return Row.ratio(f"{name}: default / rotate=False", default, unrotated, "distance", 1)


def main_model(options: argparse.Namespace, parts: list[str], folder: Path) -> Iterator[Row]:
    model = common.language_model(options.toy)
    model.save_pretrained(folder)  # in fp32, so that nothing below needs a dtype
    evaluator = Evaluator(model, [{"input_ids": common.token_rows(common.texts(options)[1][:20_000], 4, options.toy)}])
    if "python" in parts:
        theirs = {} if options.no_peers else dict(other_libraries(folder, model, evaluator))
        yield from in_python(folder, evaluator, theirs)
    if "command" in parts:
        yield Row(f"{MAIN} KL, the command", evaluator.distance(from_command(folder)), 0.002)
        exported = from_command(folder, "--format", "compressed-tensors")
        yield Row(f"{MAIN} KL, the command with --format compressed-tensors", evaluator.distance(exported), 0.013)
    if "order" in parts:
        yield from order(options, folder, model)


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    parts = options.only or (PARTS[:3] if options.toy else PARTS)
    if set(parts) - SUBJECTS.keys():
        with tempfile.TemporaryDirectory() as scratch:
            yield from main_model(options, parts, Path(scratch) / "float")
    for name in filter(SUBJECTS.__contains__, parts):
        if name == "whisper-tiny" and not shutil.which("espeak-ng"):
            print("whisper-tiny is left out: install espeak-ng to speak its inputs.")
        else:
            yield against_unrotated(options, name)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--samples", type=int, default=16, help="the command's --samples, in the part `order`")
    common.run(benchmark, parser)
