"""Static int8 scales for the queries, keys and values of a transformers model."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from ..integrations.torchao import TorchaoConfig
from ..quantization.calibration.runner import Feeder
from ..quantization.calibration.statistics import coarse

_HEADROOM = 0.5  # each channel's range is widened by this share of the median range in its head
SMALLEST_SCALE = 2.0**-24  # the smallest that fp16 holds


@dataclass(eq=False)
class AttentionScales(TorchaoConfig):
    """They become buffers of the attention module, so that they are saved and moved with the model."""

    query_scale: Tensor  # [heads]
    key_scale: Tensor  # [KV heads, head size], after the rotary embedding
    value_scale: Tensor  # the same

    def _apply_to(self, module: nn.Module) -> None:
        device = next(module.parameters()).device
        for name, scale in vars(self).items():
            module.register_buffer(name, scale.to(device, copy=True))


def attention_layers(model: nn.Module) -> dict[str, Any]:
    """The innermost modules that are self-attention with a place in the cache."""

    def attends(module: nn.Module) -> bool:
        has_place = isinstance(getattr(module, "layer_idx", None), int)
        return has_place and "Attention" in type(module).__name__ and not getattr(module, "is_cross_attention", False)

    modules = model.named_modules()
    return {name: module for name, module in modules if attends(module) and sum(map(attends, module.modules())) == 1}


def head_mesh(attention: nn.Module) -> Any:
    """The mesh over which tensor parallelism splits the heads, if it does."""
    sharded = (
        weight for weight in attention.parameters() if isinstance(weight, DTensor) and weight.placements[-1].is_shard(1)
    )
    mesh = next((weight.device_mesh for weight in sharded), None)
    return mesh[mesh.mesh_dim_names[-1]] if mesh is not None and mesh.ndim > 1 and mesh.mesh_dim_names else mesh


class AttentionObserver:
    """Keeps the running maxima of what each layer passes to its attention function, with or without a cache."""

    def __init__(self, model: nn.Module, feeder: Feeder) -> None:
        self._layers, self._feeder = attention_layers(model), feeder
        self.peaks: dict[str, list[Tensor]] = {}  # of queries, keys and values: [heads, head size]
        if not self._layers or not all(hasattr(layer, "config") for layer in self._layers.values()):
            raise ValueError(
                f"kv_cache=True needs a transformers decoder, and this {type(model).__name__} has no attention layer "
                "of that kind. Leave it out, or feed the tensors to a ScaleRecorder."
            )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

        names = {module: name for name, module in self._layers.items()}
        kinds = {module.config._attn_implementation or "eager" for module in names}
        originals, overrides = {kind: functions.get(kind) for kind in kinds}, dict(functions._local_mapping)

        def observing(kind: str) -> Any:
            def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
                if module in names:
                    self._record(names[module], query, key, value)
                return (originals[kind] or _eager_attention(module))(module, query, key, value, *args, **kwargs)

            return attend

        functions.update({kind: observing(kind) for kind in kinds})
        try:
            yield
        finally:
            functions._local_mapping = overrides

    def _record(self, name: str, *tensors: Tensor) -> None:
        peaks, mesh = [], head_mesh(self._layers[name])
        for tensor in tensors:  # [batch, heads, tokens, head size]
            rows = self._feeder.rows(tensor.transpose(1, 2).flatten(2))
            if not len(rows):
                return
            peak = rows.abs().amax(dim=0).float().view(tensor.shape[1], tensor.shape[3])
            if mesh is not None and not isinstance(tensor, DTensor):
                peak = DTensor.from_local(peak, mesh, [Shard(0)]).full_tensor()
            peaks.append(peak)
        self.peaks[name] = list(map(torch.maximum, self.peaks.get(name, peaks), peaks))

    def merge(self, by_rank: Sequence[dict[str, list[Tensor]]]) -> None:
        for name in self._layers:
            if not (parts := [peaks[name] for peaks in by_rank if name in peaks]):
                raise ValueError(
                    f"{name} never reached transformers' attention interface during calibration, so its keys and "
                    "values were not seen. Add batches that reach it, or leave out kv_cache=True."
                )
            self.peaks[name] = [torch.stack(kind).amax(dim=0).cpu() for kind in zip(*parts, strict=True)]
            if not all(peak.isfinite().all() for peak in self.peaks[name]):
                raise ValueError(f"{name} was given inf or NaN during calibration. Remove the batch that causes it.")

    def scales(self) -> dict[str, AttentionScales]:
        scales = {}
        for name, (query, key, value) in self.peaks.items():
            key = _at_any_position(key, self._layers[name].config)
            scales[name] = AttentionScales(_scale(query).amax(dim=1), _scale(key), _scale(value))
        return scales


def _eager_attention(module: nn.Module) -> Any:
    """Each model's file has its own."""
    files = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    return next(file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward"))


def _at_any_position(peak: Tensor, config: Any) -> Tensor:
    """A rotary embedding turns pairs of channels, the slowest so slowly that calibration sees one angle alone."""
    if not (rope := getattr(config, "rope_parameters", None)):
        return peak
    half = int(peak.shape[1] * rope.get("partial_rotary_factor", 1.0)) // 2
    radius = torch.hypot(peak[:, :half], peak[:, half : 2 * half])
    return torch.cat([radius, radius, peak[:, 2 * half :]], dim=1)


def _scale(peak: Tensor) -> Tensor:
    return coarse((peak + _HEADROOM * peak.median(dim=1, keepdim=True).values) / 127, 6).clamp(min=SMALLEST_SCALE)
