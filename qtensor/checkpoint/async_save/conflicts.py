"""Finding the keys under which ranks hold different values. DCP writes one rank's, and drops the others in silence."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...io.checksums import tensors_checksum
from ..buffer.digests import ShardDigests, whole_digest
from ..buffer.tensor_metadata import plain_tensors

_NAMES_SHOWN = 5


class KeyConflictError(ValueError):
    """Ranks disagree in such a way that no checkpoint of them could resume."""


class Fingerprints(NamedTuple):
    """One rank's values, in short."""

    whole: dict[str, str]  # by name
    shards: dict[tuple[str, tuple[int, ...]], str]  # of DTensors, by name and offset


def fingerprint(value: Any) -> str:
    if isinstance(value, Tensor):
        return tensors_checksum(dict(plain_tensors(value)))
    return f"{zlib.crc32(value if isinstance(value, bytes) else repr(value).encode()):08x}"


def own_names(ranks: Sequence[Fingerprints], must_agree: Collection[str]) -> list[set[str]]:
    """Return the names under which each rank differs from the lowest that has them. Raise if any is in `must_agree`."""
    own = _differences([rank.whole for rank in ranks])
    fatal = {name for names in own for name in names if name in must_agree}
    if fatal:
        raise KeyConflictError(
            f"The ranks hold different parameters under one name, and a checkpoint keeps one: {some(fatal)}. "
            "Give each pipeline stage's layers their names in the whole model, make shards DTensors, or "
            "synchronize the replicas."
        )
    return own


def describe_replicas(ranks: Sequence[Fingerprints]) -> str | None:
    """Return a warning if a DTensor differs between ranks that it claims to be replicated on."""
    names = {name for keys in _differences([rank.shards for rank in ranks]) for name, _ in keys}
    if not names:
        return None
    return f"The replicas of {some(names)} differ, and only the lowest rank's are saved. Synchronize them."


def join_bases(bases: Sequence[Mapping[str, ShardDigests]], saved: Collection[str]) -> dict[str, str | None]:
    """Return the digest of each frozen parameter that the ranks leave out. They must all leave it out, or none."""
    shards: dict[str, ShardDigests] = {}
    for base in bases:
        shards |= {name: digests | shards.get(name, {}) for name, digests in base.items()}
    disputed = [name for name in shards if name in saved]
    if disputed:
        raise KeyConflictError(
            f"Only some ranks have changed the frozen {some(disputed)}. "
            "Fuse without trainable_only, or let it require a gradient on all ranks."
        )
    return {name: whole_digest(digests) for name, digests in shards.items()}


def some(names: Collection[str]) -> str:
    shown = sorted(names)[:_NAMES_SHOWN]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


def _differences(ranks: Sequence[Mapping[Any, str]]) -> list[set[Any]]:
    first: dict[Any, str] = {}
    return [{key for key, own in rank.items() if first.setdefault(key, own) != own} for rank in ranks]
