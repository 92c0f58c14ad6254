"""Recognizing the checkpoint that a run was loaded from by other means than `resume`, such as `dcp.load`.

`keep` must go on deleting that run's checkpoints, or each restart would leave its last ones behind for good. The
evidence is a moment of the loaded optimizer: no other run's checkpoint has the same one, bit for bit.
"""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...distributed.dtensor import local
from ...optim.state import CORRECTIONS
from ...tensors.base import as_dense
from .. import lineage
from ..buffer.training_state import TrainingState
from ..resuming.stored import StoredCheckpoint
from .layout import OPTIMIZER_KEY
from .manifest import list_checkpoints

_MIN_ELEMENTS = 64  # fewer could be equal by chance, so they serve only where there is nothing larger
_MAX_TRIES = 16  # a first launch has only zeros, and should not read them all


class _Sample(NamedTuple):
    name: str  # DCP's, below the optimizers' key
    param: Tensor
    values: Tensor  # of this rank's shard


class Origin:
    """Samples the optimizers' state now, and whenever they load, until the first save."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._sample: _Sample | None = None
        self._hooks = [each.register_load_state_dict_post_hook(self._take_sample) for each in state.optimizers]
        self._take_sample()

    def continue_run(self, parent: Path) -> None:
        """Join the run of the checkpoint in `parent` that holds the sample, if there is one."""
        sample = self._sample
        self.close()
        if sample is None or lineage.known_run(self._state.parts, self._state.optimizers):
            return
        with contextlib.suppress(OSError, ValueError):  # the worker reports what is wrong with the folder
            for info in list_checkpoints(parent)[0]:
                if _holds(info.folder, sample):
                    lineage.continue_run(self._state.parts, self._state.optimizers, info.ancestry)
                    return

    def close(self) -> None:
        self._sample = None
        for hook in self._hooks:
            hook.remove()

    @torch.no_grad()
    def _take_sample(self, *_: Any) -> None:
        moments = [
            _Sample(f"state.{name}.{key}", param, local(value))
            for name, param in self._state.parts.named_parameters()
            for optimizer in self._state.optimizers
            for key, value in optimizer.state.get(param, {}).items()
            if key not in CORRECTIONS and isinstance(value, Tensor) and local(value).numel() > 1
        ]
        moments.sort(key=lambda moment: (moment.values.numel() < _MIN_ELEMENTS, moment.values.numel()))
        self._sample = None
        for moment in moments[:_MAX_TRIES]:
            values = as_dense(moment.values)
            if values.ne(values.flatten()[0]).any():  # so it is not an initial value
                self._sample = moment._replace(values=values.to("cpu", copy=True))
                return


def _holds(folder: Path, sample: _Sample) -> bool:
    try:
        stored = StoredCheckpoint(folder)
        names = (f"{key}.{sample.name}" for key in OPTIMIZER_KEY.values())
        found = (stored.read(name, sample.param) for name in names if name in stored.paths)
        return any(torch.equal(as_dense(local(values)), sample.values) for values in found)
    except (OSError, ValueError):  # damaged
        return False
