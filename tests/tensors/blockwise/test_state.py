import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qtensor import OptimState8bit
from tests.optim.helpers import reloaded
from tests.tensors.machine import BesidePlain

shapes = st.lists(st.integers(1, 20), max_size=3)
formats = st.fixed_dictionaries(
    {
        "signed": st.booleans(),
        "qmap": st.sampled_from(["power", "dynamic"]),
        "block_size": st.sampled_from([4, 16, 256]),
    }
)


class StateBesidePlain(BesidePlain):
    write_tolerance = 0.035

    def make(self, data):
        return OptimState8bit.from_float(torch.rand(data.draw(shapes)), **data.draw(formats))


TestBesideAPlainTensor = StateBesidePlain.TestCase
TestBesideAPlainTensor.settings = settings(max_examples=60, stateful_step_count=15)


@given(shapes, formats)
def test_each_value_is_its_table_entry_times_its_blocks_absmax(shape, format):
    values = torch.randn(shape) if format["signed"] else torch.rand(shape)
    state = OptimState8bit.from_float(values, **format)
    rows = values.reshape(shape[0] if len(shape) > 1 else 1, -1)
    absmax = torch.stack([block.abs().amax(dim=1) for block in rows.split(state.block_size, dim=1)], dim=1)
    assert torch.equal(state.scale, absmax)
    scales = absmax.repeat_interleave(state.block_size, dim=1)[:, : rows.shape[1]].reshape(shape)
    assert torch.equal(state.dequantize(), state.qmap[state.codes.int()] * scales)
    assert ((state.dequantize() - values).abs() <= 0.017 * scales).all()


@given(shapes, st.booleans())
def test_quantizing_again_changes_nothing(shape, signed):
    state = OptimState8bit.from_float(torch.randn(shape) ** (5 if signed else 6), signed=signed)
    again = OptimState8bit.from_float(state.dequantize(), signed=signed)
    assert torch.equal(again.codes, state.codes) and torch.equal(again.scale, state.scale)


@pytest.mark.parametrize("signed", [True, False])
def test_the_dynamic_map_and_its_codes_are_torchaos(signed):
    peer = pytest.importorskip("torchao.optim.subclass_8bit")
    values = torch.randn(16, 256) if signed else torch.rand(16, 256)
    theirs = peer.OptimState8bit.zeros(values.shape, signed).copy_(values)
    ours = OptimState8bit.from_float(values, signed=signed, qmap="dynamic")
    assert torch.equal(ours.qmap, theirs.qmap) and torch.equal(ours.codes, theirs.codes)


def test_a_moment_behaves_as_a_float_tensor():
    state = OptimState8bit.from_float(torch.randn(16, 300))
    values = state.dequantize()
    assert state.share_memory_().is_shared() and not state.is_pinned()
    assert state.norm() == values.norm() and state.isfinite().all() and torch.equal(state[0], values[0])
    assert torch.equal(state.lerp(values * 3, 0.5), values.lerp(values * 3, 0.5))
    assert torch.equal(state.mul_(2), values * 2) and (state.numpy() == 2 * values.numpy()).all()
    assert not state.zero_().any()


def test_device_moves_keep_the_codes_and_other_dtypes_are_plain():
    state = OptimState8bit.from_float(torch.randn(16, 300))
    assert isinstance(state.to("meta"), OptimState8bit) and state.to("meta").codes.is_meta
    assert type(state.bfloat16()) is torch.Tensor and torch.equal(state.bfloat16(), state.dequantize().bfloat16())


def test_it_works_under_inference_mode():
    state = OptimState8bit.from_float(torch.randn(16, 300))
    with torch.inference_mode():
        assert torch.equal(state[2:4].reshape(-1), state.dequantize()[2:4].reshape(-1))
        state[:, :10].zero_()
    assert not state[:, :10].any()


def test_the_pickle_of_a_slice_holds_that_slice_alone():
    state, file = OptimState8bit.zeros((1000, 1024)), io.BytesIO()
    torch.save(state[:10], file)
    assert file.tell() < 10 * 1024 * 1.02 + 2500


def test_a_block_that_arrives_in_chunks_is_rounded_once():
    values, state = torch.randn(8, 256), OptimState8bit.from_float(1000 * torch.randn(8, 256))
    for columns in (slice(100, 190), slice(0, 100), slice(190, 256)):
        state[:, columns].copy_(values[:, columns])
    assert torch.equal(state, OptimState8bit.from_float(values))


def test_values_that_are_not_finite_become_zero_and_spare_their_block():
    values = torch.tensor([[1.0, math.inf, -1.0, math.nan]])
    assert OptimState8bit.from_float(values).tolist() == [[1, 0, -1, 0]]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda state: state.view(torch.int32), "stores codes"),
        (lambda state: state.resize_(3), "in place"),
        (lambda state: state.t_(), "in place"),
        (lambda state: state.sub_(5), "signed=True"),
        (lambda state: state[:1].expand(4, 8).copy_(torch.ones(4, 8)), "share one memory location"),
    ],
)
def test_what_cannot_be_done_says_why_and_changes_nothing(misuse, message):
    state = OptimState8bit.from_float(torch.ones(4, 8), signed=False)
    with pytest.raises((RuntimeError, ValueError), match=message):
        misuse(state)
    assert torch.equal(state, torch.ones(4, 8))


class Tampered:
    def __init__(self, version=None, **fields):
        function, (kind, current, stored) = OptimState8bit.zeros((4, 300)).__reduce_ex__(2)
        self.reduced = function, (kind, version or current, stored | fields)

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize(
    ("tampered", "message"),
    [(Tampered(version=99), "version 99.*Upgrade"), (Tampered(scale=torch.ones(4, 1)), "damaged.*scale")],
)
def test_a_newer_or_damaged_pickle_is_refused_by_name(tampered, message):
    with pytest.raises(ValueError, match=message):
        reloaded(tampered)
