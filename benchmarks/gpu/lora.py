"""A LoRA step through PEFT, on Llama-3-8B's blocks with random weights: forward, backward and `AdamW8bit`."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModel, LlamaConfig

from qtensor import AdamW8bit, Int8DynamicConfig, dequantized_backward, quantize_

from .tasks import Implementation, Task, Trial, relative_error

_RANK = 16
_TOLERANCE = 0.2  # from the gradients on a bf16 base, which are themselves about a tenth from fp32's


def tasks(width: int, blocks: int, token_counts: list[int], device: str) -> list[Task]:
    model = cache(partial(_model, width, blocks, device))

    def task(tokens: int) -> Task:
        set_up = partial(_set_up, model, tokens)
        implementations = [
            Implementation("qtensor", partial(set_up, True), tolerance=_TOLERANCE),
            Implementation(
                "qtensor, dequantized backward", partial(set_up, True, dequantized_backward), tolerance=_TOLERANCE
            ),
            Implementation("bf16", partial(set_up, False)),
        ]
        return Task(f"LoRA step, {tokens} tokens", implementations, {"bf16": 1.0})

    return [task(tokens) for tokens in token_counts]


def _model(width: int, blocks: int, device: str, quantized: bool) -> Any:
    heads = max(4, width // 128)
    sizes = {"hidden_size": width, "intermediate_size": 7 * width // 2, "num_hidden_layers": blocks}
    config = LlamaConfig(vocab_size=8, num_attention_heads=heads, num_key_value_heads=heads // 4, **sizes)
    torch.manual_seed(0)
    with torch.device(device):
        base = AutoModel.from_config(config, dtype=torch.bfloat16)
    if quantized:
        quantize_(base, Int8DynamicConfig())
    torch.manual_seed(0)
    return get_peft_model(base, LoraConfig(r=_RANK, target_modules="all-linear"))


def _set_up(
    get_model: Callable[[bool], Any], tokens: int, quantized: bool, mode: Callable[[], Any] = contextlib.nullcontext
) -> Trial:
    model = get_model(quantized)
    x, direction = torch.randn(2, 1, tokens, model.config.hidden_size, dtype=torch.bfloat16, device=model.device)
    optimizer = AdamW8bit(_adapters(model), lr=0.0)  # the models are shared between rows, and must stay alike

    def differentiate(model: Any) -> None:
        model.zero_grad()
        with mode():
            model(inputs_embeds=x, use_cache=False).last_hidden_state.backward(direction)

    def gradients(model: Any) -> Tensor:
        differentiate(model)
        return torch.cat([each.grad.flatten() for each in _adapters(model)])

    def step() -> None:
        differentiate(model)
        optimizer.step()

    frozen = [each for each in model.parameters() if each.ndim == 2 and not each.requires_grad]
    operations = 4 * tokens * sum(each.numel() for each in frozen) if quantized else 0
    error = relative_error(gradients(model), gradients(get_model(False)))
    return Trial(step, error, 2 * sum(each.nbytes for each in frozen), operations)


def _adapters(model: Any) -> list[Any]:
    return [each for each in model.parameters() if each.requires_grad]
