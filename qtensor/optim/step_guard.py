"""When a planned step may be repeated: while every tensor that it touches is as it was when it was validated.

This runs on every step, over seven tensors for each parameter. So it reads each property once, in a native pass
where it can.
"""

import itertools
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from .._compat import dtensor_spec, local_tensor
from ..kernels.optim import addresses_of
from ..ops.launch_cache import ALIGNMENT, TensorGuards
from ..tensors.blockwise.state import OptimState8bit
from .state import State


class StepTensors(NamedTuple):
    """The local tensors of some parameters' step."""

    shards: Sequence[Tensor]
    grads: Sequence[Tensor]
    dense: list[Tensor]  # the entries of the state that are plain tensors
    inner: list[Tensor]  # the codes and scales of the others
    structure: list[Any]  # what ties them together: the state's keys and formats, and DTensors' placements

    @classmethod
    def of(cls, params: Sequence[Tensor], state: Mapping[Tensor, State]) -> "StepTensors":
        grads: list[Any] = [param.grad for param in params]
        states = [*map(state.get, params, itertools.repeat({}))]
        structure: list[Any] = [*map(len, states), *itertools.chain.from_iterable(states)]
        if DTensor in {*map(type, params), *map(type, grads)}:
            structure += [type(each) is DTensor and dtensor_spec(each).placements for each in (*params, *grads)]
            params, grads = _shards(params), _shards(grads)
        dense, inner = [], []
        for value in itertools.chain.from_iterable(map(dict.values, states)):
            kind = type(value)
            if kind is DTensor:
                value = local_tensor(value)
                kind = type(value)
            if kind is OptimState8bit:
                structure.append(value._format)
                structure.append(value._view)
                inner.append(value.codes)
                inner.append(value.scale)
            elif kind is Tensor or isinstance(value, Tensor):
                dense.append(value)
        return cls(params, grads, dense, inner, structure)


class StepGuard:
    """Recognizes validated tensors again, and keeps none of them alive.

    The state must be the same objects in the same memory, and only the gradients may have moved. Parameters,
    gradients and dense moments must also have the same type, dtype, device, shape, strides and dispatch keys.
    """

    def __init__(self, tensors: StepTensors) -> None:
        shards, grads, dense, inner, self._structure = tensors
        self._storages: list[Any] = [weakref.ref(tensor.untyped_storage()) for tensor in (*shards, *dense, *inner)]
        self._memory = self._memory_of(tensors)
        self._misalignments = addresses_of(grads) % ALIGNMENT
        self._has_shape = [tensor.ndim > 0 for tensor in dense]
        self._metadata = TensorGuards(*self._shaped(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def grad_addresses(self, tensors: StepTensors) -> np.ndarray | None:
        """Return where the gradients are now, or None if anything else has changed."""
        try:
            if tensors.structure != self._structure or self._memory_of(tensors) != self._memory:
                return None
            addresses = addresses_of(tensors.grads)
        except (RuntimeError, TypeError):  # a tensor has no memory, or a storage is gone
            return None
        is_aligned_alike = (addresses % ALIGNMENT == self._misalignments).all()
        return addresses if is_aligned_alike and self._metadata.check(*self._shaped(tensors)) else None

    def _shaped(self, tensors: StepTensors) -> Iterator[Tensor]:
        return itertools.chain(tensors.shards, tensors.grads, itertools.compress(tensors.dense, self._has_shape))

    def _memory_of(self, tensors: StepTensors) -> object:
        shards, grads, dense, inner, _ = tensors
        state = dense + inner
        storages = itertools.chain(map(operator.call, self._storages), map(Tensor.untyped_storage, grads))
        return (
            [*map(id, state)],
            [*map(Tensor.data_ptr, itertools.chain(shards, state))],
            [*map(UntypedStorage.nbytes, storages)],  # a storage can shrink and keep its address
            [*map(Tensor.storage_offset, grads)],
            [grad.is_nested for grad in grads],  # on which TensorGuards would abort the process
        )


def _shards(values: Sequence[Any]) -> list[Any]:
    return [local_tensor(value) if type(value) is DTensor else value for value in values]
