"""Decoding one token with Llama-3-8B's blocks and random weights, eagerly and in a CUDA graph.

The blocks are written out here, so that nothing but the layers can keep a graph from being captured.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtensor import Int8DynamicConfig, quantize_

from .tasks import Implementation, Task, Trial, relative_error
from .timing import capture

_HEADS, _KV_HEADS, _CONTEXT = 32, 8, 512


class Block(nn.Module):
    def __init__(self, width: int, device: str) -> None:
        super().__init__()
        options: dict = {"device": device, "dtype": torch.bfloat16}
        linear: Callable[[int, int], nn.Linear] = partial(nn.Linear, bias=False, **options)
        kv_width, mlp_width = width * _KV_HEADS // _HEADS, 7 * width // 2
        self.norms = nn.ModuleList(nn.RMSNorm(width, **options) for _ in range(2))
        self.qkv = nn.ModuleList(linear(width, outputs) for outputs in (width, kv_width, kv_width))
        self.out, self.down = linear(width, width), linear(mlp_width, width)
        self.gate, self.up = linear(width, mlp_width), linear(width, mlp_width)
        self.cache = torch.randn(2, 1, _KV_HEADS, _CONTEXT, width // _HEADS, **options)
        self.cos, self.sin = torch.rand(2, width // _HEADS, **options)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        query, key, value = (layer(normed).view(1, -1, 1, len(self.cos)) for layer in self.qkv)
        query, key = (each * self.cos + each.roll(len(self.cos) // 2, -1) * self.sin for each in (query, key))
        self.cache[:, :, :, -1:] = torch.stack([key, value])
        x = x + self.out(
            F.scaled_dot_product_attention(query, self.cache[0], self.cache[1], enable_gqa=True).view_as(x)
        )
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def tasks(width: int, blocks: int, device: str) -> list[Task]:
    def task(name: str, captured: bool) -> Task:
        set_up = partial(_set_up, width, blocks, device, captured)
        ours, baseline = (
            Implementation("qtensor", partial(set_up, True)),
            Implementation("bf16", partial(set_up, False)),
        )
        return Task(f"decode, {name}", [ours, baseline], {"bf16": 1.0})

    return [task("eager", False), task("CUDA graph", device == "cuda")]


@torch.no_grad()
def _set_up(width: int, blocks: int, device: str, captured: bool, quantized: bool) -> Trial:
    model = nn.Sequential()
    expected = x = torch.randn(1, 1, width, dtype=torch.bfloat16, device=device)
    for _ in range(blocks):  # one at a time, so that the int8 model needs no room for the float one
        model.append(block := Block(width, device).requires_grad_(False))
        expected = block(expected)
        if quantized:
            quantize_(block, Int8DynamicConfig())
    forward: Callable[[], Tensor] = torch.no_grad()(lambda: model(x))
    forward()
    if captured:
        forward = capture(forward)
    error = relative_error(forward() - x, expected - x)
    return Trial(forward, error, sum(parameter.nbytes for parameter in model.parameters()))
