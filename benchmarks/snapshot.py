"""What checkpoints and fusing cost, each as a ratio to a peer that takes turns with it in the same run.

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
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from qtensor import AdamW8bit, AsyncCheckpointer, fuse_

from .common import MODEL, resident_bytes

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


def fused_adamw(params: Any, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=lr, fused=True)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turns(rounds: int, *measures: Callable[[], list[float]]) -> list[list[float]]:
    """The medians of what each measure returns. The order flips every round, and the first round is dropped."""
    samples: list[list[list[float]]] = [[] for _ in measures]
    for turn in range(rounds + 1):
        for index in range(len(measures))[:: -1 if turn % 2 else 1]:
            samples[index].append(measures[index]())
    return [[statistics.median(column) for column in zip(*rows[1:], strict=True)] for rows in samples]


def report(what: str, ours: float, peer: float, unit: str, target: float | None = None) -> None:
    verdict = "" if target is None else f"target ≤ {target:.2f}×, {'met' if ours <= target * peer else 'MISSED'}"
    print(f"  {what:<44}{ours:9.3f} /{peer:9.3f} {unit:<3}= {ours / peer:5.2f}×  {verdict}", flush=True)


def cost_of_save(trainer: Trainer, save: Callable[[Path], Any], folder: Path) -> list[float]:
    """Seconds in the call, lost by the end of the next step, and lost by the time the folder is complete."""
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


def time_lost(model: nn.Module, tokens: int, rounds: int, folders: Iterator[Path]) -> None:
    print("A save: ours with AdamW8bit / dcp.async_save with fp32 AdamW")
    ours, stock = Trainer(model, AdamW8bit, tokens), Trainer(model, fused_adamw, tokens)
    with AsyncCheckpointer(fuse_(ours.model, ours.optimizer)) as checkpointer:
        costs = in_turns(
            rounds,
            lambda: cost_of_save(ours, checkpointer.save, next(folders)),
            lambda: cost_of_save(stock, stock.stock_save, next(folders)),
        )
    rows = {
        "in the call": None,
        "lost, to the end of the next step": 0.25,
        "lost, until the folder is complete": None,
        "until the folder is complete": None,
    }
    for (what, target), mine, theirs in zip(rows.items(), *costs, strict=True):
        report(what, mine, theirs, "s", target)


def resident_gb(field: str, process: int | str = "self") -> float:
    return resident_bytes(field, process) / 1e9


def host_memory(model: nn.Module, tokens: int, folders: Iterator[Path]) -> None:
    print(f"Host memory over {SAVES} saves, with the garbage collector off")
    trainer = Trainer(model, AdamW8bit, tokens)
    buffer = fuse_(trainer.model, trainer.optimizer)
    gc.collect()
    gc.disable()
    before, trainer_growth, worker_own = resident_gb("VmRSS"), [], []
    with AsyncCheckpointer(buffer, keep=1) as checkpointer:
        for _ in range(SAVES):
            checkpointer.save(next(folders)).result()
            trainer_growth.append(resident_gb("VmRSS") - before)
            worker_own.append(resident_gb("RssAnon", checkpointer._worker.process.pid))
    gc.enable()
    totals = [sum(pair) for pair in zip(trainer_growth, worker_own, strict=True)]
    report("the trainer's growth / the buffer", max(trainer_growth), buffer.nbytes / 1e9, "GB", 1.05)
    report("with the worker's own: last / first save", totals[-1], totals[0], "GB", 1.05)


def growth_with_tensors(layers: int, rounds: int, folders: Iterator[Path]) -> None:
    print(f"{20 * layers} parameters / {2 * layers} of the same size (linear is 10×; the target allows for noise)")
    models = [nn.Sequential(*(nn.Linear(64, 64) for _ in range(count))) for count in (10 * layers, layers)]

    def fuse(model: nn.Module) -> list[float]:
        model = copy.deepcopy(model)
        optimizer = AdamW8bit(model.parameters())
        return [seconds(lambda: fuse_(model, optimizer))]

    def save(checkpointer: AsyncCheckpointer) -> list[float]:
        start = time.perf_counter()
        future = checkpointer.save(next(folders))
        call = time.perf_counter() - start
        future.result()
        return [call, time.perf_counter() - start]

    (many,), (few,) = in_turns(rounds, lambda: fuse(models[0]), lambda: fuse(models[1]))
    report("fuse_", many, few, "s", 12)
    large, small = (AsyncCheckpointer(fuse_(model, AdamW8bit(model.parameters())), keep=1) for model in models)
    with large, small:
        costs = in_turns(rounds, lambda: save(large), lambda: save(small))
    for what, many, few in zip(("in the call to save", "until the folder is complete"), *costs, strict=True):
        report(what, many, few, "s", 12)


def iteration_time(model: nn.Module, optimizer: Any, name: str, tokens: int, rounds: int) -> None:
    fused, plain = Trainer(model, optimizer, tokens), Trainer(model, optimizer, tokens)
    buffer = fuse_(fused.model, fused.optimizer)
    (ours,), (peer,) = in_turns(rounds, lambda: [seconds(fused.iterate)], lambda: [seconds(plain.iterate)])
    report(f"{name}, {buffer.nbytes / 1e9:.2f} GB", ours, peer, "s", 1.02)


def load_model(toy: bool) -> nn.Module:
    import transformers

    if not toy:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what checkpoints and fusing cost.")
    parser.add_argument("--toy", action="store_true", help="a quick rehearsal, whose figures mean nothing")
    parser.add_argument("--folder", type=Path, help="where to write, if not in the temporary folder")
    parser.add_argument("--rounds", type=int, help="turns for each side (default: 7, or 1 with --toy)")
    parser.add_argument("--tokens", type=int, default=64, help="a short step keeps its own noise out of the loss")
    arguments = parser.parse_args()
    rounds, tokens = arguments.rounds or (1 if arguments.toy else 7), arguments.tokens
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    model = load_model(arguments.toy)
    name = "A toy model" if arguments.toy else MODEL
    print(f"{name} in fp32, {tokens} tokens a step, {torch.get_num_threads()} threads, torch {torch.__version__}")

    with tempfile.TemporaryDirectory(dir=arguments.folder) as parent:
        folders = (Path(parent, str(number)) for number in itertools.count())
        time_lost(model, tokens, rounds, folders)
        host_memory(model, tokens, folders)
        growth_with_tensors(10 if arguments.toy else 150, rounds, folders)
    print("A training iteration: fused / unfused")
    iteration_time(model, AdamW8bit, "AdamW8bit", tokens, 4 * rounds)
    iteration_time(model, fused_adamw, "torch.optim.AdamW", tokens, 4 * rounds)


if __name__ == "__main__":
    main()
