"""Which slice of which tensor each vLLM rank holds, and under what name. Computing this reads no weights."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...attention.scale_files import heads_of_rank
from ...io.folders import CONFIG
from ...io.safetensors_reader import TensorSpec
from ...models.config_view import DecoderSpec, FusedSpec, LayerSpec
from ...ops import FLOAT_DTYPES
from ..hf_checkpoint import FLOAT, HFCheckpoint, cast

_VOCABULARY_PADDING = 64  # vLLM's


class SourceTensor(NamedTuple):
    """One tensor of the checkpoint, and each rank's slice of it."""

    spec: TensorSpec  # of the full tensor, in the dtype to write
    read: Callable[[], Tensor]
    dim: int = 0
    slices: list[slice] | None = None  # None if it is replicated. A slice is zero-padded past the end.

    @classmethod
    def of(cls, tensor: Tensor) -> "SourceTensor":
        return cls(TensorSpec.of(tensor), lambda: tensor)

    @property
    def shard_spec(self) -> TensorSpec:
        shape = list(self.spec.shape)
        if self.slices is not None:
            shape[self.dim] = self.slices[0].stop - self.slices[0].start
        return TensorSpec(self.spec.dtype, tuple(shape))

    def shard(self, full: Tensor, rank: int) -> list[Tensor]:
        """Return tensors whose concatenated bytes are this rank's shard."""
        if self.slices is None:
            return [full]
        own = full[(slice(None),) * self.dim + (self.slices[rank],)]
        return [own, own.new_zeros(math.prod(self.shard_spec.shape) - own.numel())]


class RankPartition:
    """A checkpoint's tensor-parallel partition. `sources` lists what each engine tensor concatenates along dim 0."""

    def __init__(self, checkpoint: HFCheckpoint, world_size: int, dtype: torch.dtype) -> None:
        self._checkpoint, self._world_size, self._dtype = checkpoint, world_size, dtype
        self._decoder = decoder = DecoderSpec(checkpoint.config, checkpoint.folder / CONFIG)
        decoder.check_servable()
        self._padded_vocabulary = math.ceil(decoder.sizes["vocabulary"] / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        self._check_divisible()
        checkpoint.check_shardable(dtype)
        self._unused = set(checkpoint.other_keys()) - ({f"{decoder.family.head}.weight"} if decoder.is_tied else set())
        self._norms_have_bias = checkpoint.format == "ascend" and any("norm.bias" in key for key in self._unused)

        self.sources: dict[str, list[SourceTensor]] = {}
        self.schemes: dict[str, str] = {}  # of the fused layers
        for module in decoder.modules():
            self.schemes[module.name] = checkpoint.schemes.get(module.layers[0].name, FLOAT)
            self.sources |= {f"{module.name}.{name}": sources for name, sources in self._fuse(module).items()}
        for attention in decoder.attention_names():
            for name, tensor in checkpoint.engine_attention(dtype).items():
                self.sources[f"{attention}.attn.{name}"] = [SourceTensor.of(tensor)]
        if self._unused:
            raise ValueError(
                f"{checkpoint.folder} has {min(self._unused)}, which vLLM's model does not have. "
                f"Check that {CONFIG} belongs to these weights."
            )

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """The dtype and shape of each tensor, which are the same on every rank."""
        specs = {}
        for key, (first, *others) in self.sources.items():
            dtype, shape = first.shard_spec
            if others:
                shape = (shape[0] + sum(source.shard_spec.shape[0] for source in others), *shape[1:])
            specs[key] = TensorSpec(dtype, shape)
        return specs

    def _check_divisible(self) -> None:
        decoder = self._decoder

        def indivisible(ranks: int) -> str | None:
            counts = {
                "attention heads": decoder.heads,
                "KV heads": decoder.kv_heads if ranks % decoder.kv_heads else ranks,  # ranks may share one
                "MLP channels": decoder.sizes["intermediate"],
                f"vocabulary rows (padded to a multiple of {_VOCABULARY_PADDING})": self._padded_vocabulary,
            }
            return next((f"{count} {name}" for name, count in counts.items() if count % ranks), None)

        if found := indivisible(self._world_size):
            sizes = ", ".join(str(ranks) for ranks in range(1, decoder.heads + 1) if not indivisible(ranks))
            raise ValueError(
                f"The {found} of {self._checkpoint.folder} cannot be split over {self._world_size} ranks. "
                f"The tensor-parallel sizes that fit are {sizes}."
            )

    def _fuse(self, module: FusedSpec) -> dict[str, list[SourceTensor]]:
        by_layer = [self._sources_of(layer, module.shard_dim) for layer in module.layers]
        module.check_same_scheme([self._scheme(*pair) for pair in zip(module.layers, by_layer, strict=True)])
        return {
            name: [first] if name.startswith("input_") else [sources[name] for sources in by_layer]
            for name, first in by_layer[0].items()
        }

    def _scheme(self, layer: LayerSpec, sources: dict[str, SourceTensor]) -> str:
        inputs = (f"{name} {source.read().item():.9g}" for name, source in sources.items() if name.startswith("input_"))
        is_per_tensor = "weight_scale" in sources and len(sources["weight_scale"].spec.shape) == 1
        scheme = self._checkpoint.schemes.get(layer.name, FLOAT) + (" per tensor" if is_per_tensor else "")
        return ", ".join([scheme, *inputs])

    def _sources_of(self, layer: LayerSpec, dim: int | None) -> dict[str, SourceTensor]:
        sources, rows = {"weight": self._stored(f"{layer.name}.weight")}, layer.shape[0]
        if layer.has_bias or (self._norms_have_bias and len(layer.shape) == 1):
            if (key := f"{layer.name}.bias") in self._checkpoint.files.specs:
                self._checkpoint.files.expect(key, FLOAT_DTYPES, (rows,))
                sources["bias"] = self._stored(key)
            else:  # vllm-ascend has the parameter, even where quant_bias stands in for it
                sources["bias"] = SourceTensor.of(torch.zeros(rows, dtype=self._dtype))
        if layer.name in self._checkpoint.schemes:
            tensors = self._checkpoint.engine_tensors(layer.name, self._dtype)
            sources |= {name: SourceTensor.of(tensor) for name, tensor in tensors.items()}
        if dim is None:
            return sources
        slices = self._slices(layer, dim)
        for name, source in sources.items():
            if name == "weight" or (dim == 0 and source.spec.shape[0] == rows and not name.startswith("input_")):
                sources[name] = source._replace(dim=dim, slices=slices)
        return sources

    def _stored(self, key: str) -> SourceTensor:
        self._unused.discard(key)
        files = self._checkpoint.files
        if not (spec := files.spec(key)).dtype.is_floating_point:
            return SourceTensor(spec, functools.partial(files.view, key))
        return SourceTensor(spec._replace(dtype=self._dtype), lambda: cast(key, files.view(key), self._dtype))

    def _slices(self, layer: LayerSpec, dim: int) -> list[slice]:
        ranks, head_dim = range(self._world_size), self._decoder.head_dim
        if layer.sizes[dim] == "kv":
            heads = (heads_of_rank(self._decoder.kv_heads, rank, self._world_size) for rank in ranks)
            return [slice(own.start * head_dim, own.stop * head_dim) for own in heads]
        length = self._padded_vocabulary if layer.sizes[dim] == "vocabulary" else layer.shape[dim]
        return [slice(rank * length // len(ranks), (rank + 1) * length // len(ranks)) for rank in ranks]
