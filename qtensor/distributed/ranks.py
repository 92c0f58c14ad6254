"""Bringing what each rank measured, or how it failed, to all of them."""

import io
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F

Findings = TypeVar("Findings")


def on_every_rank(measure: Callable[[], Findings], group: dist.ProcessGroup | None) -> list[Findings]:
    """What `measure` gives on each rank: tensors in plain containers. If it raises on one rank, it does on all."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return [measure()]
    try:
        findings = measure()
    except Exception as error:
        _all_gather((f"{type(error).__name__}: {error}", None), group)
        raise
    replies = _all_gather((None, findings), group)
    for rank, (fault, _) in enumerate(replies):
        if fault is not None:
            raise RuntimeError(f"Calibration failed on rank {rank}, with {fault}")
    return [findings for _, findings in replies]


def _all_gather(value: object, group: dist.ProcessGroup | None) -> list:
    """`all_gather_object`, but never unpickling more than tensors and plain containers."""
    device, file = dist.distributed_c10d._get_object_coll_device(group), io.BytesIO()
    torch.save(value, file)
    data = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8).to(device)
    lengths = [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(dist.get_world_size(group))]
    dist.all_gather(lengths, torch.tensor([len(data)], device=device), group)
    parts = [data.new_empty(int(max(lengths))) for _ in lengths]
    dist.all_gather(parts, F.pad(data, (0, len(parts[0]) - len(data))), group)
    files = [
        io.BytesIO(part[: int(length)].cpu().numpy().tobytes()) for part, length in zip(parts, lengths, strict=True)
    ]
    return [torch.load(file, map_location="cpu", weights_only=True) for file in files]
