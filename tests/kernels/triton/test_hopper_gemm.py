"""The pipeline of Hopper's main loop, which the interpreter cannot run, on a model of the hardware's worst case.

Copies and matmuls complete only when they are waited for. Other warps are known to have got as far as the last barrier.
"""

from types import SimpleNamespace
from unittest import mock

import pytest

hopper_gemm = pytest.importorskip("qtensor.kernels.triton.hopper_gemm")
from qtensor.kernels.triton.tiles import ASYNC_BLOCK_K, ASYNC_TILES  # noqa: E402


class Slot(SimpleNamespace):
    def permute(self, order):
        return self


class Machine:
    def __init__(self):
        self.open_copies, self.copies, self.landed, self.fenced = [], [], [], []
        self.running, self.finished = [], []

    def load(self, slot, column):
        assert not slot.is_read, "a warp may still be multiplying this slot"
        slot.column = None
        self.open_copies.append((slot, column))

    def commit_group(self):
        self.copies.append(self.open_copies)
        self.open_copies = []

    def wait_group(self, outstanding):
        while len(self.copies) > outstanding:
            self.landed += self.copies.pop(0)

    def fence_async_shared(self):
        self.fenced, self.landed = self.fenced + self.landed, []

    def barrier(self):
        for slot, column in self.fenced:
            slot.column = column
        for slot in self.finished:
            slot.is_read = False
        self.fenced, self.finished = [], []

    def warpgroup_mma_init(self, sums):
        return sums

    def warpgroup_mma(self, x, weight, sums, is_async):
        x.is_read = weight.is_read = True
        self.running.append((x, weight))
        return [*sums, (x.column, weight.column)]

    def warpgroup_mma_wait(self, outstanding, dependencies):
        while len(self.running) > outstanding:
            self.finished += self.running.pop(0)
        return dependencies[0]


@pytest.mark.parametrize("stages", [tile.stages for tile in ASYNC_TILES])
@pytest.mark.parametrize("steps", [1, 2, 3, 9])
def test_each_slice_is_multiplied_once_after_it_has_landed_and_before_it_is_overwritten(stages, steps):
    machine, slots = Machine(), [[Slot(column=None, is_read=False) for _ in range(stages)] for _ in range(2)]
    names = {"hopper": machine, "async_copy": machine, "_async_load": machine.load, "_barrier": machine.barrier}
    names |= {"gl": SimpleNamespace(static_range=range, to_tensor=int), "_BLOCK_K": ASYNC_BLOCK_K}
    with mock.patch.multiple(hopper_gemm, _load_step=hopper_gemm._load_step.fn, **names):
        buffers = [SimpleNamespace(index=each.__getitem__) for each in slots]
        products = hopper_gemm._main_loop.fn(buffers, (0, 0), [], steps, stages)
    assert products == [(column, column) for column in range(0, steps * ASYNC_BLOCK_K, ASYNC_BLOCK_K)]
    assert not any(machine.copies) and not any(slot.is_read for each in slots for slot in each)
