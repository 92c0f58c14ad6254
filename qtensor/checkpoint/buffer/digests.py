"""Digests of tensors' bits that are the same under any sharding, and cost two sums on the tensor's own device.

A digest adds up 64-bit words, weighted by their global row and by their global column. So the shards' digests add up to
the whole tensor's. It finds accidents, and is no defence against forgery.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...distributed.dtensor import local, shard_offset
from ...io.checksums import json_checksum
from ...tensors.int8.weight import Int8Weight
from .tensor_metadata import plain_tensors

ShardDigests = dict[tuple[str, tuple[int, ...]], list[int]]  # by inner tensor and offset, so that replicas coincide

_WORD = 8
_INT8_INNER = ("codes", "scale", "smoothing", "input_scale", "zero_point")  # the others depend on the sharding


@torch.no_grad()
def shard_digests(tensor: Tensor) -> ShardDigests:
    """Digest this rank's part of a tensor. One that is offloaded to the meta device gives nothing."""
    if tensor.is_meta or tensor.layout != torch.strided or not local(tensor).numel():
        return {}
    return {(name, tuple(offset)): _digest(plain, offset) for name, plain, offset in _placed_tensors(tensor)}


def whole_digest(shards: ShardDigests) -> str | None:
    """Join the digests of all of a tensor's shards."""
    totals: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for (name, _), sums in shards.items():
        totals[name] = [(total + part) % 2**64 for total, part in zip(totals[name], sums, strict=True)]
    return json_checksum(totals) if totals else None


def _placed_tensors(tensor: Tensor) -> Iterator[tuple[str, Tensor, Sequence[int]]]:
    """Yield the plain tensors that hold a shard's data, each with its name and its global offset."""
    shard, offset = local(tensor), shard_offset(tensor)
    if isinstance(shard, Int8Weight):
        weight: Any = shard if shard._view is None else shard._compact()
        starts = dict(zip(weight._format.axes, offset, strict=True))
        for name, inner in weight._inner.items():
            if name in _INT8_INNER:
                yield name, inner, [starts[axis] for axis in weight._format.inner[name].axes] or [0]
        return
    for name, plain in plain_tensors(shard):
        if plain.shape == shard.shape:
            yield name, plain, offset
        elif shard is tensor:  # how another library's scales follow a shard is unknown
            yield name, plain, [0] * plain.ndim


def _digest(tensor: Tensor, offset: Sequence[int]) -> list[int]:
    *row_offsets, column = [0, 0][len(offset) :] + list(offset)
    matrix = torch.atleast_2d(tensor.detach())
    data = matrix.contiguous().view(-1).view(torch.uint8).view(*matrix.shape[:-1], -1)
    first_word, before = divmod(column * tensor.itemsize, _WORD)
    after = -(before + data.shape[-1]) % _WORD
    if before or after or data.storage_offset() % _WORD:
        data = F.pad(data, (before, after))
    words = data.view(torch.int64)
    by_row = words.sum(-1)
    for start in reversed(row_offsets):
        by_row = _weighted_sum(by_row, start)
    by_column = _weighted_sum(words.flatten(0, -2).sum(0), first_word)
    return torch.stack([by_row, by_column]).tolist()


def _weighted_sum(values: Tensor, start: int) -> Tensor:
    return (values * _weights(start, values.shape[-1], values.device)).sum(-1)


@functools.lru_cache(maxsize=32)
def _weights(start: int, length: int, device: torch.device) -> Tensor:
    """Scrambled odd numbers. Multiplying by one loses no bit."""
    mixed = torch.arange(start + 1, start + length + 1, device=device) * 0x2545F4914F6CDD1D
    return (mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D | 1
