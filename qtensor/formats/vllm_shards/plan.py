"""Which part of which tensor each rank of vLLM holds, and under what name. Planning reads no weights."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...attention.scale_files import heads_of_rank
from ...io.folders import CONFIG
from ...io.safetensors_reader import Spec
from ...models.decoder import EMBEDDING, HEAD, Decoder, Member, Module, check_alike, check_servable
from ...ops import FLOAT_DTYPES
from ..hf_checkpoint import FLOAT, Checkpoint, cast

_VOCABULARY_PADDING = 64  # vLLM's


class Piece(NamedTuple):
    """One tensor of the checkpoint, and every rank's share of it."""

    spec: Spec  # of the whole, as it is to be written
    read: Callable[[], Tensor]
    dim: int = 0
    shares: list[slice] | None = None  # None if every rank has all of it. Past its end are zeros.

    @classmethod
    def of(cls, tensor: Tensor) -> "Piece":
        return cls(Spec.of(tensor), lambda: tensor)

    @property
    def share_spec(self) -> Spec:
        shape = list(self.spec.shape)
        if self.shares is not None:
            shape[self.dim] = self.shares[0].stop - self.shares[0].start
        return Spec(self.spec.dtype, tuple(shape))

    def share(self, whole: Tensor, rank: int) -> list[Tensor]:
        """Tensors whose bytes, one after the other, are the rank's."""
        if self.shares is None:
            return [whole]
        own = whole[(slice(None),) * self.dim + (self.shares[rank],)]
        return [own, own.new_zeros(math.prod(self.share_spec.shape) - own.numel())]


class ShardPlan:
    """`pieces` has what each of a rank's tensors is joined from, along dim 0."""

    def __init__(self, checkpoint: Checkpoint, world_size: int, dtype: torch.dtype) -> None:
        self._checkpoint, self._world_size, self._dtype = checkpoint, world_size, dtype
        check_servable(checkpoint.config, checkpoint.folder / CONFIG)
        self._decoder = decoder = Decoder(checkpoint.config, checkpoint.folder / CONFIG)
        self._padded_vocabulary = math.ceil(decoder.vocabulary / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        self._check_divisible()
        checkpoint.check_shardable(dtype)
        self._unused = set(checkpoint.other_keys()) - ({f"{HEAD}.weight"} if decoder.is_tied else set())
        self._norms_have_bias = checkpoint.format == "ascend" and any("norm.bias" in key for key in self._unused)

        self.pieces: dict[str, list[Piece]] = {}
        self.schemes: dict[str, str] = {}  # of the fused layers
        for module in decoder.modules():
            self.schemes[module.name] = checkpoint.schemes.get(module.members[0].name, FLOAT)
            self.pieces |= {f"{module.name}.{name}": pieces for name, pieces in self._fuse(module).items()}
        for attention in decoder.attention_names():
            for name, tensor in checkpoint.engine_attention(dtype).items():
                self.pieces[f"{attention}.attn.{name}"] = [Piece.of(tensor)]
        if self._unused:
            raise ValueError(
                f"{checkpoint.folder} has {min(self._unused)}, for which vLLM's model has no place. "
                f"Check that {CONFIG} belongs to these weights."
            )

    @property
    def specs(self) -> dict[str, Spec]:
        """The same on every rank."""
        specs = {}
        for key, (first, *others) in self.pieces.items():
            dtype, shape = first.share_spec
            if others:
                shape = (shape[0] + sum(piece.share_spec.shape[0] for piece in others), *shape[1:])
            specs[key] = Spec(dtype, shape)
        return specs

    def _check_divisible(self) -> None:
        decoder = self._decoder

        def obstacle(ranks: int) -> str | None:
            counts = {
                "attention heads": decoder.heads,
                "KV heads": decoder.kv_heads if ranks % decoder.kv_heads else ranks,  # ranks may share one
                "MLP channels": decoder.intermediate,
                f"vocabulary rows (padded to a multiple of {_VOCABULARY_PADDING})": self._padded_vocabulary,
            }
            return next((f"{count} {name}" for name, count in counts.items() if count % ranks), None)

        if found := obstacle(self._world_size):
            sizes = ", ".join(str(ranks) for ranks in range(1, decoder.heads + 1) if not obstacle(ranks))
            raise ValueError(
                f"The {found} of {self._checkpoint.folder} cannot be split over {self._world_size} ranks. "
                f"The tensor-parallel sizes that fit are {sizes}."
            )

    def _fuse(self, module: Module) -> dict[str, list[Piece]]:
        members = [self._pieces_of(member, module.split) for member in module.members]
        check_alike(module, [self._recipe(*pair) for pair in zip(module.members, members, strict=True)])
        return {
            name: [first] if name.startswith("input_") else [pieces[name] for pieces in members]
            for name, first in members[0].items()
        }

    def _recipe(self, member: Member, pieces: dict[str, Piece]) -> str:
        inputs = (f"{name} {piece.read().item():.9g}" for name, piece in pieces.items() if name.startswith("input_"))
        is_by_tensor = "weight_scale" in pieces and len(pieces["weight_scale"].spec.shape) == 1
        scheme = self._checkpoint.schemes.get(member.name, FLOAT) + (" by tensor" if is_by_tensor else "")
        return ", ".join([scheme, *inputs])

    def _pieces_of(self, member: Member, split: int | None) -> dict[str, Piece]:
        pieces, rows = {"weight": self._stored(f"{member.name}.weight")}, member.shape[0]
        if member.has_bias or (self._norms_have_bias and member.name.endswith("norm")):
            if (key := f"{member.name}.bias") in self._checkpoint.files.specs:
                self._checkpoint.files.expect(key, FLOAT_DTYPES, (rows,))
                pieces["bias"] = self._stored(key)
            else:  # vllm-ascend has the parameter, even where quant_bias stands in for it
                pieces["bias"] = Piece.of(torch.zeros(rows, dtype=self._dtype))
        if member.name in self._checkpoint.schemes:
            tensors = self._checkpoint.engine_tensors(member.name, self._dtype)
            pieces |= {name: Piece.of(tensor) for name, tensor in tensors.items()}
        if split is None:
            return pieces
        shares = self._shares(member, split)
        for name, piece in pieces.items():
            if name == "weight" or (split == 0 and piece.spec.shape[0] == rows and not name.startswith("input_")):
                pieces[name] = piece._replace(dim=split, shares=shares)
        return pieces

    def _stored(self, key: str) -> Piece:
        self._unused.discard(key)
        files = self._checkpoint.files
        if not (spec := files.spec(key)).dtype.is_floating_point:
            return Piece(spec, functools.partial(files.view, key))
        return Piece(spec._replace(dtype=self._dtype), lambda: cast(key, files.view(key), self._dtype))

    def _shares(self, member: Member, dim: int) -> list[slice]:
        ranks, head_size = range(self._world_size), self._decoder.head_size
        if member.is_kv:
            heads = (heads_of_rank(self._decoder.kv_heads, rank, self._world_size) for rank in ranks)
            return [slice(own.start * head_size, own.stop * head_size) for own in heads]
        length = self._padded_vocabulary if member.name in (EMBEDDING, HEAD) else member.shape[dim]
        return [slice(rank * length // len(ranks), (rank + 1) * length // len(ranks)) for rank in ranks]
