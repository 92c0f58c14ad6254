"""The cost of checkpoints and of `fuse_`, each as a ratio to a baseline that is interleaved with it in one run.

    python -m benchmarks.snapshot [--toy] [--folder DIR]

It reads memory use from /proc, so it needs Linux.
"""

import argparse
import copy
import gc
import itertools
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from qtensor import AdamW8bit, AsyncCheckpointer, fuse_

from . import common, peers
from .common import Row, seconds

ROUNDS = 7
SAVES = 20


class Trainer:
    def __init__(self, model: Any, optimizer: Any, tokens: int) -> None:
        self.model = copy.deepcopy(model).train()
        self.optimizer = optimizer(self.model.parameters(), lr=1e-5)
        self.batch = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))
        for _ in range(2):
            self.iterate()

    def iterate(self) -> None:
        self.model(self.batch, labels=self.batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def stock_save(self, folder: Path) -> Any:
        model, optim = get_state_dict(self.model, self.optimizer)
        return dcp.async_save({"model": model, "optim": optim}, checkpoint_id=folder)


def cost_of_save(trainer: Trainer, save: Callable[[Path], Any], folder: Path) -> list[float]:
    """The seconds inside `save`, lost by the end of the next step, lost in all, and until the folder is complete."""
    usual = statistics.median(seconds(trainer.iterate) for _ in range(3))
    start = time.perf_counter()
    future = save(folder)
    call = time.perf_counter() - start
    lost = [call + seconds(trainer.iterate) - usual]
    while not future.done():
        lost.append(seconds(trainer.iterate) - usual)
    until_complete = time.perf_counter() - start
    future.result()
    shutil.rmtree(folder)
    return [call, lost[0], sum(lost), until_complete]


def time_lost(model: nn.Module, tokens: int, rounds: int, folders: Iterator[Path]) -> Iterator[Row]:
    """Compare our save under AdamW8bit with `dcp.async_save` under fp32 AdamW."""
    ours, stock = Trainer(model, AdamW8bit, tokens), Trainer(model, peers.fused_adamw, tokens)
    with AsyncCheckpointer(fuse_(ours.model, ours.optimizer)) as checkpointer:
        measures = [
            lambda: cost_of_save(ours, checkpointer.save, next(folders)),
            lambda: cost_of_save(stock, stock.stock_save, next(folders)),
        ]
        costs = map(common.column_medians, common.interleave(measures, rounds, flip=True))
    targets = {
        "Time inside save": None,
        "Time lost to the end of the next step": 0.25,
        "Time lost until the folder is complete": None,
        "Time until the folder is complete": None,
    }
    for (measure, target), mine, theirs in zip(targets.items(), *costs, strict=True):
        yield Row.ratio(f"{measure} / dcp.async_save's", mine, theirs, "s", target)


def resident_gb(field: str, process: int | str = "self") -> float:
    return common.resident_bytes(field, process) / 1e9


def host_memory(model: nn.Module, tokens: int, folders: Iterator[Path]) -> Iterator[Row]:
    """Measure host memory over many saves, with the garbage collector off."""
    trainer = Trainer(model, AdamW8bit, tokens)
    buffer = fuse_(trainer.model, trainer.optimizer)
    gc.collect()
    gc.disable()
    before, growth, with_worker = resident_gb("VmRSS"), [], []
    with AsyncCheckpointer(buffer, keep=1) as checkpointer:
        for _ in range(SAVES):
            checkpointer.save(next(folders)).result()
            growth.append(resident_gb("VmRSS") - before)
            with_worker.append(growth[-1] + resident_gb("RssAnon", checkpointer._worker.process.pid))
    gc.enable()
    yield Row.ratio(f"Trainer's growth over {SAVES} saves / the buffer", max(growth), buffer.nbytes / 1e9, "GB", 1.05)
    yield Row.ratio("Growth with the worker's memory, last / first save", with_worker[-1], with_worker[0], "GB", 1.05)


def growth_with_tensors(layers: int, rounds: int, folders: Iterator[Path]) -> Iterator[Row]:
    """Compare two models, one with ten times as many tensors. Linear growth is 10×, and the target allows for noise."""
    models = [nn.Sequential(*(nn.Linear(64, 64) for _ in range(count))) for count in (10 * layers, layers)]

    def fuse(model: nn.Module) -> float:
        model = copy.deepcopy(model)
        return seconds(partial(fuse_, model, AdamW8bit(model.parameters())))

    def save(checkpointer: AsyncCheckpointer) -> list[float]:
        start = time.perf_counter()
        future = checkpointer.save(next(folders))
        call = time.perf_counter() - start
        future.result()
        return [call, time.perf_counter() - start]

    sizes = f"{20 * layers} / {2 * layers} parameters"
    many, few = map(statistics.median, common.interleave([partial(fuse, model) for model in models], rounds, flip=True))
    yield Row.ratio(f"Time in fuse_, {sizes}", many, few, "s", 12)
    large, small = (AsyncCheckpointer(fuse_(model, AdamW8bit(model.parameters())), keep=1) for model in models)
    with large, small:
        samples = common.interleave([partial(save, large), partial(save, small)], rounds, flip=True)
    measures = "Time inside save", "Time until the folder is complete"
    for measure, many, few in zip(measures, *map(common.column_medians, samples), strict=True):
        yield Row.ratio(f"{measure}, {sizes}", many, few, "s", 12)


def iteration_time(model: nn.Module, optimizer: Any, name: str, tokens: int, rounds: int) -> Row:
    fused, plain = Trainer(model, optimizer, tokens), Trainer(model, optimizer, tokens)
    buffer = fuse_(fused.model, fused.optimizer)
    times = common.median_times({"fused": fused.iterate, "plain": plain.iterate}, rounds, flip=True)
    measure = f"Iteration time, fused / unfused, {name}, {buffer.nbytes / 1e9:.2f} GB"
    return Row.ratio(measure, times["fused"], times["plain"], "s", 1.02)


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    rounds, tokens = options.rounds or (1 if options.toy else ROUNDS), options.tokens
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    model = common.language_model(options.toy)
    print(f"{'A toy model' if options.toy else common.MODEL} in fp32, {tokens} tokens a step")
    with tempfile.TemporaryDirectory(dir=options.folder) as parent:
        folders = (Path(parent, str(number)) for number in itertools.count())
        yield from time_lost(model, tokens, rounds, folders)
        yield from host_memory(model, tokens, folders)
        yield from growth_with_tensors(10 if options.toy else 150, rounds, folders)
    yield iteration_time(model, AdamW8bit, "AdamW8bit", tokens, 4 * rounds)
    yield iteration_time(model, peers.fused_adamw, "torch.optim.AdamW", tokens, 4 * rounds)


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    options = common.parser(description)
    options.add_argument("--folder", type=Path, help="a folder on the disk to measure (default: the temporary folder)")
    options.add_argument("--rounds", type=int, help=f"measurements of each side (default: {rounds}, or 1 with --toy)")
    options.add_argument("--tokens", type=int, default=64, help="per step; a short step adds less noise to time lost")
    return options


if __name__ == "__main__":
    common.run(benchmark, parser(__doc__, ROUNDS))
