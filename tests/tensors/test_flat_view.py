import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from qtensor import FlatView, OptimState8bit

GUARD = 0xAB


def flat(values, offset=256):
    buffer = torch.full((offset + values.nbytes + 100_000,), GUARD, dtype=torch.uint8)
    return FlatView.of(buffer, offset, values.shape, values.dtype).copy_(values)


VIEWS = [
    lambda x: x.detach(),
    lambda x: x[None],
    lambda x: x.squeeze(),
    lambda x: x[..., 1:],
    lambda x: x[::2],
    lambda x: x[-1],
    lambda x: x.transpose(0, -1),
    lambda x: x.view(-1),
    lambda x: x.reshape(-1),
    lambda x: x.chunk(2)[-1],
    lambda x: x.unbind(-1)[0],
    lambda x: x.diagonal(),
    lambda x: x.contiguous(),
]
WRITES = [
    lambda x: x.zero_(),
    lambda x: x.add_(3),
    lambda x: x.copy_(torch.arange(x.numel()).view(x.shape)),
    lambda x: x.copy_(x.flip(0)),
    lambda x: x.masked_fill_(x > 5, 1),
    lambda x: torch.neg(x, out=x),
    lambda x: torch._foreach_add_([x], 1),
    lambda x: x.__setitem__(torch.tensor([0]), 9),
]
READS = [
    lambda x: x.sum(),
    lambda x: x.clone(),
    lambda x: x.double(),
    lambda x: torch.cat([x, x]),
    lambda x: x.contiguous().view(torch.uint8),
    lambda x: torch.tensor(x.tolist()),
    lambda x: torch.zeros(x.shape).copy_(x),
    copy.deepcopy,
    lambda x: pickle.loads(pickle.dumps(x)),
]


class BesideAPlainTensor(RuleBasedStateMachine):
    pairs = Bundle("pairs")

    @initialize(target=pairs, dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int8]))
    def start(self, dtype):
        plain = torch.arange(24).view(2, 3, 4).to(dtype)
        self.all = [(flat(plain), plain)]
        return self.all[0]

    @staticmethod
    def both(function, pair, inference):
        with torch.inference_mode(inference):
            try:
                expected = function(pair[1])
            except (IndexError, RuntimeError) as error:
                with pytest.raises(type(error)):
                    function(pair[0])
                return pair
            return function(pair[0]), expected

    @rule(target=pairs, pair=pairs, view=st.sampled_from(VIEWS), inference=st.booleans())
    def take_view(self, pair, view, inference):
        ours, plain = self.both(view, pair, inference)
        if plain.untyped_storage() is not self.all[0][1].untyped_storage():  # it was a copy
            assert torch.equal(ours, plain)
            return pair
        assert isinstance(ours, FlatView)
        assert not plain.numel() or ours.offset == 256 + plain.storage_offset() * plain.itemsize
        self.all.append((ours, plain))
        return ours, plain

    @rule(pair=pairs, write=st.sampled_from(WRITES), inference=st.booleans())
    def write(self, pair, write, inference):
        self.both(write, pair, inference)

    @rule(pair=pairs, read=st.sampled_from(READS), inference=st.booleans())
    def read(self, pair, read, inference):
        found, expected = self.both(read, pair, inference)
        assert found.dtype == expected.dtype and torch.equal(found, expected)

    @invariant()
    def values_agree_and_the_neighbours_are_untouched(self):
        for ours, plain in self.all:
            assert torch.equal(ours.dense(), plain) and ours.shape == plain.shape
        base, plain = self.all[0]
        assert torch.equal(base.buffer[256 : 256 + plain.nbytes], plain.view(-1).view(torch.uint8))
        assert base.buffer[:256].eq(GUARD).all() and base.buffer[256 + plain.nbytes :][:256].eq(GUARD).all()


TestBesideAPlainTensor = BesideAPlainTensor.TestCase
TestBesideAPlainTensor.settings = settings(stateful_step_count=25)


def test_views_of_two_dtypes_are_saved_as_plain_tensors_of_their_own_bytes():
    buffer = torch.zeros(1_000_000, dtype=torch.uint8)
    floats, ints = FlatView.of(buffer, 0, [1000, 64], torch.float32), FlatView.of(buffer, 512_000, [5], torch.int16)
    file = io.BytesIO()
    torch.save([floats.fill_(2)[:4], ints.fill_(3)], file)
    assert file.tell() < 4096
    first, second = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(first) is type(second) is torch.Tensor
    assert torch.equal(first, torch.full((4, 64), 2.0)) and second.tolist() == [3] * 5


def test_dense_is_a_plain_alias():
    view = flat(torch.zeros(3))
    view.dense().add_(1)
    assert type(view.dense()) is torch.Tensor and view.tolist() == [1, 1, 1]


def test_it_copies_to_and_from_quantized_state():
    state = OptimState8bit.from_float(torch.randn(4, 64))
    view = flat(torch.zeros(4, 64)).copy_(state)
    assert torch.equal(view.dense(), state.dequantize())
    assert torch.equal(torch.zeros_like(state).copy_(view).codes, state.codes)


def test_it_can_be_a_parameter():
    weight = torch.nn.Parameter(flat(torch.tensor([1.0, 2.0])))
    weight.square().sum().backward()
    torch.optim.SGD([weight], lr=0.25).step()
    assert weight.tolist() == [0.5, 1.0]
    for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert type(twin) is torch.nn.Parameter and twin.tolist() == [0.5, 1.0]


def test_it_cannot_grow_into_its_neighbours():
    view = flat(torch.zeros(4))
    with pytest.raises(NotImplementedError, match="shape or storage"):
        view.resize_(8)
    with pytest.raises(RuntimeError, match="out of bounds"):
        view.as_strided((8,), (1,))
    with pytest.raises(RuntimeError, match="not resizable"):
        torch.ones(8, out=view)
    assert view.dense().shape == (4,) and view.buffer[256 + 16 :].eq(GUARD).all()


@pytest.mark.parametrize(
    ("dtype", "offset", "shape", "message"),
    [
        (torch.float32, 0, [1], "contiguous uint8 vector"),
        (torch.uint8, 60, [2], "does not fit"),
        (torch.uint8, -4, [1], "does not fit"),
        (torch.uint8, 0, [-1], "does not fit"),
        (torch.uint8, 2, [1], "misaligned"),
    ],
)
def test_a_bad_slice_is_refused(dtype, offset, shape, message):
    with pytest.raises(ValueError, match=message):
        FlatView.of(torch.zeros(64, dtype=dtype), offset, shape, torch.float32)


def communicate():
    rank = dist.get_rank()
    summed, sent = flat(torch.full((3,), rank + 1.0)), flat(torch.full((3,), rank + 1.0))
    gathered, scattered = flat(torch.zeros(6)), flat(torch.zeros(3))
    dist.all_gather_into_tensor(gathered, sent)
    dist.all_reduce(summed, async_op=True).wait()
    dist.broadcast(sent, src=1)
    dist.scatter(scattered, list(gathered.chunk(2)) if rank == 0 else None)
    in_buffer = [
        view.buffer[256 : 256 + view.nbytes].view(torch.float32) for view in (summed, sent, gathered, scattered)
    ]
    return [values.tolist() for values in in_buffer]


def test_collectives_write_into_the_buffer(ranks):
    assert ranks.run(2, communicate) == [[[3] * 3, [2] * 3, [1, 1, 1, 2, 2, 2], [rank + 1] * 3] for rank in range(2)]


def scatter_into_a_plain_tensor():
    received = torch.zeros(2)
    dist.scatter(received, list(flat(torch.arange(4.0)).chunk(2)) if dist.get_rank() == 0 else None)
    return received.tolist()


def test_a_collective_that_bypasses_dispatch_finds_real_memory(ranks):
    assert ranks.run(2, scatter_into_a_plain_tensor) == [[0, 1], [2, 3]]


def nest(folder):
    mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(35.0).view(5, 7)

    def sharded(values, dim):
        shard = flat(values.chunk(2, dim)[dist.get_rank()].contiguous())
        return DTensor.from_local(shard, mesh, [Shard(dim)], shape=values.shape, stride=values.stride())

    rows, columns = sharded(whole, 0), sharded(torch.zeros(5, 7), 1)
    assert torch.equal(distribute_tensor(flat(whole), mesh, [Shard(0)]).full_tensor(), whole)
    assert torch.equal(rows.redistribute(mesh, [Replicate()]).to_local(), whole)
    assert torch.equal(rows.mul_(2).redistribute(mesh, [Shard(1)]).full_tensor(), 2 * whole)
    dcp.async_save({"x": rows}, checkpoint_id=folder).result()
    dcp.load({"x": columns}, checkpoint_id=folder)
    assert isinstance(columns.to_local(), FlatView) and columns.to_local().offset == 256
    return columns.full_tensor().tolist()


def test_it_nests_in_a_dtensor_and_reshards_through_a_checkpoint(ranks, tmp_path):
    assert ranks.run(2, nest, tmp_path) == [(2 * torch.arange(35.0).view(5, 7)).tolist()] * 2
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 10_000
