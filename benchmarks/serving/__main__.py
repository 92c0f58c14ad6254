"""Run our exports and shards in a real vLLM, and compare its log-probabilities with qtensor's.

    python -m benchmarks.serving --python PYTHON_WITH_VLLM [--checks CHECK ...] [--families NAME ...]

`model` serves SmolLM2-135M, whole and from shards at 3 ranks. `families` serves a tiny model of each family.
`shards` gives each family to vLLM's two loaders at 2 ranks, which must fill each rank with the same values.
`drafts` compares the logits of a tiny model's draft, served from the export and from its float source.
`pooling` serves an embedder and a reranker, and compares them with the float models in sentence-transformers.
The exports and vLLM's logs stay in the --output folder.
"""

import argparse
import copy
import json
import math
import shlex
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
from transformers import AutoConfig, AutoTokenizer

import qtensor
from qtensor.formats.engines.families import FAMILIES
from qtensor.formats.serving import VLLM, export_commands
from qtensor.formats.vllm_shards.writer import shard

from .. import common, tasks
from ..common import Row
from .tiny_models import OPTIONS, VOCABULARY, save_with_draft, tiny_model

PROMPT = "The capital of France is"
NOISE_TARGET = 1.5  # two independent roundings to int8 differ by √2 times the error of one
DRAFT_TARGET = 0.1  # it reads the int8 model's hidden state. One that was not loaded is off by more than 1.
WITH_DRAFTS = ("deepseek_v3", "glm4_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe")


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
        jobs.add(name, jobs.folder / name, _text_only(model.config), rows=rows.tolist(), prompt=[3, 4, 5], new_tokens=4)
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
        jobs.add(name, whole, {}, action="load", shards=f"{whole}-shards" if is_shardable else None, ranks=2)
    for name, results in jobs.run():
        wrong = [key for result in results for key in result["differing"] + result["unfilled"]]
        if results:
            digests[name] = zlib.crc32(json.dumps(results[-1]["tensors"], sort_keys=True).encode())
        yield Row(
            f"{name}: tensors that differ or stay empty {wrong[:1] or ''}", len(wrong) if results else math.inf, 0
        )
    (jobs.folder / "digests.json").write_text(json.dumps(digests, indent=1))


def drafts(options: argparse.Namespace) -> Iterator[Row]:
    jobs, names = Jobs(options, "drafts"), [name for name in options.families if name in WITH_DRAFTS]
    rows = torch.randint(3, VOCABULARY - 4, (8, 32), generator=torch.Generator().manual_seed(0)).tolist()
    for name in names:
        save_with_draft(name, source := jobs.folder / f"{name}-float")
        skip = [] if name == "qwen3_5" else ["--skip=*.experts"]  # the CPU backend needs AMX for int8 experts
        export = tasks.quantize(source, jobs.folder / name, "--format=compressed-tensors", *skip)
        words = shlex.split(export_commands(export)[VLLM])
        settings = {"speculative_config": json.loads(words[words.index("--speculative-config") + 1])}
        settings |= _text_only(AutoConfig.from_pretrained(source))
        settings["enable_prefix_caching"] = False  # with linear attention, it needs Triton
        for folder in (source, export):
            jobs.add(folder.name, folder, settings, action="draft", rows=rows)
    served = {name: _outputs(results) for name, results in jobs.run()}
    for name in names:
        actual, expected = served[name], served[f"{name}-float"]
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        yield Row(f"{name}: the draft's median error, export against source", errors.median().item(), DRAFT_TARGET)


def pooling(options: argparse.Namespace) -> Iterator[Row]:
    """A float block, and a mix of static and per-token layers, are listed by name, which vLLM has to recognize."""
    jobs, expected = Jobs(options, "pooling"), {}
    calibration, evaluation = common.texts(options)
    (text := jobs.folder / "calibration.txt").write_text(calibration)
    recipes = {
        "no options": [],
        "a float block": ["--skip=*.layer.0"],
        "static": ["--static", f"--calibration={text}", "--samples=8"],
    }
    for task in (tasks.EMBEDDER, tasks.RERANKER):
        inputs = task.inputs(evaluation)
        exact = task.run(task.model, inputs)
        for recipe, flags in recipes.items():
            name = f"{task.name}, {recipe}"
            export = tasks.quantize(task.model, jobs.folder / name, "--format=compressed-tensors", *flags)
            settings = {"runner": "pooling", "skip_tokenizer_init": False, "max_model_len": 256}
            jobs.add(name, export, settings, action="pool", inputs=inputs)
            expected[name] = task, exact, task.distance(task.run(str(export), inputs), exact)
    for name, results in jobs.run():
        task, exact, weights_only = expected[name]
        distance = task.distance(_outputs(results), exact) if results else math.inf
        yield Row(f"{name}: {task.measure}", distance, task.target, {"with float inputs": weights_only})


def _outputs(results: list[dict[str, Any]]) -> Tensor:
    return torch.tensor(results[0]["outputs"] if results else [[math.nan]])


def _text_only(config: Any) -> dict[str, Any]:
    return {"language_model_only": True} if hasattr(config, "vision_config") else {}


CHECKS = {"model": real_model, "families": families, "shards": shards, "drafts": drafts, "pooling": pooling}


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
