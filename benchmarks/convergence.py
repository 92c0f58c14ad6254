"""Whether 8-bit state changes what is learned: a 2-layer Llama, trained from scratch on the bytes of Python's manual.

    python -m benchmarks.convergence

Drift is the final distance from the fp32 optimizer's weights when both get identical gradients, relative to the norm of
its total update. Muon is paired with AdamW. AdamW's curves are drawn to convergence.png in the --output folder.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from qtensor import AdamW8bit, Lion8bit, Muon8bit, SGD8bit

from . import common, peers
from .common import Row

LR, LENGTH, BATCH = 3e-3, 64, 8
LION_LR = 2e-4  # from 3e-4 up, nudging fp32 Lion's weights moves its own final loss by more than the target

Recipe = Callable[[nn.Module], list[Optimizer]]


def alone(kind: Callable[..., Optimizer], lr: float = LR, **options: float) -> Recipe:
    return lambda model: [kind(model.parameters(), lr=lr, **options)]


def paired(muon: Callable[..., Optimizer], adamw: Callable[..., Optimizer]) -> Recipe:
    def recipe(model: nn.Module) -> list[Optimizer]:
        matrices, others = peers.hidden_matrices(model)
        return [muon(matrices, lr=LR, adjust_lr_fn="match_rms_adamw"), adamw(others, lr=LR)]

    return recipe


def nudged(recipe: Recipe) -> Recipe:
    """The same run from weights that are a few ULPs away, which shows how far chance alone moves the final loss."""

    def nudge(model: nn.Module) -> list[Optimizer]:
        for param in model.parameters():
            param.detach().mul_(1 + 1e-6 * torch.randn_like(param))
        return recipe(model)

    return nudge


# Each optimizer in fp32 and in 8 bits.
TWINS = {
    "Muon": (paired(torch.optim.Muon, torch.optim.AdamW), paired(Muon8bit, AdamW8bit)),
    "SGD": (alone(torch.optim.SGD, 0.1, momentum=0.9), alone(SGD8bit, 0.1, momentum=0.9)),
    "Lion": (alone(peers.Lion, LION_LR, weight_decay=0.05), alone(Lion8bit, LION_LR, weight_decay=0.05)),
}


def train(
    recipe: Recipe, seed: int, steps: int, followers: Sequence[Recipe] = ()
) -> tuple[list[float], float, list[float]]:
    """Train, and return the losses, the final held-out loss, and the drift of each follower.

    A follower is fed this run's gradients.
    """
    data = torch.tensor(list(common.python_manual().encode()))
    training, held_out = data[:-32768], data[-32768:].view(-1, LENGTH)
    model, losses = common.tiny_llama(seed=seed), []
    start = parameters_to_vector(model.parameters()).detach()
    models = [copy.deepcopy(model) for _ in followers]
    copies = [list(each.parameters()) for each in models]
    optimizers = [each for make, its in zip([recipe, *followers], [model, *models], strict=True) for each in make(its)]
    schedules = [OneCycleLR(each, each.defaults["lr"], steps, cycle_momentum=False) for each in optimizers]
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
    for name in options.optimizers:
        yield from adamw_rows(options, steps, seeds) if name == "AdamW" else twin_rows(name, steps, seeds)


def twin_rows(name: str, steps: int, seeds: list[int]) -> Iterator[Row]:
    fp32, eight_bit = TWINS[name]
    theirs = [train(fp32, seed, steps, [] if seed else [eight_bit]) for seed in seeds]
    yield Row(f"{name}8bit's drift from fp32 {name} / the norm of its total update", theirs[0][2][0])
    expected = [final for _, final, _ in theirs]
    for label, recipe, target in ((f"{name}8bit", eight_bit, 0.5), (f"nudged fp32 {name}", nudged(fp32), None)):
        finals = [train(recipe, seed, steps)[1] for seed in seeds]
        gaps = {f"seed {seed}": 100 * (finals[i] / expected[i] - 1) for i, seed in enumerate(seeds)}
        gap = 100 * abs(sum(finals) / sum(expected) - 1)
        yield Row(
            f"Final held-out loss of {label}, % from fp32's", gap, target, gaps | {"fp32's": statistics.mean(expected)}
        )


def adamw_rows(options: argparse.Namespace, steps: int, seeds: list[int]) -> Iterator[Row]:
    kinds = {"qtensor": AdamW8bit} | ({} if options.no_peers else peers.optimizers())
    fp32, eight_bit = alone(torch.optim.AdamW), {name: alone(kind) for name, kind in kinds.items()}
    runs = {"fp32 AdamW": [train(fp32, seed, steps, [] if seed else [*eight_bit.values()]) for seed in seeds]}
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
    arguments = common.parser(__doc__)
    arguments.add_argument("--optimizers", nargs="+", choices=["AdamW", *TWINS], default=["AdamW", *TWINS])
    common.run(benchmark, arguments)
