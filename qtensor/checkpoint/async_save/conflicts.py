"""Finding the keys under which ranks hold different values. DCP writes one rank's, and drops the others in silence."""

import zlib
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from ...io.checksums import tensors_checksum
from ..buffer.tensor_metadata import plain_tensors

Fingerprints = dict[tuple[str, tuple[int, ...]], str]  # by name, and by the offset of a shard

_NAMES_SHOWN = 5


class KeyConflictError(ValueError):
    """Ranks hold different parameters under one name, so no checkpoint of them could resume."""


def fingerprint(value: Any) -> str:
    if isinstance(value, Tensor):
        return tensors_checksum(dict(plain_tensors(value)))
    return f"{zlib.crc32(value if isinstance(value, bytes) else repr(value).encode()):08x}"


def describe_conflicts(ranks: Sequence[Fingerprints], must_agree: Collection[str]) -> str | None:
    """Return a warning if ranks differ under any key. Raise if that key is in `must_agree`."""
    first: Fingerprints = {}
    names = sorted({key[0] for rank in ranks for key, own in rank.items() if first.setdefault(key, own) != own})
    if fatal := [name for name in names if name in must_agree]:
        raise KeyConflictError(
            f"The ranks hold different parameters under one name, and a checkpoint keeps one: {_some(fatal)}. "
            "Give each pipeline stage's layers their names in the whole model, make shards DTensors, or "
            "synchronize the replicas."
        )
    if not names:
        return None
    return (
        f"The ranks hold different values for {_some(names)}, and only the lowest rank's are saved. "
        "To keep each rank's own, give them different names: in extra, a key that includes the rank, and in pipeline "
        "stages, the layers' names in the whole model."
    )


def _some(names: Sequence[str]) -> str:
    shown = sorted(names, key=lambda name: not name.startswith("extra"))[:_NAMES_SHOWN]  # not hidden by DDP's buffers
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")
