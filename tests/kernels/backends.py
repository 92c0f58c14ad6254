"""Calling a backend's kernels with guard bytes around every tensor that they are given or allocate."""

import functools
import importlib
import os
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_GUARD_BYTE = 0x7B  # as any dtype this is huge, so reading it, or leaving it in an output, corrupts the result
_GUARD_BYTES = 1024
_ALLOCATIONS = {torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like, torch.ops.aten.empty_strided}
_DIRECT_ALLOCATOR = "qtensor.kernels.cpu.gemm.linear._empty_strided"  # which no dispatch mode sees


def _dispatched_allocator(shape, strides, dtype, device="cpu"):
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class Guards(TorchDispatchMode):
    """While this is active, uninitialized tensors are placed between guard bytes."""

    def __init__(self):
        super().__init__()
        self._placed = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return self._allocate(result, result.device, 0) if op.overloadpacket in _ALLOCATIONS else result

    def place(self, tensor, device, misalignment):
        """Copy a tensor between guard bytes, with the same strides. Gaps between elements are guard bytes too."""
        copy = self._allocate(tensor, device, misalignment)
        distinct = [slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride()]
        copy[*distinct] = tensor[*distinct]
        return copy

    def _allocate(self, like, device, misalignment):
        if not like.numel():
            return like.to(device)
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        margin = _GUARD_BYTES // like.itemsize
        memory = torch.full(((span + 2 * margin) * like.itemsize,), _GUARD_BYTE, dtype=torch.uint8, device=device)
        geometry = like.shape, like.stride(), margin + misalignment
        self._placed.append((memory.view(like.dtype), geometry))
        return memory.view(like.dtype).as_strided(*geometry)

    def check(self, outputs):
        guarded = {memory.data_ptr() for memory, _ in self._placed}
        assert all(output.untyped_storage().data_ptr() in guarded for output in outputs if output.numel())
        for memory, geometry in self._placed:
            outside = torch.ones_like(memory, dtype=torch.bool)
            outside.as_strided(*geometry).fill_(False)
            guards = memory.view(torch.uint8).view(len(memory), -1)[outside]  # copying bools would change them
            assert (guards == _GUARD_BYTE).all(), f"wrote outside {geometry}"


class Backend:
    def __init__(self, name, device):
        self.name, self.device = name, device
        self.module = importlib.import_module(f"qtensor.kernels.{name}")

    def run(self, function, *arguments, misalignment=0):
        """Run a kernel on copies that are misaligned by `misalignment` elements, and return its result on the CPU."""
        return self.run_in_place(function, *arguments, misalignment=misalignment)[0]

    def run_in_place(self, function, *arguments, misalignment=0):
        """Like `run`, but return both the result and the arguments as the kernel left them."""
        guards = Guards()
        copies = tree_map_only(torch.Tensor, lambda tensor: guards.place(tensor, self.device, misalignment), arguments)
        with guards, self._dispatched_allocations():
            result = getattr(self.module, function)(*copies)
        guards.check([leaf for leaf in tree_leaves(result) if leaf is not None])
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, (result, copies))

    def _dispatched_allocations(self):
        if self.name != "triton":
            return mock.patch(_DIRECT_ALLOCATOR, _dispatched_allocator)
        allocators = {self.device: functools.partial(_dispatched_allocator, device=self.device)}
        return mock.patch.dict(self.module.runtime._EMPTY_STRIDED, allocators)
