"""The optimizer step, on matrices and vectors like a transformer's."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import nn

from .tasks import Implementation, Task, Trial, relative_error

_CHECKED_STEPS = 3
_LR = 1e-2


def tasks(width: int, layers: int, device: str) -> list[Task]:
    shapes = [(width, width), (width,)] * layers

    def implementation(name: str, path: str, dtype: torch.dtype, state_bytes: int, **options: Any) -> Implementation:
        package = path.partition(".")[0]
        set_up = partial(_set_up, path, options, shapes, dtype, state_bytes, device)
        return Implementation(name, set_up, None if package in ("qtensor", "torch") else package)

    def implementations(dtype: torch.dtype) -> list[Implementation]:
        return [
            implementation("qtensor", "qtensor.AdamW8bit", dtype, 2),
            implementation("fused fp32 AdamW", "torch.optim.AdamW", torch.float32, 8, fused=True),
            implementation("bitsandbytes", "bitsandbytes.optim.AdamW8bit", dtype, 2),
        ]

    master_weights = implementation(
        "qtensor, 24-bit master", "qtensor.AdamW8bit", torch.bfloat16, 3, master_weight_bits=24
    )
    return [
        Task("AdamW step, fp32", implementations(torch.float32), {"fused fp32 AdamW": 0.65}),
        Task("AdamW step, bf16", [*implementations(torch.bfloat16), master_weights], {"fused fp32 AdamW": 0.65}),
        # Last, since it may compile until the time is up.
        *(
            Task(f"AdamW step, {name}", [implementation("torchao", "torchao.optim.AdamW8bit", dtype, 2)], {})
            for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items()
        ),
    ]


def _set_up(
    path: str, options: dict[str, Any], shapes: list, dtype: torch.dtype, state_bytes: int, device: str
) -> Trial:
    module, _, name = path.rpartition(".")
    params = [nn.Parameter(torch.randn(shape, dtype=dtype, device=device) / 50) for shape in shapes]
    optimizer = getattr(importlib.import_module(module), name)(params, lr=_LR, weight_decay=0.01, **options)

    start = params[-2].detach().to(torch.float32, copy=True)
    exact = nn.Parameter(start.clone())
    exact_optimizer = torch.optim.AdamW([exact], lr=_LR, weight_decay=0.01)
    for _ in range(_CHECKED_STEPS):
        gradients = [torch.randn_like(param) for param in params]
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient
        exact.grad = gradients[-2].to(torch.float32, copy=True)
        optimizer.step()
        exact_optimizer.step()
    error = relative_error(params[-2].detach() - start, exact.detach() - start)
    elements = sum(param.numel() for param in params)
    return Trial(optimizer.step, error, elements * (3 * dtype.itemsize + 2 * state_bytes))
