"""Run our exports and shards in a real vLLM, and compare its log-probabilities with qtensor's.

    python -m benchmarks.serving --python PYTHON_WITH_VLLM [--checks model families shards] [--families NAME ...]

`model` serves SmolLM2-135M, whole and from shards at 3 ranks. `families` serves a tiny model of each family.
`shards` gives each family to vLLM's two loaders at 2 ranks, which must fill each rank with the same values.
The exports and vLLM's logs stay in the --output folder.
"""

import argparse
import copy
import json
import math
import shutil
import subprocess
import sys
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import qtensor
from qtensor.formats.engines.families import FAMILIES
from qtensor.formats.vllm_shards.writer import shard

from .. import common
from ..common import Row
from .tiny_models import OPTIONS, VOCABULARY, tiny_model

PROMPT = "The capital of France is"
NOISE_TARGET = 1.5  # two independent roundings to int8 differ by √2 times the error of one


class Jobs:
    """Work for vLLM, which runs in a Python of its own because it pins other versions of our dependencies."""

    def __init__(self, options: argparse.Namespace, name: str) -> None:
        self.folder, self._python = (options.output / "serving" / name).resolve(), options.python
        self._jobs: dict[str, dict[str, Any]] = {}
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def add(self, name: str, folder: Path, options: dict[str, Any], **job: Any) -> None:
        self._jobs[name] = {"stem": str(self.folder / name), "folder": str(folder), "options": options} | job

    def run(self) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        """Yield each job's name and its ranks' results, or no results if it failed."""
        (listing := self.folder / "jobs.json").write_text(json.dumps(list(self._jobs.values())))
        subprocess.run([self._python, "-P", Path(__file__).with_name("worker.py"), listing], check=True)
        for name, job in self._jobs.items():
            paths = [Path(f"{job['stem']}.{rank}.json") for rank in range(job.get("ranks", 1))]
            results = [json.loads(path.read_text()) if path.exists() else {"error": "it crashed"} for path in paths]
            if error := next((result["error"] for result in results if "error" in result), None):
                print(f"{name} failed in vLLM: {error[:300]}")
            yield name, [] if error else results


@torch.no_grad()
def log_probs(model: Any, rows: Tensor) -> Tensor:
    logits = (model(row[None], use_cache=False).logits[0, :-1].float() for row in rows)
    return torch.stack(
        [own.log_softmax(-1).gather(-1, row[1:, None])[:, 0] for own, row in zip(logits, rows, strict=True)]
    )


def agreement(name: str, results: list[dict[str, Any]], ours: Tensor, exact: Tensor) -> Row:
    """The mean distance from vLLM's log-probabilities to ours, over that from ours to the float model's."""
    served = torch.tensor(results[0]["log_probs"]) if results else torch.tensor(math.inf)
    pairs = {"vLLM to ours": (served, ours), "ours to float": (ours, exact), "vLLM to float": (served, exact)}
    distances = {label: (first - second).abs().mean().item() for label, (first, second) in pairs.items()}
    return Row(
        f"{name}: vLLM to ours / ours to float",
        distances["vLLM to ours"] / distances["ours to float"],
        NOISE_TARGET,
        distances,
    )


def real_model(options: argparse.Namespace) -> Iterator[Row]:
    jobs, expected, tokenizer = Jobs(options, "model"), dict[str, Tensor](), AutoTokenizer.from_pretrained(common.MODEL)
    calibration, rows = (common.token_rows(text, 4, toy=False) for text in common.texts(options))
    original, batches = common.language_model(toy=False), list(calibration.split(1))
    exact, task = log_probs(original, rows), {"rows": rows.tolist(), "prompt": tokenizer(PROMPT).input_ids}
    recipes: dict[str, Any] = {
        "static": qtensor.Int8StaticConfig(batches),
        "per-token": qtensor.Int8DynamicConfig(calibration=batches),
    }
    for recipe, config in recipes.items():
        qtensor.quantize_(model := copy.deepcopy(original), config)
        qtensor.export(model, whole := jobs.folder / recipe, dtype=torch.bfloat16)
        shard(whole, shards := jobs.folder / f"{recipe}-shards", 3)
        jobs.add(recipe, whole, {}, new_tokens=16, **task)
        sharded = {"load_format": "sharded_state", "tensor_parallel_size": 3}
        jobs.add(f"{recipe}, 3 shards", shards, sharded, new_tokens=16, **task)
        expected |= dict.fromkeys([recipe, f"{recipe}, 3 shards"], log_probs(model, rows))
    del original, model
    for name, results in jobs.run():
        for result in results:
            print(f"vLLM {result['version']}, {name}: {PROMPT + tokenizer.decode(result['generated'])!r}")
        yield agreement(f"SmolLM2-135M, {name}", results, expected[name], exact)


def families(options: argparse.Namespace) -> Iterator[Row]:
    jobs, expected = Jobs(options, "families"), {}
    rows, *batches = torch.randint(3, VOCABULARY - 4, (3, 4, 64), generator=torch.Generator().manual_seed(0))
    for name in options.families:
        exact, model = log_probs(tiny_model(name, torch.float32), rows), tiny_model(name)
        qtensor.quantize_(model, qtensor.Int8StaticConfig(batches))
        qtensor.export(model, jobs.folder / name)
        jobs.add(name, jobs.folder / name, _text_only(model), rows=rows.tolist(), prompt=[3, 4, 5], new_tokens=4)
        expected[name] = log_probs(model, rows), exact
    for name, results in jobs.run():
        yield agreement(name, results, *expected[name])


def shards(options: argparse.Namespace) -> Iterator[Row]:
    """Also write digests.json, of what vLLM's default loader gave the last rank. The tests hold our shards to it."""
    jobs, digests = Jobs(options, "shards"), {}
    for name in options.families:
        qtensor.quantize_(model := tiny_model(name), qtensor.Int8DynamicConfig())
        qtensor.export(model, whole := jobs.folder / name)
        if is_shardable := name in FAMILIES and FAMILIES[name].is_shardable:
            shard(whole, jobs.folder / f"{name}-shards", 2)
        jobs.add(name, whole, {}, shards=f"{whole}-shards" if is_shardable else None, ranks=2)
    for name, results in jobs.run():
        wrong = [key for result in results for key in result["differing"] + result["unfilled"]]
        if results:
            digests[name] = zlib.crc32(json.dumps(results[-1]["tensors"], sort_keys=True).encode())
        yield Row(
            f"{name}: tensors that differ or stay empty {wrong[:1] or ''}", len(wrong) if results else math.inf, 0
        )
    (jobs.folder / "digests.json").write_text(json.dumps(digests, indent=1))


def _text_only(model: Any) -> dict[str, Any]:
    return {"language_model_only": True} if hasattr(model.config, "vision_config") else {}


CHECKS = {"model": real_model, "families": families, "shards": shards}


def main(options: argparse.Namespace) -> Iterator[Row]:
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    if subprocess.run([options.python, "-c", probe], check=False).returncode:
        sys.exit(f"{options.python} does not have vLLM. Name a Python that does with --python.")
    warnings.filterwarnings("ignore", r"\d+ of the exported weights")
    for check in options.checks:
        yield from CHECKS[check](options)


if __name__ == "__main__":
    arguments = common.parser(__doc__)
    arguments.add_argument("--python", default=sys.executable, help="the Python that has vLLM")
    arguments.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    arguments.add_argument("--families", nargs="+", choices=OPTIONS, default=list(OPTIONS), metavar="NAME")
    common.run(main, arguments)
