"""Choosing the parameters that `trainable_only` leaves out: the base, which the resuming script rebuilds by itself."""

import warnings
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from .digests import ShardDigests, shard_digests


class FrozenParameters:
    """Tracks which parameters have never trained or changed. One that has is saved for good, even if frozen again."""

    def __init__(self) -> None:
        self.saved: set[str] = set()
        self.digests: dict[str, ShardDigests] = {}  # as each was first seen

    def select(self, parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
        """Return the parameters to leave out, by name. Tied names are left out together, or not at all."""
        for name, param in parameters.items():
            # State shows that it was stepped, even if it was frozen again before this call.
            if param.requires_grad or any(optimizer.state.get(param) for optimizer in optimizers):
                self.saved.add(name)
        saved = {id(param) for name, param in parameters.items() if name in self.saved}
        base = {name: param for name, param in parameters.items() if id(param) not in saved}
        self.digests |= {name: shard_digests(param) for name, param in base.items() if name not in self.digests}
        return base

    def save_written(self, base: Mapping[str, Tensor]) -> Collection[str]:
        """Save from now on what has changed. Only the bits tell: a write through `.data` leaves no other trace."""
        written = [name for name, param in base.items() if shard_digests(param) != self.digests[name]]
        self.saved.update(written)
        if written:
            others = f" and {len(written) - 1} more" if len(written) > 1 else ""
            warnings.warn(
                f"{written[0]}{others}: frozen, but written to after fuse_, so saved from now on in spite of "
                "trainable_only. If that was the base model being loaded, load it before fuse_.",
                stacklevel=2,
            )
        return written
