"""Which slice of which tensor each vLLM rank holds, and under what name. Computing this reads no weights."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...attention.scale_files import heads_of_rank
from ...io.folders import CONFIG
from ...io.safetensors_reader import TensorSpec
from ...ops import FLOAT_DTYPES
from ..ascend.schema import FORMAT as ASCEND
from ..drafts import draft_module
from ..engines.config_view import HEAD, DecoderSpec
from ..engines.modules import KV_HEADS, EngineModule, Kind, LayerSpec, Section
from ..engines.rules import check_same_scheme
from ..hf_checkpoint import FLOAT, HFCheckpoint, cast


class SourceTensor(NamedTuple):
    """One tensor of the checkpoint, and each rank's slices of it."""

    spec: TensorSpec  # of the full tensor, in the dtype to write
    read: Callable[[], Tensor]
    dim: int = 0
    slices: Sequence[Sequence[slice]] | None = None  # None if it is replicated. A slice is zero-padded past the end.

    @classmethod
    def of(cls, tensor: Tensor) -> "SourceTensor":
        return cls(TensorSpec.of(tensor), lambda: tensor)

    @property
    def shard_spec(self) -> TensorSpec:
        shape = list(self.spec.shape)
        if self.slices is not None:
            shape[self.dim] = sum(own.stop - own.start for own in self.slices[0])
        return TensorSpec(self.spec.dtype, tuple(shape))

    def shard(self, full: Tensor, rank: int) -> list[Tensor]:
        """Return tensors whose concatenated bytes are this rank's shard."""
        if self.slices is None:
            return [full]
        pieces = [full[(slice(None),) * self.dim + (own,)] for own in self.slices[rank]]
        return [*pieces, full.new_zeros(math.prod(self.shard_spec.shape) - sum(piece.numel() for piece in pieces))]


class RankPartition:
    """A checkpoint's tensor-parallel partition.

    Attributes:
        sources: What each of the engine's tensors concatenates.
        specs: The dtype and shape of each of them, which are the same on every rank.
        schemes: The scheme of each of the engine's modules.
        drafts: The stored tensors of draft layers, which the engine's sharded loader has no place for.
    """

    def __init__(self, checkpoint: HFCheckpoint, world_size: int, dtype: torch.dtype) -> None:
        self._checkpoint, self._world_size, self._dtype = checkpoint, world_size, dtype
        self._decoder = decoder = DecoderSpec(checkpoint.config, checkpoint.folder / CONFIG)
        decoder.check_servable()
        modules = list(decoder.modules())
        self._check_layout_is_known(modules)
        check_divisible(modules, world_size, checkpoint.folder)
        checkpoint.check_shardable(dtype)
        checkpoint.check_convertible()
        stored = {*checkpoint.other_keys(), *(f"{name}.weight" for name in checkpoint.schemes)}
        self._norms_have_bias = checkpoint.format == ASCEND and any("norm.bias" in key for key in stored)
        self.drafts = {key for key in checkpoint.files.specs if draft_module(key, checkpoint.config)}
        self._unused = {key for key in stored - self.drafts if not key.endswith("rotary_emb.inv_freq")}

        self.sources: dict[str, list[SourceTensor]] = {}
        self.specs: dict[str, TensorSpec] = {}
        self.schemes: dict[str, str] = {}
        for module in modules:
            for key, sources in self._tensors_of(module).items():
                self.sources[key], self.specs[key] = sources, _joined_spec(sources, module.experts)
        if decoder.is_tied and f"{HEAD}.weight" in self._unused:
            self._check_tied_head()
        if self._unused:
            raise ValueError(
                f"{checkpoint.folder} has {min(self._unused)}, which vLLM's model does not have. "
                f"Check that {CONFIG} belongs to these weights."
            )

    def _check_tied_head(self) -> None:
        files, key = self._checkpoint.files, f"{HEAD}.weight"
        if not torch.equal(files.view(key), files.view(self._decoder.embedding)):
            raise ValueError(
                f"{key} in {files.folder} differs from the embedding, to which {CONFIG} ties it, so vLLM would "
                "drop it. Set tie_word_embeddings to false."
            )
        self._unused.remove(key)

    def _check_layout_is_known(self, modules: list[EngineModule]) -> None:
        checkpoint, decoder = self._checkpoint, self._decoder
        has_latent_attention = any(module.name.endswith(".kv_b_proj") for module in modules)
        if not decoder.family.is_shardable or (has_latent_attention and checkpoint.format == ASCEND):
            raise ValueError(
                f"{checkpoint.folder} is a {decoder.model_type} model in the format {checkpoint.format}, whose "
                "layout in the engine is not known for every release and kernel. Serve it unsharded: "
                "the engine splits it."
            )
        stacked = [key for key in checkpoint.files.specs if key.endswith(".experts.down_proj")]
        if stacked:
            raise ValueError(
                f"{checkpoint.folder} stores all experts in one tensor ({stacked[0]}), and shards are made from one "
                "tensor per expert. Quantize and export it first, or serve it unsharded."
            )

    def _tensors_of(self, module: EngineModule) -> dict[str, list[SourceTensor]]:
        if module.kind is Kind.ATTENTION:
            tensors = self._checkpoint.engine_attention(self._dtype)
            return {f"{module.name}.{name}": [SourceTensor.of(tensor)] for name, tensor in tensors.items()}
        by_layer = [self._sources_of(layer, module) for layer in module.layers]
        if module.kind is Kind.PARAMETER:
            return {module.name: [by_layer[0]["weight"]]}
        layers = zip(module.layers, by_layer, strict=True)
        check_same_scheme(module.name, {self._scheme(layer, sources): layer.name for layer, sources in layers})
        self.schemes[module.name] = self._checkpoint.schemes.get(module.layers[0].name, FLOAT)
        if module.kind is Kind.EXPERTS:
            self._check_experts(module, by_layer[0])
        separator = "_" if module.kind is Kind.EXPERTS else "."
        return {
            module.name + separator + name: [first] if name.startswith("input_") else [own[name] for own in by_layer]
            for name, first in by_layer[0].items()
        }

    def _check_experts(self, module: EngineModule, sources: dict[str, SourceTensor]) -> None:
        scheme, gate_up = self.schemes[module.name], f"{module.name.rpartition('.')[0]}.w13"
        if "input_scale" in sources or _is_per_tensor(sources) or scheme != self.schemes[gate_up]:
            raise ValueError(
                f"{module.layers[0].name} in {self._checkpoint.folder} is {self._scheme(module.layers[0], sources)}. "
                "Engines run a block's experts all in float, or all with scales per channel and per token. "
                "Quantize the model again."
            )

    def _scheme(self, layer: LayerSpec, sources: dict[str, SourceTensor]) -> str:
        inputs = (f"{name} {source.read().item():.9g}" for name, source in sources.items() if name.startswith("input_"))
        scheme = self._checkpoint.schemes.get(layer.name, FLOAT) + (" per tensor" if _is_per_tensor(sources) else "")
        return ", ".join([scheme, *inputs])

    def _sources_of(self, layer: LayerSpec, module: EngineModule) -> dict[str, SourceTensor]:
        files, rows, dim = self._checkpoint.files, layer.shape[0], module.shard_dim
        is_int8, dtype = layer.name in self._checkpoint.schemes, torch.float32 if module.is_fp32 else self._dtype
        if is_int8 and module.kind not in (Kind.LINEAR, Kind.EXPERTS):
            raise ValueError(f"{layer.name} in {self._checkpoint.folder} is int8, and vLLM keeps it in float. Skip it.")
        key = layer.name if module.kind is Kind.PARAMETER else f"{layer.name}.weight"
        files.expect(key, (torch.int8,) if is_int8 else FLOAT_DTYPES, layer.shape)
        sources = {"weight": self._stored(key, dtype)}
        if is_int8:
            sources |= self._scales_of(layer.name, is_lazy=module.kind is Kind.EXPERTS)
        may_have_bias = self._norms_have_bias and module.kind is Kind.RMS_NORM
        if layer.has_bias or may_have_bias:
            key = f"{layer.name}.bias"
            if key not in files.specs and (may_have_bias or "quant_bias" in sources):
                sources["bias"] = SourceTensor.of(torch.zeros(rows, dtype=dtype))  # vllm-ascend has the parameter
            else:
                files.expect(key, FLOAT_DTYPES, (rows,))
                sources["bias"] = self._stored(key, dtype)
        if dim is None:
            return sources
        slices = _slices(layer.sections, self._world_size)
        for name, source in sources.items():
            if name == "weight" or (dim == 0 and source.spec.shape[0] == rows and not name.startswith("input_")):
                sources[name] = source._replace(dim=dim, slices=slices)
        if _is_per_tensor(sources) and len(layer.sections) > 1:  # vLLM has one scale for each part of a packed layer
            sources["weight_scale"] = SourceTensor.of(sources["weight_scale"].read().repeat(len(layer.sections)))
        return sources

    def _scales_of(self, layer: str, *, is_lazy: bool) -> dict[str, SourceTensor]:
        """An int8 layer's other tensors. Lazy ones are read again when needed: all experts' can take a gigabyte."""

        def read(name: str) -> Tensor:
            return self._checkpoint.engine_tensors(layer, self._dtype)[name]

        return {
            name: SourceTensor(TensorSpec.of(own), functools.partial(read, name)) if is_lazy else SourceTensor.of(own)
            for name, own in self._checkpoint.engine_tensors(layer, self._dtype).items()
        }

    def _stored(self, key: str, dtype: torch.dtype) -> SourceTensor:
        self._unused.discard(key)
        files = self._checkpoint.files
        spec = files.spec(key)
        if not spec.dtype.is_floating_point:
            return SourceTensor(spec, functools.partial(files.view, key))
        return SourceTensor(spec._replace(dtype=dtype), lambda: cast(key, files.view(key), dtype))


def check_divisible(modules: Iterable[EngineModule], world_size: int, folder: Path) -> None:
    """Raise unless all modules can be split over the ranks, and list the sizes that fit."""
    sections = dict.fromkeys(section for module in modules for layer in module.layers for section in layer.sections)
    ordered = sorted(sections, key=lambda section: not section.unit.endswith("heads"))

    def indivisible(ranks: int) -> Section | None:
        uneven = (section for section in ordered if section.units % ranks)
        return next((section for section in uneven if section.unit != KV_HEADS or ranks % section.units), None)

    found = indivisible(world_size)
    if found:
        largest = min(section.units for section in sections if section.unit != KV_HEADS)
        sizes = ", ".join(str(ranks) for ranks in range(1, largest + 1) if not indivisible(ranks))
        raise ValueError(
            f"The {found.units} {found.unit} of {folder} cannot be split over "
            f"{world_size} ranks. The tensor-parallel sizes that fit are {sizes}."
        )


def _is_per_tensor(sources: dict[str, SourceTensor]) -> bool:
    return "weight_scale" in sources and len(sources["weight_scale"].spec.shape) == 1


def _joined_spec(sources: list[SourceTensor], experts: int) -> TensorSpec:
    """The spec of the shards' concatenation along dim 0, as a stack if there are `experts`."""
    dtype, shape = sources[0].shard_spec
    if not shape:
        return TensorSpec(dtype, shape)
    rows = sum(source.shard_spec.shape[0] for source in sources)
    return TensorSpec(dtype, (experts, rows // experts, *shape[1:]) if experts else (rows, *shape[1:]))


@functools.lru_cache(maxsize=64)
def _slices(sections: tuple[Section, ...], world_size: int) -> Sequence[Sequence[slice]]:
    """For each rank, its share of each section."""
    slices: list[list[slice]] = [[] for _ in range(world_size)]
    start = 0
    for section in sections:
        for rank, own in enumerate(slices):
            units = heads_of_rank(section.units, rank, world_size)
            own.append(slice(start + units.start * section.width, start + units.stop * section.width))
        start += section.length
    return slices
