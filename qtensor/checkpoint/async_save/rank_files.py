"""What DCP cannot hold: the values in which a rank differs from the lowest one, and the exact structure of `extra`."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch.distributed as dist

from ...io.checksums import json_checksum
from ...io.dcp_reader import load_weights
from ...io.folders import file_in, parsing
from .. import pickles
from ..buffer.tensor_metadata import StateKey, fqn
from .manifest import CheckpointInfo


class RankFile(NamedTuple):
    """The content of `rank-N.pt`. A rank that has nothing to add writes none."""

    values: dict[str, Any]  # by DCP's name. Bytes are from `torch.save`.
    outlines: dict[str, bytes]  # by each top-level key of `extra`, as a string: see `ExtraEntry`

    @staticmethod
    def name(rank: int) -> str:
        return f"rank-{rank}.pt"

    @classmethod
    def read(cls, checkpoint: CheckpointInfo | None, rank: int) -> Self:
        if checkpoint is None or cls.name(rank) not in checkpoint.files:
            return cls({}, {})
        path = file_in(checkpoint.folder, cls.name(rank))
        with parsing(path):
            return cls(**load_weights(path, path))


class ExtraEntry(NamedTuple):
    """A top-level entry of `extra`. DCP stores its leaves, and forgets the types of keys and the empty dicts."""

    archive: bytes  # its key, DCP's name for it, and its outline: its dicts and lists, with None for each leaf
    outline: str  # the outline's repr, which unlike a pickle is the same on all ranks if the outline is
    leaves: list[str]  # DCP's names

    @classmethod
    def of(cls, key: Any, value: Any, path: StateKey, leaf_paths: Collection[StateKey]) -> Self:
        leaves = []

        def outline_of(value: Any, path: StateKey) -> Any:
            if path in leaf_paths:
                leaves.append(fqn(path))
                return None
            if not isinstance(value, Mapping):
                return [outline_of(item, (*path, index)) for index, item in enumerate(value)]
            outline = _empty_like(value)
            for key, item in value.items():
                outline[key] = outline_of(item, (*path, str(key)))
            return outline

        outline = outline_of(value, path)
        return cls(pickles.dumps(fqn(path), (key, fqn(path), outline)), repr(outline), leaves)

    def fingerprint(self, fingerprints: Mapping[str, str]) -> str:
        """Combine the outline with the fingerprints of those leaves that are not shards."""
        return json_checksum([self.outline, *map(fingerprints.get, self.leaves)])


def entry_owners(fingerprints_by_rank: Sequence[Mapping[str, str]]) -> dict[str, int | None]:
    """Return the lowest rank that has each entry of `extra`, or None if those that have it differ."""
    first: dict[str, tuple[int, str]] = {}
    different = set()
    for rank, fingerprints in enumerate(fingerprints_by_rank):
        for key, fingerprint in fingerprints.items():
            if first.setdefault(key, (rank, fingerprint))[1] != fingerprint:
                different.add(key)
    return {key: None if key in different else rank for key, (rank, _) in first.items()}


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _empty_like(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Keep the class of a dict, if `weights_only=True` can build it."""
    if type(mapping) is collections.defaultdict and mapping.default_factory in (dict, float, int, list, set):
        return collections.defaultdict(mapping.default_factory)
    return type(mapping)() if type(mapping) in (collections.Counter, collections.OrderedDict) else {}  # type: ignore[return-value]
