"""Checking a model against a checkpoint, and filling its tensors in place."""

import warnings
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ...distributed.dtensor import local
from ...tensors.int8.weight import Int8Weight
from ..async_save.conflicts import fingerprint, some
from ..buffer.digests import ShardDigests, shard_digests, whole_digest
from ..buffer.model_parts import ModelParts
from ..buffer.tensor_metadata import StateKey, fqn
from .sections import Sections
from .stored import StoredCheckpoint, is_empty, outline_of


class WeightLoad:
    """The load of one rank's part of a model. The constructor checks it, and changes nothing.

    Args:
        stored: The checkpoint.
        sections: Where its values belong.
        parts: This rank's part of the model.
        names: The keys of the whole model's state dict.
        overrides: The path of further tensors of the model, under their names.
    """

    def __init__(
        self,
        stored: StoredCheckpoint,
        sections: Sections,
        parts: ModelParts,
        names: Collection[str],
        overrides: StateKey | None,
    ) -> None:
        self._stored, self._parts = stored, parts
        self._state = parts.state_dict()
        self._sources = {name: fqn(paths[0][: sections.model_depth + 1]) for name, paths in sections.model.items()}
        self._sources |= {str(path[-1]): fqn(path) for path in sections.rest if path[:-1] == overrides}
        recorded = stored.manifest.contents.base if stored.manifest else None
        self._base = {name: digest for name, digest in (recorded or {}).items() if name not in self._sources}
        unexpected = (self._sources.keys() | self._base.keys()) - set(names)
        if unexpected:
            raise stored.mismatch(f"the model lacks {some(unexpected)}")
        self._unchecked = self._check_missing()
        self.is_partial = recorded is not None or bool(self._unchecked)
        self.names = self._sources.keys() & self._state.keys()
        self._extra_state = {}
        for name in sorted(self.names):
            own = self._state[name]
            if isinstance(own, Tensor) and not name.endswith("_extra_state"):
                self._check_tensor(name, own)
            else:
                outline = outline_of(("", *path[sections.model_depth + 1 :]) for path in sections.model[name])
                self._extra_state[name] = stored.read_outlined(self._sources[name], outline[""], own)
        self._tensors = {name: self._state[name] for name in sorted(self.names - self._extra_state.keys())}
        self._check_ties()

    def base_digests(self) -> dict[str, ShardDigests]:
        return {name: shard_digests(self._state[name]) for name in self._base if name in self._state}

    def check_base(self, digests_by_rank: list[dict[str, ShardDigests]], rank: int) -> None:
        """Raise unless the frozen parameters that the checkpoint leaves out are the ones that it was trained on."""
        different = []
        for name, own in digests_by_rank[rank].items():
            shards = {key: sums for digests in digests_by_rank for key, sums in digests.get(name, {}).items()}
            digest = whole_digest(shards | own)  # of replicas, each rank checks its own
            if digest and self._base[name] and digest != self._base[name]:
                different.append(name)
        if different:
            raise self._stored.mismatch(
                f"it was trained on another frozen base, which differs in {some(different)}",
                "Load the same base first, in the same dtype and quantized in the same way. If it differs only by "
                "rounding, as when it is quantized on other hardware, pass check_base=False",
            )
        has_frozen = any(map(_is_frozen, self._tensors.values()))
        if self._unchecked and has_frozen and not self._stored.manifest:  # so not saved with ignore_frozen_params
            raise self._stored.mismatch(
                f"it holds frozen parameters, but lacks {some(self._unchecked)}",
                "If those were left out on purpose, pass check_base=False",
            )
        if self._unchecked:
            warnings.warn(
                f"{self._stored.folder} has neither values nor digests for the frozen {some(self._unchecked)}. "
                "They stay as they are, and cannot be checked.",
                stacklevel=2,
            )

    def apply(self) -> None:
        for name, tensor in self._tensors.items():
            self._stored.fill(self._sources[name], tensor)
        self._parts.load_state_dict(self._tensors | self._extra_state)  # a hook may have handed out copies

    def _check_missing(self) -> list[str]:
        """Return the frozen parameters that are absent from a checkpoint that does not say what it left out."""
        absent = [name for name in self._state if name not in self._sources and name not in self._base]
        absent = [name for name in absent if not is_empty(self._state[name])]
        is_listed = self._stored.manifest is not None and self._stored.manifest.version > 2
        missing = [name for name in absent if is_listed or not _is_frozen(self._state[name])]
        if missing:
            raise self._stored.mismatch(f"it lacks {some(missing)}")
        return absent

    def _check_tensor(self, name: str, own: Tensor) -> None:
        stored, source = self._stored, self._sources[name]
        if nn.parameter.is_lazy(own):
            raise stored.mismatch(f"the model's {name} has no shape yet", "Run a forward pass first")
        if own.is_meta:
            raise stored.mismatch(f"the model's {name} is on the meta device", "Materialize it with to_empty() first")
        shape = stored.shape(source) if source in stored.paths else None
        if shape != own.shape:
            found = "is not a tensor" if shape is None else f"has the shape {list(shape)}"
            raise stored.mismatch(f"its {name} {found}, and the model's has the shape {list(own.shape)}")
        if isinstance(local(own), Int8Weight):  # only the stored chunks tell how they are quantized
            try:
                stored.fill(source, own.detach().clone())
            except ValueError as error:
                reason = f"its {name} does not fit the model's: {str(error).partition('. ')[0]}"
                raise stored.mismatch(reason, "Quantize the model as the saved run did") from error

    def _check_ties(self) -> None:
        """Raise if one tensor of the model would be given two values, of which it could keep only the last."""
        aliases = defaultdict(list)
        for name, tensor in self._tensors.items():
            aliases[id(tensor)].append(name)
        for names in aliases.values():
            values = (self._stored.read(self._sources[name], self._tensors[name]) for name in names)
            if len(names) > 1 and len({fingerprint(local(value)) for value in values}) > 1:
                raise self._stored.mismatch(f"{some(names)} are tied in the model, and were saved with other values")


def _is_frozen(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad
