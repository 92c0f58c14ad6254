"""Watching the matmuls that a module makes with its 3-D weights, however it slices, gathers and transposes them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import GROUPED_MM, TO_COPY, UNSAFE_VIEW, TorchDispatchMode
from ..tensors.base import aten
from ..tensors.flat_view import span
from .probing import tensors_in


class ExpertMatmul(NamedTuple):
    name: str  # of the weight
    expert: int
    rows: Tensor  # [tokens, in], and never empty
    transposed: bool  # the weight is [E, in, out]


class UnsupportedUse(Exception):
    """A weight went into an op that would dequantize an `Int8Weight`. The message is the op's name."""


class _Memory(NamedTuple):
    """A weight, or a copy of some of its experts."""

    name: str
    tensor: Tensor
    experts: Sequence[int]  # along dim 0
    dims: tuple[int, int]  # the weight's dimensions that the last two stand for


class ExpertMatmuls(TorchDispatchMode):
    """Calls `callback` for each expert that is multiplied by some rows, and raises on any other use of the weights.

    Args:
        weights: Plain 3-D tensors by name.
        callback: Takes an `ExpertMatmul`.
        dry: Whether to read no weight. The matmuls then return NaN, which marks all that is computed from them.
    """

    def __init__(self, weights: Mapping[str, Tensor], callback: Callable[[ExpertMatmul], None], *, dry: bool) -> None:
        super().__init__()
        self._memory = [_Memory(name, weight, range(len(weight)), (1, 2)) for name, weight in weights.items()]
        self._callback, self._dry = callback, dry

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        watched = [tensor for tensor in tensors_in((args, kwargs)) if self._find(tensor)]
        if not watched:
            return func(*args, **kwargs)
        with self:  # inference tensors arrive with composite ops
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func.is_view or func is UNSAFE_VIEW:
            return func(*args, **kwargs)
        weight = self._describe(watched[0])
        if weight is None or len(watched) > 1:
            raise UnsupportedUse(str(func))
        if func in (aten.index.Tensor, aten.index_select.default, TO_COPY):
            return self._copy(func, weight, args, kwargs)
        shape = self._matmul(func, weight, args, kwargs)
        return weight.tensor.new_full(shape, torch.nan) if self._dry else func(*args, **kwargs)

    def _find(self, tensor: Any) -> _Memory | None:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or not tensor.numel():
            return None
        return next((each for each in self._memory if _starts_in(tensor, each.tensor)), None)

    def _describe(self, view: Tensor) -> _Memory | None:
        """Say which experts a view holds, and in which orientation. None unless it is a matrix for each."""
        memory = self._find(view)
        assert memory is not None
        base = memory.tensor
        strides = view.stride()[-2:]
        between = base.stride(0) if base.ndim == 3 else 0
        step = view.stride(0) if view.ndim == 3 and len(view) > 1 else 0
        if view.ndim not in (2, 3) or sorted(strides) != sorted(base.stride()[-2:]) or step not in (0, between):
            return None
        is_flipped = strides != base.stride()[-2:]
        sizes = view.shape[:-3:-1] if is_flipped else view.shape[-2:]
        if any(size > limit for size, limit in zip(sizes, base.shape[-2:], strict=True)):
            return None
        first = (view.data_ptr() - base.data_ptr()) // (between * base.itemsize) if between else 0
        count = len(view) if view.ndim == 3 else 1
        experts = [memory.experts[first + index if step else first] for index in range(count)]
        return _Memory(memory.name, view, experts, memory.dims[::-1] if is_flipped else memory.dims)

    def _copy(self, func: Any, weight: _Memory, args: Any, kwargs: Any) -> Tensor:
        """Gather experts or cast them, and watch the result too."""
        experts = weight.experts
        shape = weight.tensor.shape
        if func is not TO_COPY:
            indices: Any = args[1] if func is aten.index.Tensor else [None] * args[1] + [args[2]]
            if len(shape) != 3 or len(indices) != 1 or indices[0].ndim != 1 or indices[0].dtype == torch.bool:
                raise UnsupportedUse(str(func))
            experts = [weight.experts[index] for index in indices[0].tolist()]
            shape = torch.Size([len(experts), *shape[1:]])
        if self._dry:
            result = weight.tensor.new_empty(shape[-2:], dtype=kwargs.get("dtype")).expand(shape)
        else:
            result = func(*args, **kwargs)
        self._memory.append(weight._replace(tensor=result, experts=experts))
        return result

    def _matmul(self, func: Any, weight: _Memory, args: Any, kwargs: Any) -> tuple[int, ...]:
        """Report each expert's rows, and return the output's shape."""
        operands: Any = args[1:3] if func is aten.addmm.default else (*args, None)[:2]
        left, right = operands
        is_right = right is weight.tensor
        if func in (aten.mm.default, aten.addmm.default) and is_right:
            groups = [left]
        elif func is aten.bmm.default:
            groups = (left if is_right else right.mT).unbind()
        elif _is_grouped_mm(func) and is_right and right.ndim == 3:
            offsets = args[2] if len(args) > 2 else kwargs.get("offs")
            bounds = None if offsets is None else itertools.pairwise([0, *offsets.tolist()])
            groups = left.unbind() if bounds is None else [left[start:end] for start, end in bounds]
        else:
            raise UnsupportedUse(str(func))
        if left.shape[-1] != right.shape[-2]:
            raise RuntimeError(f"Shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied.")
        by_expert = defaultdict(list)
        for expert, rows in zip(weight.experts, groups, strict=True):
            by_expert[expert].append(rows)
        for expert, parts in by_expert.items():
            rows = torch.cat(parts)
            if len(rows):
                self._callback(ExpertMatmul(weight.name, expert, rows, weight.dims[0 if is_right else 1] == 1))
        return *left.shape[:-1], right.shape[-1]


def _is_grouped_mm(func: Any) -> bool:
    return func is GROUPED_MM or func.name() == "transformers::grouped_mm_fallback"


def _starts_in(view: Tensor, base: Tensor) -> bool:
    offset = view.data_ptr() - base.data_ptr()
    return view.device == base.device and 0 <= offset < span(base.shape, base.stride(), base.dtype)
