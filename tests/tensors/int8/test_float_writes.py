import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from qtensor import Int8Weight
from qtensor.tensors.int8 import float_writes
from qtensor.tensors.int8.float_writes import add_floats, write_floats
from qtensor.tensors.int8.merging import merging
from tests.tiny_models import relative_error

FORMATS = {
    "plain": {},
    "smoothed and rotated": {"smoothing": torch.linspace(0.5, 2, 256), "rotation": 64},
    "transposed": {"transposed": True},
}
formats = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def values(weight):
    return weight.float().dequantize()


def error_in_codes(weight, expected):
    """The rms error. Rounding to nearest gives 0.29, and a dither 0.41."""
    code = (weight.scale.square().mean() * weight.smoothing.square().mean()).sqrt()
    return float((values(weight) - expected).square().mean().sqrt() / code)


def kept(change, update):
    return float((change * update).sum() / update.square().sum())


def add_to_a_clone(weight, update):
    clone = weight.data.clone()
    clone += update
    weight.data.copy_(clone)


def add_by_halves(weight, update):
    for half, part in zip(weight.chunk(2, dim=1), update.chunk(2, dim=1), strict=True):
        half.sub_(part, alpha=-1)


ADDS = [torch.Tensor.add_, add_to_a_clone, add_by_halves]
COPIES = [
    merging()(lambda weight, update: setattr(weight, "data", weight.data + update)),
    merging()(lambda weight, update: weight.copy_(weight + update)),
    lambda weight, update: weight.addmm_(update, torch.eye(256)),
    lambda weight, update: weight.lerp_(weight + 2 * update, 0.5),
    lambda weight, update: weight.addcmul_(update, torch.ones(256)),
]


@formats
@pytest.mark.parametrize("size", [0.002, 0.01, 0.1])
@pytest.mark.parametrize(
    ("write", "dtype"), [(write, torch.float32) for write in ADDS + COPIES] + [(add, torch.bfloat16) for add in ADDS]
)
def test_an_update_of_any_size_is_kept_with_less_than_a_code_of_noise(options, size, write, dtype):
    weight, update = Int8Weight.from_float(torch.randn(256, 256).to(dtype), **options), size * torch.randn(256, 256)
    before = values(weight)
    write(weight, update)
    assert kept(values(weight) - before, update) == pytest.approx(1, abs=0.06)
    assert error_in_codes(weight, before + update) < 0.6


def test_an_update_beside_a_factor_for_each_row_is_kept():
    weight, update = Int8Weight.from_float(torch.randn(256, 256)), 0.002 * torch.randn(256, 256)
    before, factors = values(weight), torch.rand(256, 1) + 0.5
    with merging():
        weight.copy_(factors * (weight + update))
    assert kept(values(weight) / factors - before, update) == pytest.approx(1, abs=0.06)


@merging()
def test_merging_and_unmerging_a_factor_with_an_update_drifts_by_less_than_one_rounding():
    weight, update = Int8Weight.from_float(torch.randn(256, 256)), 0.003 * torch.randn(256, 256)
    before, factors = values(weight), 1 + 0.01 * torch.randn(256, 1)
    for _ in range(3):
        weight.copy_(factors * (weight + update))
        weight.copy_(weight / factors - update)
    assert error_in_codes(weight, before) < 0.29


@merging()
def test_a_merge_that_needs_no_dither_gets_no_noise_from_one():
    weight = Int8Weight.from_float(torch.randn(256, 1024))
    expected = weight + weight.scale[:, None] * torch.randn(256, 1024)
    assert error_in_codes(weight.copy_(expected), expected) < 0.32


def test_a_small_update_that_is_repeated_adds_up_in_every_element():
    weight, update = Int8Weight.from_float(torch.randn(64, 64)), 0.0005 * torch.randn(64, 64)
    expected = values(weight) + 200 * update
    for _ in range(200):
        weight += update
    assert relative_error(values(weight), expected) < 0.03  # of which the updates are 0.1


@formats
@dtypes
@pytest.mark.parametrize(("size", "tolerance"), [(0.002, 0.02), (0.05, 0.5)])
def test_adding_and_subtracting_an_update_never_drifts(options, dtype, size, tolerance):
    weight, update = Int8Weight.from_float(torch.randn(256, 256).to(dtype), **options), size * torch.randn(256, 256)
    before, rounds = values(weight), []
    for _ in range(12):
        weight.add_(update).sub_(update.to(dtype))
        rounds.append(values(weight))
    assert torch.equal(rounds[-1], rounds[2]) and error_in_codes(weight, before) < tolerance


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 0.002, 0.1, 10]), st.booleans(), st.booleans())
def test_floats_that_do_not_come_from_the_codes_are_rounded_to_nearest(rows, columns, distance, bf16, heavy_tails):
    torch.manual_seed(rows)
    floats = torch.randn(rows, columns) ** (3 if heavy_tails else 1)
    dtype = torch.bfloat16 if bf16 else torch.float32
    weight, new = Int8Weight.from_float(floats.to(dtype)), (floats + distance * torch.randn_like(floats)).to(dtype)
    changed = (weight.dequantize() != new).any(dim=1)
    weight.copy_(new)
    scale = new.float().abs().amax(dim=1, keepdim=True) / 127
    assert (weight.codes - (new.float() / scale).round())[changed].abs().le(bf16).all()  # bf16 may equal the old value
    assert bf16 or torch.equal(weight.scale[changed], scale[changed, 0])


def test_an_update_that_dwarfs_or_cancels_a_row_gets_a_scale_that_fits():
    weight, update = Int8Weight.from_float(torch.zeros(8, 64)), 100 * torch.randn(8, 64)
    assert relative_error(values(weight.add_(update)), update) < 0.01
    expected = 0.01 * values(weight)
    assert relative_error(values(weight.sub_(weight, alpha=0.99)), expected) < 0.01


@pytest.mark.parametrize("update", [torch.full((4, 8), torch.nan), torch.ones(3, 8), torch.ones(2, 4, 8)])
def test_a_bad_update_changes_nothing(update):
    weight = Int8Weight.from_float(torch.randn(4, 8))
    before = values(weight)
    with pytest.raises((ValueError, RuntimeError), match=r"NaN|size|shape"):
        weight += update
    assert torch.equal(values(weight), before)


def test_edits_that_cannot_be_undone_exactly_warn_of_drift():
    weight, factors = Int8Weight.from_float(torch.randn(64, 64)), 1 + 0.05 * torch.randn(64)
    with pytest.warns(UserWarning, match="drifts"):
        for _ in range(4):
            weight.data = weight * factors
            weight.data.copy_(weight / factors)


def test_writing_the_values_that_a_static_weight_was_made_from_is_silent():
    weight = Int8Weight.from_float(floats := torch.randn(64, 64), input_scale=0.1)
    with warnings.catch_warnings(action="error"):
        for _ in range(10):
            weight.copy_(floats).add_(0)


@pytest.mark.parametrize("codes", [0.1, 0.25, 0.5, 0.7, 1.3])
@merging()
def test_a_merged_update_of_one_magnitude_is_kept(codes):
    weight = Int8Weight.from_float(torch.randn(128, 128))
    before, update = values(weight), codes * weight.scale[:, None] * torch.randn(128, 128).sign()
    assert kept(values(weight.copy_(weight + update)) - before, update) == pytest.approx(1, abs=0.06)


@dtypes
def test_zeros_and_constants_are_written_exactly(dtype):
    weight = Int8Weight.from_float(torch.randn(256, 1024).to(dtype))
    weight[:, 3] = 0
    assert not values(weight)[:, 3].any()
    assert (weight.fill_(0.25).dequantize() == 0.25).all() and not values(weight.zero_()).any()


def test_an_update_far_larger_than_the_weight_comes_and_goes_without_drift():
    weight, update = Int8Weight.from_float(torch.randn(64, 256)), 3 * torch.randn(64, 256)
    first = values(weight.add_(update).sub_(update))
    with pytest.warns(UserWarning, match="drifts"):
        for _ in range(50):
            weight.add_(update).sub_(update)
    assert relative_error(values(weight), first) < 0.02


def test_a_product_in_a_merge_is_not_the_layers_matmul():
    weight, rotation = Int8Weight.from_float(torch.randn(8, 16), input_scale=3.0), torch.randn(16, 16)
    with merging():
        product = rotation @ weight.data.clone().t()
    torch.testing.assert_close(product, rotation @ values(weight).T)
    assert torch.equal(rotation @ torch.nn.Parameter(weight.data, False).t(), rotation @ weight.t())


def test_data_is_the_same_tensor_as_detach():
    weight = Int8Weight.from_float(torch.randn(8, 16), input_scale=3.0)
    x = torch.randn(4, 16)
    expected = torch.nn.functional.linear(x, weight)
    assert torch.equal(x @ weight.data.T, expected) and torch.equal(x @ weight.detach().T, expected)


def test_a_copy_rounds_to_nearest_even_if_it_was_computed_from_the_weight():
    weight = Int8Weight.from_float(torch.randn(128, 128))
    new = weight + 0.002 * torch.randn(128, 128)
    weight.copy_(new)
    scale = new.abs().amax(dim=1, keepdim=True) / 127
    assert torch.equal(weight.codes, (new / scale).round().to(torch.int8))


def test_a_mask_zeroes_the_smallest_codes_and_moves_no_other():
    weight = Int8Weight.from_float(torch.randn(64, 256))
    mask = weight.codes.abs() > 3
    expected = weight.codes * mask
    assert torch.equal(weight.mul_(mask).codes, expected)


@pytest.mark.parametrize("factor", [0.5, 1.5, 2, 3, 1.37])
def test_a_multiple_of_the_weight_is_stored_with_the_same_codes(factor):
    weight = Int8Weight.from_float(torch.randn(16, 32))
    codes, expected = weight.codes.clone(), factor * weight.dequantize()
    weight.copy_(expected)
    assert torch.equal(weight.codes, codes)
    torch.testing.assert_close(weight.dequantize(), expected)


def test_compiled_code_may_assign_to_data():
    weight, values = Int8Weight.from_float(torch.randn(4, 8)), torch.randn(4, 8)

    def assign():
        weight.data = weight.data * 0 + values

    torch.compile(assign, backend="aot_eager")()
    assert torch.equal(weight.codes, Int8Weight.from_float(values).codes)


REPEATED = [
    torch.Tensor.add_,
    add_to_a_clone,
    lambda weight, update: torch._foreach_add_([weight], [update]),
    lambda weight, update: torch.add(weight, update, out=weight),
]


@pytest.mark.parametrize("add", REPEATED)
@pytest.mark.parametrize("only_peaks", [False, True])
@pytest.mark.filterwarnings("ignore:An Int8Weight has been edited")
def test_repeated_small_updates_raise_the_peak_of_each_row(add, only_peaks):
    weight = Int8Weight.from_float(torch.randn(8, 64))
    start = values(weight)
    peaks = start.abs().amax(dim=1, keepdim=True)
    update = 0.002 * (start * (start.abs() == peaks) if only_peaks else start)
    for _ in range(50):
        add(weight, update)
    torch.testing.assert_close(values(weight).abs().amax(dim=1, keepdim=True), 1.1 * peaks, rtol=0.02, atol=0)


class LargestResult(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not op.is_view and not op._schema.is_mutable:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("write", [lambda weight, floats: add_floats(weight, floats, 1), merging()(write_floats)])
def test_a_write_takes_a_few_rows_at_a_time_with_the_same_result(write, monkeypatch):
    weight = Int8Weight.from_float(torch.randn(64, 64), rotation=16)
    floats = values(weight) + 0.01 * torch.randn(64, 64)
    write(at_once := weight.clone(), floats)
    monkeypatch.setattr(float_writes, "_BAND_ELEMENTS", 4 * 64)
    with LargestResult() as largest:
        write(weight, floats)
    assert largest.nbytes <= floats.nbytes / 4 and torch.equal(weight.codes, at_once.codes)
