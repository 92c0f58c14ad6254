"""The time that training loses to a save of Hugging Face's Trainer, with `set_trainer_checkpointer` and without.

python -m benchmarks.trainer_save [--toy] [--folder DIR]
"""

import argparse
import copy
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from qtensor import set_trainer_checkpointer, set_trainer_optimizer

from . import common, snapshot
from .common import Row

ROUNDS = 2
USUAL_STEPS = 3
SAVES = 2  # in each run, after one that warms up


class SaveTimer(TrainerCallback):
    """Times some usual steps, asks for a save, and times the steps until its folder is complete."""

    def __init__(self, trainer: Trainer) -> None:
        self.costs: list[tuple[float, float]] = []  # lost to the end of the next step, and in all
        self._trainer = trainer
        self._plan = self._measure()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        next(self._plan, None)

    def _measure(self) -> Iterator[None]:
        trainer = self._trainer
        for _ in range(1 + SAVES):
            ends = [time.perf_counter()]
            for _ in range(USUAL_STEPS):
                yield
                ends.append(time.perf_counter())
            folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
            trainer.control.should_save = True
            while not folder.exists():
                yield
                ends.append(time.perf_counter())
            steps = [end - start for start, end in itertools.pairwise(ends)]
            lost = [step - statistics.median(steps[:USUAL_STEPS]) for step in steps[USUAL_STEPS:]]
            self.costs.append((lost[0], sum(lost)))
        trainer.control.should_training_stop = True


def costs_of_saves(model: Any, options: argparse.Namespace, *setups: Any) -> list[tuple[float, float]]:
    ids = torch.randint(model.config.vocab_size, (options.tokens,), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        settings = {"max_steps": 10**6, "save_steps": 10**6, "logging_strategy": "no", "save_total_limit": 1}
        arguments = TrainingArguments(
            folder, use_cpu=True, report_to=[], disable_tqdm=True, per_device_train_batch_size=1, **settings
        )
        trainer = Trainer(copy.deepcopy(model), arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 1000)
        for setup in setups:
            setup(trainer)
        timer = SaveTimer(trainer)
        trainer.add_callback(timer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return timer.costs[1:]


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    model = common.language_model(options.toy)
    print(f"{'A toy model' if options.toy else common.MODEL} in fp32, {options.tokens} tokens a step")
    sides = [(set_trainer_optimizer, set_trainer_checkpointer), (), (set_trainer_optimizer,)]
    measures = [functools.partial(costs_of_saves, model, options, *setups) for setups in sides]
    runs = common.interleave(measures, options.rounds or (1 if options.toy else ROUNDS), warmup=0, flip=True)
    ours, stock, with_8bit = (common.column_medians(itertools.chain(*samples)) for samples in runs)
    yield Row.ratio("Time lost to the end of the next step / stock Trainer's", ours[0], stock[0], "s", 0.25)
    yield Row.ratio("The same / that of stock saves of AdamW8bit", ours[0], with_8bit[0], "s")
    yield Row.ratio("Time lost until the folder is complete / stock Trainer's", ours[1], stock[1], "s")


if __name__ == "__main__":
    common.run(benchmark, snapshot.parser(__doc__, ROUNDS))
