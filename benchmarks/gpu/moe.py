"""Decoding through Qwen3-30B-A3B's sparse MLPs with random weights, in transformers' own code.

Each token goes to 8 of 128 experts. `batched_mm` is what `generate` may choose on a GPU: there bf16 experts are
copied for each token, and int8 ones take their ids.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, Qwen3MoeConfig

from qtensor import Int8DynamicConfig, quantize_

from .tasks import Implementation, Task, Trial, relative_error
from .timing import capture

_IMPLEMENTATIONS = {
    "qtensor": (True, "batched_mm"),
    "qtensor, grouped_mm": (True, "grouped_mm"),
    "bf16, grouped_mm": (False, "grouped_mm"),
    "bf16, batched_mm": (False, "batched_mm"),
}


def tasks(width: int, experts: int, blocks: int, batch_sizes: list[int], device: str) -> list[Task]:
    @functools.cache
    def model(quantized: bool) -> Any:
        if not quantized:
            return _float_model(width, experts, blocks, device)
        quantize_(result := copy.deepcopy(model(False)), Int8DynamicConfig())
        return result

    def task(batch: int, name: str, captured: bool) -> Task:
        implementations = [
            Implementation(label, functools.partial(_set_up, model, batch, captured, *options))
            for label, options in _IMPLEMENTATIONS.items()
        ]
        return Task(f"MoE ×{batch}, {name}", implementations, {"bf16, grouped_mm": 1.0, "bf16, batched_mm": 1.0})

    modes = {"eager": False} | ({"CUDA graph": True} if device == "cuda" else {})
    return [task(batch, name, captured) for name, captured in modes.items() for batch in batch_sizes]


def _float_model(width: int, experts: int, blocks: int, device: str) -> Any:
    sizes = {"hidden_size": width, "moe_intermediate_size": 3 * width // 8, "num_hidden_layers": blocks}
    config = Qwen3MoeConfig(vocab_size=8, num_experts=experts, num_experts_per_tok=max(2, experts // 16), **sizes)
    with torch.device(device):
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def _set_up(get_model: Callable[[bool], Any], batch: int, captured: bool, quantized: bool, matmul: str) -> Trial:
    float_model, model = get_model(False), get_model(quantized)
    x = torch.randn(batch, 1, model.config.hidden_size, dtype=torch.bfloat16, device=model.device)
    float_model.set_experts_implementation("eager")
    expected = _run_mlps(float_model, x)
    model.set_experts_implementation(matmul)
    forward: Callable[[], Tensor] = functools.partial(_run_mlps, model, x)
    forward()
    if captured:
        forward = capture(forward)
    return Trial(forward, relative_error(forward(), expected), _chosen_bytes(model, x))


@torch.no_grad()
def _run_mlps(model: Any, x: Tensor) -> Tensor:
    """Every block gets the same input, so that rounding changes no token's experts."""
    return torch.stack([block.mlp(x) for block in model.layers])


def _chosen_bytes(model: Any, x: Tensor) -> int:
    total = 0
    for mlp in (block.mlp for block in model.layers):
        chosen = mlp.gate(x.flatten(0, 1))[-1].unique()
        total += len(chosen) * sum(stack.nbytes // len(stack) for stack in mlp.experts.parameters())
    return total
