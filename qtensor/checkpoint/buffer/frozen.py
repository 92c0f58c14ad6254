"""Choosing the parameters that `trainable_only` leaves out: those that the resuming script rebuilds by itself."""

import warnings
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..._compat import version_of


class FrozenParameters:
    """Tracks which parameters have never trained or changed. One that has is saved for good, even if frozen again."""

    def __init__(self) -> None:
        self._first_seen: dict[str, tuple[int, int]] = {}  # id and version; a weak reference would block swap_tensors
        self._saved: set[str] = set()

    def select(self, parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
        """Return the parameters to leave out, by name. Tied names are left out together, or not at all."""
        written = []
        for name, param in parameters.items():
            if name in self._saved:
                continue
            # State shows that it was stepped, even if it was frozen again before this call.
            if param.requires_grad or any(optimizer.state.get(param) for optimizer in optimizers):
                self._saved.add(name)
            elif self._was_written(name, param):
                written.append(name)
        self._saved.update(written)
        if written:
            others = f" and {len(written) - 1} more" if len(written) > 1 else ""
            warnings.warn(
                f"{written[0]}{others}: frozen, but written to after fuse_, so saved from now on in spite of "
                "trainable_only. If that was the base model being loaded, load it before fuse_.",
                stacklevel=2,
            )
        saved = {id(param) for name, param in parameters.items() if name in self._saved}
        return {name: param for name, param in parameters.items() if id(param) not in saved}

    def _was_written(self, name: str, param: Tensor) -> bool:
        if param.is_meta:  # offloaded
            return False
        version = 0 if param.is_inference() else version_of(param)
        return self._first_seen.setdefault(name, (id(param), version)) != (id(param), version)
