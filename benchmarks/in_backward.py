"""Peak memory and iteration time with step_in_backward, in bf16, and the final loss with its clipping.

    python -m benchmarks.in_backward

The peak is the parameters, the state and the most that PyTorch's allocator holds beyond them in an iteration on 2
tokens, whose activations are negligible. The largest gradient counts toward it, so the targets are for Llama-3-8B's
proportions: its 32 layers, at an eighth of every width.

Clipping is judged on the small Llama of benchmarks.convergence. One batch in 50 has 100 times the loss. It is
ordinary text, or random bytes, which also shift the norm between the parameters.
"""

import argparse
import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from qtensor import AdamW8bit, Muon8bit, step_in_backward

from . import common
from .common import Row
from .convergence import BATCH, LENGTH

PARTS = "memory", "time", "clipping"
MAX_GRAD_NORM = 1.0
SPIKE_INTERVAL, SPIKE_FACTOR = 50, 100

Recipe = Callable[[Any], list[Optimizer]]


def adamw(model: Any) -> list[Optimizer]:
    return [AdamW8bit(model.parameters())]


def muon(model: Any) -> list[Optimizer]:
    matrices, others = Muon8bit.split_parameters(model)
    for _, param in others:
        param.requires_grad_(False)
    return [Muon8bit(matrices)]


def muon_and_adamw(model: Any) -> list[Optimizer]:
    matrices, others = Muon8bit.split_parameters(model)
    return [Muon8bit(matrices), AdamW8bit(others)]


def narrow_llama(toy: bool) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = common.tiny_llama().config if toy else LlamaConfig(vocab_size=16032, num_hidden_layers=32, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def iteration(
    model: Any, optimizers: list[Optimizer], tokens: tuple[int, int], in_backward: bool
) -> Callable[[], None]:
    ids = torch.randint(model.config.vocab_size, tokens)
    if in_backward:
        step_in_backward(optimizers, MAX_GRAD_NORM)

    def run() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        if not in_backward:
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return run


def peak_allocated(action: Callable[[], None]) -> int:
    """The most bytes that `action` has allocated at a time, kernels' own temporaries included."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    assert profile.kineto_results is not None
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def peak_bytes(model: Any, recipe: Recipe, in_backward: bool) -> float:
    """Per parameter that trains."""
    run = iteration(model := copy.deepcopy(model), optimizers := recipe(model), (1, 2), in_backward)
    run()
    states = {param: state for optimizer in optimizers for param, state in optimizer.state.items()}
    held = sum(tensor.nbytes for param, state in states.items() for tensor in (param, *state.values()))
    return (held + peak_allocated(run)) / sum(param.numel() for param in states)


def memory_rows(toy: bool) -> Iterator[Row]:
    model = narrow_llama(toy)
    for name, recipe, target in (
        ("AdamW8bit", adamw, 4.2),
        ("Muon8bit", muon, 3.2),
        ("Muon8bit with AdamW8bit", muon_and_adamw, None),
    ):
        peak = functools.partial(peak_bytes, model, recipe)
        yield Row(
            f"Peak bytes per parameter with clipping, {name}",
            peak(True),
            target,
            {"with stored gradients": peak(False)},
        )
    peak = functools.partial(peak_bytes, common.language_model(toy, dtype=torch.bfloat16), adamw)
    yield Row(
        "Peak bytes per parameter, AdamW8bit, SmolLM2-135M", peak(True), None, {"with stored gradients": peak(False)}
    )


def time_rows(toy: bool) -> Iterator[Row]:
    for name, recipe in {"AdamW8bit": adamw, "Muon8bit with AdamW8bit": muon_and_adamw}.items():
        runs = {}
        for way in ("with", "without"):
            model = common.language_model(toy, dtype=torch.bfloat16)
            runs[way] = iteration(model, recipe(model), (2, 256), way == "with")
        times = common.median_times(runs, 7, flip=True)
        yield Row.ratio(
            f"A clipped iteration in backward / an ordinary one, {name}", times["with"], times["without"], "s", 1.05
        )


def final_loss(clipping: str, spikes: str, seed: int, steps: int, lr: float, nudge: float) -> float:
    """Train through spikes, clipping "in backward", with "clip_grad_norm_" or "never", and return the held-out loss."""
    data = torch.tensor(list(common.python_manual().encode()))
    training, held_out = data[:-32768], data[-32768:].view(-1, LENGTH)
    model, order = common.tiny_llama(seed=seed), torch.Generator().manual_seed(seed)
    for param in model.parameters():
        param.detach().mul_(1 + nudge * torch.randn_like(param))
    optimizer = AdamW8bit(model.parameters(), lr=lr)
    schedule = OneCycleLR(optimizer, lr, steps, cycle_momentum=False)
    if clipping == "in backward":
        step_in_backward(optimizer, MAX_GRAD_NORM)
    for step in range(steps):
        batch = training[torch.randint(len(training) - LENGTH, (BATCH, 1), generator=order) + torch.arange(LENGTH)]
        is_spike = step % SPIKE_INTERVAL == SPIKE_INTERVAL // 2
        if is_spike and spikes == "noise":
            batch = torch.randint(256, batch.shape, generator=order)
        (model(batch, labels=batch).loss * (SPIKE_FACTOR if is_spike else 1)).backward()
        if clipping == "clip_grad_norm_":
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return model(held_out, labels=held_out).loss.item()


def clipping_rows(options: argparse.Namespace) -> Iterator[Row]:
    steps, seeds = (10, [0]) if options.toy else (options.steps, [0, 1, 2])

    @functools.cache
    def losses(clipping: str, spikes: str, nudge: float = 0) -> list[float]:
        return [final_loss(clipping, spikes, seed, steps, options.lr, nudge) for seed in seeds]

    for label, clipping, spikes, nudge, target in (
        ("in backward", "in backward", "text", 0, 0.5),
        ("in backward", "in backward", "noise", 0, 0.5),
        ("nudged", "clip_grad_norm_", "noise", 1e-6, None),  # how far chance alone moves it
        ("unclipped", "never", "text", 0, None),
    ):
        finals, expected = losses(clipping, spikes, nudge), losses("clip_grad_norm_", spikes)
        gaps = {f"seed {seed}": 100 * (finals[seed] / expected[seed] - 1) for seed in seeds}
        gap = 100 * abs(sum(finals) / sum(expected) - 1)
        measure = f"Final loss {label}, spikes of {spikes}, % from clip_grad_norm_'s"
        yield Row(measure, gap, target, gaps | {"its loss": statistics.mean(expected)})


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    parts = {"memory": memory_rows(options.toy), "time": time_rows(options.toy), "clipping": clipping_rows(options)}
    for name in options.parts:
        yield from parts[name]


if __name__ == "__main__":
    arguments = common.parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments.add_argument("--steps", type=int, default=300, help="of each run that judges clipping")
    arguments.add_argument("--lr", type=float, default=1e-3, help="their peak learning rate")
    common.run(benchmark, arguments)
