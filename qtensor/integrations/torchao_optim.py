"""Reading the state of torchao's 8-bit optimizers, live or from a file, whether or not torchao is installed."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from ..distributed.dtensor import local
from ..optim.foreign import FlatBlocks, flat_blocks, moment_readers

_MODULES = ("torchao.optim.subclass_8bit", "torchao.prototype.low_bit_optim.subclass_8bit")  # that its files name


class _SavedMoment(Tensor):
    """The fields of a moment that `torch.load(weights_only=True)` has read while torchao is not imported."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError(
            "This is torchao's 8-bit state, read without torchao. Pass the state dict to qtensor.AdamW8bit's "
            "load_state_dict, or import torchao.optim before torch.load."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<torchao's 8-bit state of shape {list(self.shape)}>"


def _read_moment(moment: Tensor) -> FlatBlocks:
    shard: Any = local(moment)
    block_size = getattr(shard, "block_size", shard.codes.numel() // max(1, shard.scale.numel()))
    return flat_blocks(shard.codes, shard.scale, shard.qmap, (block_size,), moment)


def _register(module_name: str) -> None:
    """Read the module's files as `_SavedMoment` until it is imported, and puts its own class on the allow-list."""
    allowed = ExitStack()
    allowed.enter_context(torch.serialization.safe_globals([(_SavedMoment, f"{module_name}.OptimState8bit")]))

    @wrapt.when_imported(module_name)
    def hand_over(module: ModuleType) -> None:
        if hasattr(module, "OptimState8bit"):  # a rename must not break torchao's own import
            allowed.close()
            moment_readers[module.OptimState8bit] = _read_moment


moment_readers[_SavedMoment] = _read_moment
for _name in _MODULES:
    _register(_name)
