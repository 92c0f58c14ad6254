"""Whether 8-bit state changes what is learned: a 2-layer Llama, trained from scratch on the bytes of Python's manual.

    python -m benchmarks.convergence

Drift is the final distance from fp32 AdamW's weights when both get identical gradients, relative to the norm of fp32
AdamW's total update. The curves are drawn to convergence.png in the --output folder.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from qtensor import AdamW8bit

from . import common, peers
from .common import Row

LR, LENGTH, BATCH = 3e-3, 64, 8

OptimizerFactory = Callable[..., torch.optim.Optimizer]


def train(
    make: OptimizerFactory, seed: int, steps: int, followers: Sequence[OptimizerFactory] = ()
) -> tuple[list[float], float, list[float]]:
    """Train, and return the losses, the final held-out loss, and the drift of each follower.

    A follower is an optimizer that is fed this run's gradients.
    """
    data = torch.tensor(list(common.python_manual().encode()))
    training, held_out = data[:-32768], data[-32768:].view(-1, LENGTH)
    model, losses = common.tiny_llama(seed=seed), []
    start = parameters_to_vector(model.parameters()).detach()
    copies = [copy.deepcopy(list(model.parameters())) for _ in followers]
    optimizers = [
        factory(params, lr=LR)
        for factory, params in zip([make, *followers], [model.parameters(), *copies], strict=True)
    ]
    schedules = [torch.optim.lr_scheduler.OneCycleLR(each, LR, steps, cycle_momentum=False) for each in optimizers]
    order = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        batch = training[torch.randint(len(training) - LENGTH, (BATCH, 1), generator=order) + torch.arange(LENGTH)]
        model.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        losses.append(loss.item())
        for params in copies:
            for follower, leader in zip(params, model.parameters(), strict=True):
                follower.grad = leader.grad.clone()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        end: Tensor = parameters_to_vector(model.parameters())
        drifts = [((parameters_to_vector(params) - end).norm() / (end - start).norm()).item() for params in copies]
        return losses, model(held_out, labels=held_out).loss.item(), drifts


def draw(curves: dict[str, list[list[float]]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, runs), style in zip(curves.items(), ["-", "--", ":", "-."], strict=False):
        smoothed = torch.tensor(runs).mean(dim=0).view(-1, 10).mean(dim=1)
        axes.plot(10 * torch.arange(1, len(smoothed) + 1), smoothed, style, label=name)
    axes.set(xlabel="step", ylabel="training loss, mean of the seeds", yscale="log")
    axes.legend()
    figure.savefig(path, dpi=110)


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    steps, seeds = (10, [0]) if options.toy else (1000, [0, 1, 2])
    eight_bit: dict[str, OptimizerFactory] = {"qtensor": AdamW8bit} | ({} if options.no_peers else peers.optimizers())
    runs = {
        "fp32 AdamW": [train(torch.optim.AdamW, seed, steps, [] if seed else [*eight_bit.values()]) for seed in seeds]
    }
    drifts = dict(zip(eight_bit, runs["fp32 AdamW"][0][2], strict=True))
    yield Row("Drift from fp32 AdamW / the norm of its total update", ours := drifts.pop("qtensor"), None, drifts)
    if "bitsandbytes" in drifts:
        yield Row("Drift / bitsandbytes'", ours / drifts["bitsandbytes"], 0.5)

    runs |= {name: [train(make, seed, steps) for seed in seeds] for name, make in eight_bit.items()}
    finals = {name: statistics.mean(final for _, final, _ in results) for name, results in runs.items()}
    gaps = {name: 100 * abs(finals[name] / finals["fp32 AdamW"] - 1) for name in eight_bit}
    yield Row("Final held-out loss, % from fp32 AdamW's", gaps.pop("qtensor"), 0.5, gaps)
    draw(
        {name: [losses for losses, *_ in results] for name, results in runs.items()}, options.output / "convergence.png"
    )


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
