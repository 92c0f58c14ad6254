"""Observing the queries, keys and values that attention scales are chosen from."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from ...models.hf.attention import watch_attention
from ...models.module_view import attention_layers, head_mesh
from ..config import Int8Config
from ..rotary import watch_rotary
from .runner import ModelRunner


def observed_attention(model: nn.Module, config: Int8Config) -> dict[str, Any]:
    """The attention layers that this config needs scales for, by name."""
    if not config.kv_cache:
        return {}
    layers = attention_layers(model)
    if not layers or not all(hasattr(layer, "config") for layer in layers.values()):
        raise ValueError(
            f"kv_cache=True needs a transformers decoder, and this {type(model).__name__} has no such "
            "attention layer. Leave it out, or pass the tensors to a ScaleRecorder."
        )
    return layers


class AttentionObserver:
    """Keeps the running maxima of what each layer passes to its attention function, with or without a cache."""

    def __init__(self, runner: ModelRunner, layers: Mapping[str, Any]) -> None:
        self.layers, self._runner = layers, runner
        self.peaks: dict[str, list[Tensor]] = {}  # of queries, keys and values, each [heads, head dim]
        self.partners: dict[str, Tensor] = {}  # of each key channel in the rotary embedding

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with watch_rotary(self.layers, self.partners), watch_attention(self.layers, self._record):
            yield

    def merge(self, by_rank: Sequence[Any]) -> dict[str, tuple[list[Tensor], Tensor]]:
        """From each rank's `(peaks, partners)`, give each layer's maxima on the CPU, and its partners on any rank."""
        partners = {name: each for _, own in by_rank for name, each in own.items()}
        merged = {}
        for name in self.layers:
            parts = [peaks[name] for peaks, _ in by_rank if name in peaks]
            if not parts:
                raise ValueError(
                    f"{name} never reached transformers' attention interface during calibration, so its keys and "
                    "values were not seen. Calibrate on data that reaches it, or leave out kv_cache=True."
                )
            maxima = [torch.stack(kind).amax(dim=0).cpu() for kind in zip(*parts, strict=True)]
            if not all(peak.isfinite().all() for peak in maxima):
                raise ValueError(f"{name} was given inf or NaN during calibration. Remove the batch that causes it.")
            merged[name] = maxima, partners[name]
        return merged

    def _record(self, name: str, *tensors: Tensor) -> None:
        mesh = head_mesh(self.layers[name])
        peaks = []
        for tensor in tensors:  # [batch, heads, tokens, head dim]
            rows = self._runner.token_rows(tensor.transpose(1, 2).flatten(2))
            if not len(rows):
                return
            peak = rows.abs().amax(dim=0).float().view(tensor.shape[1], tensor.shape[3])
            if mesh is not None and not isinstance(tensor, DTensor):
                peak = DTensor.from_local(peak, mesh, [Shard(0)]).full_tensor()
            peaks.append(peak)
        self.peaks[name] = list(map(torch.maximum, self.peaks.get(name, peaks), peaks))
