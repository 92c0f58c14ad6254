"""Launch plans, and the one rule for when a launch may be repeated.

Checking operands and describing them to a kernel takes longer than a small kernel runs. So callers validate them
once, plan a launch, and repeat it while nothing that it relies on has changed. The cache keeps no tensor alive.
"""

import functools
import math
import operator
import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backend
from .._compat import is_forward_ad_active, is_jit_tracing, private

ALIGNMENT = 16  # bytes. Kernels may be specialized for operands on such a boundary.

TensorGuards = private("torch._C._dynamo.guards:TensorGuards")
_dispatch_mode_count = private("torch._C:_len_torch_dispatch_stack")
is_functorch_active = private("torch._C:_are_functorch_transforms_active")

# `os.environ.get` raises and catches twice if the variable is unset, which costs a small layer a tenth of its time.
_read_backend_variable = functools.partial(private("os:environ._data.get"), os.environ.encodekey(backend.VARIABLE))


def is_traced() -> bool:
    """Whether a compiler, a dispatch mode or a functorch transform must see each op."""
    is_compiled = torch.compiler.is_compiling() or is_jit_tracing()
    return is_compiled or _dispatch_mode_count() > 0 or is_functorch_active()


def needed_no_copy(validated: Iterable[object], given: Iterable[object]) -> bool:
    """Whether validation returned the operands themselves. A repeated launch could not find a copy."""
    return all(map(operator.is_, validated, given))


class _Plan(NamedTuple):
    fingerprint: list[Any]
    guards: Any  # of each operand's type, dtype, device, shape, strides and requires_grad, and of the dispatch keys
    launch: Any


class LaunchCache:
    """The last `depth` launches planned under each key. A copy or a pickle of a cache is empty.

    Both methods take all that a launch relies on:
        settings: any values that are not tensors.
        bound: the tensors whose addresses the launch holds.
        passed: the tensors that it is given anew on each call.
    """

    def __init__(self, capacity: float = math.inf, *, depth: int = 1) -> None:
        self._capacity = capacity  # for keys that nobody removes. A full cache starts again.
        self._depth = depth
        self._plans: dict[Hashable, tuple[_Plan, ...]] = {}  # the newest first

    def get(self, key: Hashable, settings: object, bound: Sequence[Tensor], passed: Sequence[Tensor]) -> Any:
        """Return the launch if it may be repeated, or else None. The caller must have ruled out `is_traced()`."""
        plans = self._plans.get(key, ())
        current = plans and _fingerprint(settings, bound, passed)
        for fingerprint, guards, launch in plans:
            if fingerprint == current and guards.check(*bound, *passed):
                return launch
        return None

    def put(
        self, key: Hashable, settings: object, bound: Sequence[Tensor], passed: Sequence[Tensor], launch: Any
    ) -> None:
        fingerprint = None if is_traced() else _fingerprint(settings, bound, passed)
        if fingerprint is not None:
            guards = TensorGuards(*bound, *passed, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            if len(self._plans) >= self._capacity:
                self._plans.clear()
            self._plans[key] = (_Plan(fingerprint, guards, launch), *self._plans.get(key, ()))[: self._depth]

    def __reduce__(self) -> Any:
        return LaunchCache, (), {"_depth": self._depth}


def _fingerprint(settings: object, bound: Sequence[Tensor], passed: Sequence[Tensor]) -> list[Any] | None:
    """What the guards do not cover, or None if no launch may be repeated on these operands."""
    facts = [
        settings,
        _read_backend_variable(),
        torch.is_grad_enabled(),
        is_forward_ad_active(),
        torch.get_num_threads(),
    ]
    try:
        for each in bound:
            facts += each.data_ptr(), each.untyped_storage().nbytes()  # a storage can shrink and keep its address
        for each in passed:
            if each.is_nested:  # on which the guards would abort the process
                return None
            facts += each.data_ptr() % ALIGNMENT, each.untyped_storage().nbytes(), each.storage_offset()
    except (RuntimeError, AttributeError):  # a sparse tensor, or no tensor at all
        return None
    return facts
