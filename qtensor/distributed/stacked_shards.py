"""The result of gathering the column shards of an Int8Weight, until DTensor concatenates them.

A collective stacks shards along dim 0 whichever way they were cut, and DTensor then chunks and joins them. Stacked
column shards cannot be one Int8Weight, because each has its own smoothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import OpOverload, make_wrapper_subclass
from ..tensors import strict
from ..tensors.base import TensorSubclass, aten


class StackedShards(TensorSubclass):
    _dequantizes_everything = True

    @staticmethod
    def __new__(cls: Any, shards: Sequence[Tensor]) -> Any:
        size = sum(len(shard) for shard in shards), *shards[0].shape[1:]
        return make_wrapper_subclass(cls, size, dtype=shards[0].dtype, device=shards[0].device)

    def __init__(self, shards: Sequence[Tensor]) -> None:
        self.shards = list(shards)

    def dense(self) -> Tensor:
        return torch.cat([shard.dequantize() for shard in self.shards])

    def _apply_view(self, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Nothing else holds the result of a collective, so a copy serves as a view."""
        with torch.inference_mode(self.is_inference()):
            splits_rows = op is aten.split.Tensor and args[1:] in ((), (0,))
            if splits_rows and all(len(shard) == args[0] for shard in self.shards):
                return [shard.detach() for shard in self.shards]
            if op is aten.view.default and list(args[0]) == [1, self.numel()] and len(self) == len(self.shards):
                return torch.cat(self.shards, dim=1)
            strict.check_fallback(op, self)
            return op(self.dense(), *args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StackedShards({self.shards})"


def stack(shards: Sequence[Any]) -> Tensor:
    """Concatenate along dim 0 the quantized tensors that a collective has brought."""
    joined = shards[0]._handlers[aten.cat.default](list(shards))  # the op itself would fall back to floats
    return StackedShards(shards) if joined is NotImplemented else joined
