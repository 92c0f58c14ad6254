"""Long vectors, which ZeRO-style wrappers make of all parameters."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from qtensor import AdamW8bit, Lion8bit, OptimState8bit, SGD8bit
from qtensor._compat import TorchDispatchMode
from qtensor.kernels import blocks
from tests.optim.helpers import assert_same_bits, distance, is_8bit, parameters, reloaded, train

LENGTH = 2**20 + 300
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("make", [AdamW8bit, Lion8bit, lambda params: SGD8bit(params, momentum=0.9)])
def test_a_vector_gets_8_bit_state_from_a_million_elements_on(make):
    train(optimizer := make(params := parameters((2**20 - 1,), (2**20,))), [0])
    short, long = ([value for value in optimizer.state[param].values() if value.ndim] for param in params)
    assert not any(map(is_8bit, short)) and all(value.nbytes == 2**20 + 2**14 for value in long)


@pytest.mark.parametrize(("backend", "stride"), [("cpu", 1), ("cpu", 2), ("reference", 1)])
def test_a_long_vector_steps_in_chunks_as_its_rows_of_one_block_would(monkeypatch, backend, stride):
    monkeypatch.setenv("QTENSOR_BACKEND", backend)
    monkeypatch.setattr(blocks, "CHUNK_ELEMENTS", 2**18 + 2048)
    (matrix,) = parameters((4096, 256))
    vector = nn.Parameter(matrix.detach().flatten().repeat_interleave(stride)[::stride])
    for param in (matrix, vector):
        train(AdamW8bit([param]), range(2))
    assert torch.equal(vector, matrix.flatten())


@pytest.mark.parametrize("route", ["state dict", "dcp"])
def test_a_checkpoint_with_fp32_state_for_a_long_vector_resumes(tmp_path, route):
    """Earlier releases kept such state, as `"state_bits": 32` does."""
    train(earlier := AdamW8bit([{"params": (unbroken := parameters((LENGTH,))), "state_bits": 32}]), range(2))
    start, runs = [unbroken[0].detach().clone()], {}
    dcp.save(earlier.state_dict(), checkpoint_id=tmp_path)
    for bits in (8, 32):
        optimizer = AdamW8bit([{"params": runs.setdefault(bits, [nn.Parameter(start[0].clone())]), "state_bits": bits}])
        if route == "dcp":
            optimizer._initialize_state()
            dcp.load(state := optimizer.state_dict(), checkpoint_id=tmp_path)
        optimizer.load_state_dict(state if route == "dcp" else reloaded(earlier.state_dict()))
        train(optimizer, [2])
        assert is_8bit(optimizer.state[runs[bits][0]]["exp_avg_sq"]) == (bits == 8)
    train(earlier, [2])
    assert_same_bits(runs[32], unbroken)
    assert distance(runs[8], unbroken, start) < 0.02


def test_groups_that_are_stepped_alone_keep_their_state_bits():
    """DeepSpeed's ZeRO steps its flat groups so."""
    params = parameters((64, 64), (64, 64))
    optimizer = AdamW8bit([{"params": params[:1], "state_bits": 32}, {"params": params[1:]}])
    for _ in range(2):
        for group in (groups := optimizer.param_groups):
            optimizer.param_groups = [group]
            train(optimizer, [0])
        optimizer.param_groups = groups
        assert [is_8bit(optimizer.state[param]["exp_avg"]) for param in params] == [False, True]
        optimizer.load_state_dict(optimizer.state_dict())


class LargestFloatTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if OptimState8bit in types:
            return NotImplemented  # so that the ops on its inner tensors come back here
        result = op(*args, **kwargs or {})
        for leaf in tree_leaves(result) * (not op.is_view):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                self.elements = max(self.elements, leaf.numel())
        return result


def test_slices_of_a_long_vector_are_read_and_written_in_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_ELEMENTS", 2048)
    values, state, read = torch.randn(50_000), OptimState8bit.zeros((50_000,)), torch.empty(50_000)
    parts = slice(0, 7001), slice(30_123, None), slice(7001, 30_123)
    with LargestFloatTensor() as largest:
        for part in parts:
            state[part].copy_(values[part])
        for part in parts:
            read[part].copy_(state[part])
    assert 0 < largest.elements <= 2048
    assert_close(read, OptimState8bit.from_float(values).dequantize(), rtol=0, atol=0)
