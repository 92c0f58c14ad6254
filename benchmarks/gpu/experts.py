"""The grouped matmul of a mixture of experts, from bf16 input to bf16 output. Each token goes to 8 of 64 experts."""

from functools import partial

import torch
import torch.nn.functional as F

from qtensor import Int8Weight

from .tasks import Implementation, Task, Trial, relative_error

_EXPERTS, _TOP_K = 64, 8


def tasks(width: int, token_counts: list[int], device: str) -> list[Task]:
    def task(tokens: int) -> Task:
        schemes = {"qtensor": {}, "qtensor, static": {"input_scale": 0.04, "zero_point": 3}, "bf16": None}
        set_up = partial(_set_up, tokens, 3 * width // 8, width // 2, device)
        implementations = [
            Implementation(name, partial(set_up, each), tolerance=0.03) for name, each in schemes.items()
        ]
        return Task(f"experts, {tokens} tokens", implementations, {"bf16": 0.7 if tokens == 1 else 0.8})

    return [task(tokens) for tokens in token_counts]


def _set_up(tokens: int, outputs: int, inputs: int, device: str, scheme: dict | None) -> Trial:
    values = torch.randn(_EXPERTS, outputs, inputs, dtype=torch.bfloat16, device=device)
    x = torch.randn(tokens * _TOP_K, inputs, dtype=torch.bfloat16, device=device)
    counts = torch.rand(tokens, _EXPERTS).topk(_TOP_K).indices.flatten().bincount(minlength=_EXPERTS)
    weight = values if scheme is None else Int8Weight.from_float(values, **scheme)
    forward = partial(F.grouped_mm, x, weight.mT, offs=counts.cumsum(0).to(device, torch.int32))
    groups = zip(x.split(counts.tolist()), values, strict=True)
    error = relative_error(forward(), torch.cat([F.linear(rows.float(), matrix.float()) for rows, matrix in groups]))
    weight_bytes = int(counts.count_nonzero()) * weight.nbytes // _EXPERTS
    return Trial(forward, error, weight_bytes + x.nbytes, 0 if scheme is None else 2 * x.numel() * outputs)
