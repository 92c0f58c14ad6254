"""Reading this rank's share of the values in a DCP folder. `dcp.load` would unpickle whatever the folder names."""

import copy
import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._compat import set_element
from ...distributed.dtensor import local, shard_offset, wrap_like
from ...io.dcp_reader import METADATA, DcpFolder
from ...io.folders import parsing
from .. import pickles
from ..async_save.manifest import MANIFEST, read_manifest
from ..async_save.rank_files import RankFile, rank_and_world_size
from ..buffer.tensor_metadata import StateKey
from ..shared_tensors import read_shared


class StoredCheckpoint:
    """A checkpoint's values, by DCP's names. One that differed between ranks is this rank's, at the same world size."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder) if (folder / MANIFEST).exists() else None
        self._dcp = DcpFolder(folder)
        with parsing(folder / METADATA):
            self._entries = dict(self._dcp.metadata.state_dict_metadata)
            paths = self._dcp.metadata.planner_data or {}
            self.paths: dict[str, StateKey] = {name: tuple(paths.get(name, [name])) for name in self._entries}
        self.rank_file = functools.cache(functools.partial(RankFile.read, self.manifest))
        rank, world_size = rank_and_world_size()
        self.has_same_ranks = self.manifest is not None and self.manifest.contents.world_size == world_size
        self._own = self.rank_file(rank).values if self.has_same_ranks else {}

    def mismatch(
        self, reason: str, remedy: str = "Build the model and the optimizers as the saved run did"
    ) -> ValueError:
        return ValueError(f"Cannot resume from {self.folder}: {reason}. {remedy}.")

    def shape(self, name: str) -> torch.Size | None:
        """Return the global shape of a tensor, and None for any other value."""
        if name in self._own:
            return getattr(self._own[name], "shape", None)
        return getattr(self._entries[name], "size", None)

    def fill(self, name: str, tensor: Tensor) -> None:
        """Copy a stored tensor into one of the same shape, a chunk at a time."""
        if name in self._own and not isinstance(tensor, DTensor):
            tensor.detach().copy_(self._own[name])
            return
        for piece, place in self._pieces(name, tensor):
            _narrow(local(tensor), place, piece.shape).detach().copy_(piece)

    def read(self, name: str, like: Any = None) -> Any:
        """Return a value on the CPU, in its stored format. A tensor is sharded as `like` is, if that has its shape."""
        is_sharded = isinstance(like, DTensor) and like.shape == self.shape(name)
        if name in self._own and not is_sharded:
            value = self._own[name]
            return self._unpickle(name, value, like) if isinstance(value, bytes) else value
        if self.shape(name) is None:
            return self._unpickle(name, self._dcp.archive(name), like)
        like = like if is_sharded else torch.empty(self._entries[name].size, device="meta")
        shape = local(like).shape
        shard = None
        for piece, place in self._pieces(name, like):
            if piece.shape == shape:
                shard = piece.clone() if is_sharded else piece  # a view would keep its whole chunk alive
            else:
                shard = piece.new_zeros(shape) if shard is None else shard
                _narrow(shard, place, piece.shape).copy_(piece)
        if shard is None:
            shard = torch.zeros(shape, dtype=self._entries[name].properties.dtype, device="cpu")
        return wrap_like(shard, like)

    def read_outlined(self, name: str, outline: Any, like: Any = None, *, is_exact: bool = False) -> Any:
        """Read the leaves of nested dicts and lists. `like` has the same structure, as far as it is known."""
        if isinstance(outline, list):
            likes = dict(enumerate(like)) if isinstance(like, list) else {}
            items = enumerate(outline)
            return [self.read_outlined(f"{name}.{i}", item, likes.get(i), is_exact=is_exact) for i, item in items]
        if not isinstance(outline, dict):
            return self.read(name, like) if name in self._entries else {}  # DCP drops an empty dict from a list
        likes = like if isinstance(like, dict) else {}
        outline = outline if is_exact else _with_original_keys(outline, likes)
        result = copy.copy(like if isinstance(like, dict) and type(outline) is dict else outline)  # for its class
        result.clear()
        for key, item in outline.items():
            result[key] = self.read_outlined(f"{name}.{key}", item, likes.get(key), is_exact=is_exact)
        return result

    def _pieces(self, name: str, tensor: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
        """Yield the stored pieces of this rank's shard of `tensor`, each with its place in that shard."""
        if not local(tensor).numel():
            return
        starts = shard_offset(tensor)
        stops = [start + size for start, size in zip(starts, local(tensor).shape, strict=True)]
        for chunk in self._entries[name].chunks:
            firsts = list(map(max, chunk.offsets, starts))
            ends = map(min, map(int.__add__, chunk.offsets, chunk.sizes), stops)
            sizes = _minus(ends, firsts)
            if all(size > 0 for size in sizes):
                piece = _narrow(self._chunk(name, chunk), _minus(firsts, chunk.offsets), sizes)
                yield piece, _minus(firsts, starts)

    def _chunk(self, name: str, chunk: Any) -> Tensor:
        if name in self._dcp.shared_names:
            return read_shared(self.folder, self._dcp.infos[name, tuple(chunk.offsets)])
        return self._dcp.chunk(name, chunk)

    def _unpickle(self, name: str, archive: bytes, like: Any) -> Any:
        return pickles.loads(f"{name} in {self.folder}", archive, _record_classes(like))


def outline_of(paths: Iterable[StateKey]) -> dict[str, Any]:
    """Rebuild the nested dicts and lists that DCP flattened to these paths, with None for each leaf."""
    outline: dict[str, Any] = {}
    for path in paths:
        set_element(outline, path, None)
    return outline


def is_empty(value: Any) -> bool:
    """Whether DCP stores nothing for a value."""
    return isinstance(value, Mapping) and all(map(is_empty, value.values()))


def _with_original_keys(outline: dict[Any, Any], like: Mapping[Any, Any]) -> dict[Any, Any]:
    """Undo what DCP does to a dict: it turns keys into strings, and drops those whose value is an empty dict."""
    known = {str(key): key for key in like}
    are_integers = all(map(_is_integer, outline)) and not any(isinstance(key, str) for key in like)
    restored = {known.get(key, int(key) if are_integers else key): item for key, item in outline.items()}
    return restored | {key: {} for key, value in like.items() if key not in restored and isinstance(value, Mapping)}


def _is_integer(key: str) -> bool:
    return key.removeprefix("-").isdecimal() and str(int(key)) == key


def _record_classes(value: Any) -> Iterator[type]:
    """Yield the dataclasses, named tuples and enums in a value of the caller's, which a checkpoint may hold too."""
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if is_dataclass or isinstance(value, enum.Enum) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        yield type(value)
    if is_dataclass:
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    for item in value if isinstance(value, list | tuple) else ():
        yield from _record_classes(item)


def _narrow(tensor: Tensor, starts: Iterable[int], sizes: Iterable[int]) -> Tensor:
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if size < tensor.shape[dim]:
            tensor = tensor.narrow(dim, start, size)
    return tensor


def _minus(left: Iterable[int], right: Iterable[int]) -> list[int]:
    return [first - second for first, second in zip(left, right, strict=True)]
