"""Peak memory and iteration time with step_in_backward, in bf16.

    python -m benchmarks.in_backward

The peak is the parameters, the state and the most that PyTorch's allocator holds beyond them in an iteration on 2
tokens, whose activations are negligible. The largest gradient counts toward it, so the targets are for Llama-3-8B's
proportions: its 32 layers, at an eighth of every width.
"""

import argparse
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from qtensor import AdamW8bit, Muon8bit, step_in_backward

from . import common, peers
from .common import Row

Recipe = Callable[[Any], list[Optimizer]]


def adamw(model: Any) -> list[Optimizer]:
    return [AdamW8bit(model.parameters())]


def muon(model: Any) -> list[Optimizer]:
    matrices, others = peers.hidden_matrices(model)
    for param in others:
        param.requires_grad_(False)
    return [Muon8bit(matrices)]


def muon_and_adamw(model: Any) -> list[Optimizer]:
    matrices, others = peers.hidden_matrices(model)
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
    for optimizer in optimizers * in_backward:
        step_in_backward(optimizer)

    def run() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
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
        yield Row(f"Peak bytes per parameter, {name}", peak(True), target, {"with stored gradients": peak(False)})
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
            f"An iteration in backward / an ordinary one, {name}", times["with"], times["without"], "s", 1.05
        )


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    yield from memory_rows(options.toy)
    yield from () if options.memory_only else time_rows(options.toy)


if __name__ == "__main__":
    arguments = common.parser(__doc__)
    arguments.add_argument("--memory-only", action="store_true", help="take no times")
    common.run(benchmark, arguments)
