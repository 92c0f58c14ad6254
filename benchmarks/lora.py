"""LoRA on a rotated int8 base: the time of a step, the error of the int8 backward pass, and a fine-tune's loss.

    python -m benchmarks.lora --calibration FILE --evaluation FILE

Steps are timed on 512 tokens, with Llama-3.2-1B's shapes and random weights. With fewer --layers the vocabulary shrinks
in proportion, so that the head keeps its share of the time. The head stays float, as it does by default.
"""

import argparse
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from qtensor import Int8DynamicConfig, Int8Weight, dequantized_backward, quantize_

from . import common
from .common import Row

MODELS = (common.MODEL, "openai-community/gpt2", "EleutherAI/pythia-160m")
TOKENS, LAYERS, VOCABULARY = 512, 16, 128_256
SHAPES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}


def with_lora(base: Any, config: Int8DynamicConfig | None) -> Any:
    model = copy.deepcopy(base)
    if config is not None:
        quantize_(model, config)
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def adapters(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def stepper(model: Any, mode: Callable[[], Any] = contextlib.nullcontext) -> Callable[[Tensor], None]:
    optimizer = torch.optim.AdamW(adapters(model), lr=3e-4, fused=True)

    def step(ids: Tensor) -> None:
        with mode():
            model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def matmul_times(options: argparse.Namespace) -> Iterator[Row]:
    for outputs, inputs in [(48, 32)] if options.toy else [(2048, 2048), (8192, 2048), (2048, 8192)]:
        weight = Int8Weight.from_float(torch.randn(outputs, inputs), rotation=128)
        x, grad = torch.randn(TOKENS, inputs, requires_grad=True), torch.randn(TOKENS, outputs)
        backward = functools.partial(torch.autograd.grad, F.linear(x, weight), x, grad, retain_graph=True)
        actions: dict[str, Callable[[], object]] = {
            "backward": backward,
            "forward": functools.partial(F.linear, x, weight),
            "other": functools.partial(F.linear, -x, weight),  # or the forward pass would reuse its quantized input
        }
        times = common.median_times(actions, 7)
        measure = f"Backward matmul time / forward's, {outputs}×{inputs}"
        yield Row.ratio(measure, 1e3 * times["backward"], 1e3 * times["forward"], "ms")


def step_times(options: argparse.Namespace) -> Iterator[Row]:
    config = LlamaConfig(vocab_size=VOCABULARY * options.layers // LAYERS, num_hidden_layers=options.layers, **SHAPES)
    base = common.tiny_llama() if options.toy else LlamaForCausalLM(config)
    ids = torch.randint(base.config.vocab_size, (1, TOKENS))
    for name in options.dtypes:
        base.to({"fp32": torch.float32, "bf16": torch.bfloat16}[name])
        int8 = with_lora(base, Int8DynamicConfig(rotate=True))
        steps = {"int8": stepper(int8), "float": stepper(with_lora(base, None))}
        if name == "fp32":
            steps["dequantized"] = stepper(int8, dequantized_backward)
        for step in steps.values():
            step(ids[:, :8])  # compiles the kernels
        timers = [functools.partial(common.seconds, functools.partial(step, ids)) for step in steps.values()]
        rounds = zip(*common.interleave(timers, options.rounds, warmup=0), strict=True)
        times = dict(zip(steps, common.column_medians(rounds), strict=True))
        measure, target = f"LoRA step time, int8 base / {name} base", 0.75 if name == "bf16" else None
        yield Row.ratio(measure, times["int8"], times["float"], "s", target)
        if "dequantized" in times:
            yield Row.ratio(f"{measure}, dequantized backward", times["dequantized"], times["float"], "s")


def gradient_error(model: Any, ids: Tensor) -> float:
    """Compare both backward passes of one forward pass, with adapters that are no longer zero."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.002)
    loss = model(ids, labels=ids, use_cache=False).loss

    def gradient() -> Tensor:
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, adapters(model), retain_graph=True)])

    with dequantized_backward():
        expected = gradient()
    return ((gradient() - expected).norm() / expected.norm()).item()


def gradient_errors(options: argparse.Namespace) -> Iterator[Row]:
    for name in MODELS[:1] if options.toy else MODELS:
        base = common.language_model(options.toy, name)
        ids = common.token_rows(common.texts(options)[1], 1, options.toy, name)
        errors = [
            100 * gradient_error(with_lora(base, Int8DynamicConfig(rotate=True, quantize_head=head)), ids)
            for head in (False, True)
        ]
        measure = f"LoRA gradients' distance from the dequantized backward's, %, {name.split('/')[1]}"
        yield Row(measure, errors[0], 5, {"with an int8 head": errors[1]})


def held_out_losses(options: argparse.Namespace) -> Iterator[Row]:
    training, evaluation = common.texts(options)
    batches = common.token_rows(training, options.steps, options.toy).split(1)
    held_out, base = common.token_rows(evaluation, 4, options.toy), common.language_model(options.toy)

    @torch.no_grad()
    def loss(model: Any) -> float:
        return model(held_out, labels=held_out, use_cache=False).loss.item()

    losses: dict[str, float] = {}
    modes: dict[str, Callable[[], Any]] = {"int8": contextlib.nullcontext, "dequantized": dequantized_backward}
    for name, mode in modes.items():
        model = with_lora(base, Int8DynamicConfig(rotate=True))
        if not losses:
            losses["before"] = loss(model)
        step = stepper(model, mode)
        for ids in batches:
            step(ids)
        losses[name] = loss(model)
    measure = f"Held-out loss after {len(batches)} steps, % above the dequantized backward's"
    yield Row(measure, 100 * (losses["int8"] / losses["dequantized"] - 1), 0.5, losses)


PARTS = {"matmul": matmul_times, "step": step_times, "gradients": gradient_errors, "loss": held_out_losses}


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    torch.manual_seed(0)
    for part in options.only:
        yield from PARTS[part](options)


if __name__ == "__main__":
    arguments = common.parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    arguments.add_argument("--layers", type=int, default=2, help=f"of the timed model. Llama-3.2-1B has {LAYERS}.")
    arguments.add_argument("--dtypes", nargs="+", choices=("fp32", "bf16"), default=["fp32", "bf16"])
    arguments.add_argument("--rounds", type=int, default=3, help="timed steps of each model")
    arguments.add_argument("--steps", type=int, default=40, help="of the fine-tune, on 256 tokens each")
    common.run(benchmark, arguments)
