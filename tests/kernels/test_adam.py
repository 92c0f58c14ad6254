import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from qtensor.kernels import reference
from qtensor.kernels.adam import AdamOptions
from qtensor.kernels.optim import StepOperands
from tests.kernels import cases
from tests.kernels.adam_cases import OPTIONS, VARIANTS, adam_tensors

every_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)

shapes = st.tuples(st.integers(1, 3), cases.lengths(600)) | st.sampled_from([(), (7,), (0, 4), (37, 8), (4, 2, 3, 3)])
options = st.builds(
    AdamOptions,
    lr=st.sampled_from([torch.tensor(0.01), torch.tensor([0.1], dtype=torch.float64), torch.tensor(0.0)]),
    beta1=st.sampled_from([0.9, 0.4]),
    beta2=st.sampled_from([0.999, 0.5, 0.99999]),
    eps=st.sampled_from([1e-8, 0.1]),
    weight_decay=st.sampled_from([0.1, 0.0]),
    decoupled_weight_decay=st.booleans(),
    maximize=st.booleans(),
    stochastic_round=st.booleans(),
    block_size=st.sampled_from([256, 2, 64, 2048]),
    grad_scale=st.none(),
    found_inf=st.none(),
)


def stepped(backend, batch, options=OPTIONS, misalignment=0, kernel="adam_step"):
    return backend.run_in_place(kernel, batch, options, misalignment=misalignment)[1][0]


def master_weight(tensors):
    """Decode a master weight from the format's definition: the bytes are a signed count of 2⁻¹⁶ ULP."""
    finfo, param = torch.finfo(tensors.param.dtype), tensors.param.double()
    ulp = 2 ** param.abs().clamp(min=finfo.tiny).log2().floor() * finfo.eps
    high, *low = tensors.corrections
    return param + (high.double() * 256 + sum(byte.view(torch.uint8).double() for byte in low)) / 65536 * ulp


def assert_steps_like_the_reference(backend, batch, options=OPTIONS, misalignment=0, kernel="adam_step"):
    expected_batch = copy.deepcopy(batch)
    getattr(reference, kernel)(expected_batch, options)
    for actual, expected in zip(stepped(backend, batch, options, misalignment, kernel), expected_batch, strict=True):
        precision = max(torch.finfo(actual.param.dtype).eps, 1e-6)
        assert_close(actual.param, expected.param, rtol=precision, atol=1e-6, equal_nan=True)
        if actual.param.dtype != torch.float32:  # so the rounding noise is the same
            cases.assert_few_differ(actual.param.nan_to_num(), expected.param.nan_to_num())
        if actual.corrections:
            tolerance = precision / 128 if len(actual.corrections) == 1 else 1e-6
            assert_close(master_weight(actual), master_weight(expected), rtol=tolerance, atol=1e-6, equal_nan=True)
        if len(actual.corrections) == 1:
            assert (actual.corrections[0] != expected.corrections[0]).sum() <= 2 + actual.param.numel() // 20
        for scale, expected_scale in zip(actual.scales, expected.scales, strict=True):
            # A momentum's scale is rounded to one float in 4,096, and so has boundaries as codes do.
            is_next = (scale.view(torch.int32) - expected_scale.view(torch.int32)).abs() == 4096
            cases.assert_few_differ(is_next, torch.zeros_like(is_next))
            assert_close(scale[~is_next], expected_scale[~is_next], rtol=1e-5, atol=1e-6)
        for moment, expected_moment in zip(actual.moments, expected.moments, strict=True):
            if actual.scales:
                cases.assert_codes_match(moment, expected_moment)
            else:
                assert_close(moment, expected_moment, rtol=1e-5, atol=1e-6, equal_nan=True)
        assert_close([actual.grad, actual.step], [expected.grad, expected.step], rtol=0, atol=0, equal_nan=True)


@every_variant
@settings(max_examples=8)
@given(st.data(), st.lists(shapes, min_size=1, max_size=3), options, cases.misalignments, cases.generators)
def test_step_matches_the_reference(backend, variant, data, shapes, options, misalignment, generator):
    batch = []
    for shape in shapes:
        tensors = adam_tensors(
            variant, shape, generator, options.block_size, data.draw(st.sampled_from([1, 7, 100_000]))
        )
        param_layout, grad_layout = data.draw(st.just(("contiguous",) * 2) | st.tuples(cases.layouts, cases.layouts))
        batch.append(
            tensors._replace(
                param=cases.with_layout(tensors.param, param_layout),
                grad=cases.with_layout(tensors.grad, grad_layout),
                seed=data.draw(st.integers(0, 10_000)),
                first_index=data.draw(st.sampled_from([0, 12_345, 2**33 + 1])),
                index_stride=tensors.index_stride * data.draw(st.sampled_from([1, 3])),
            )
        )
    assert_steps_like_the_reference(backend, batch, options, misalignment)


def test_one_call_steps_tensors_of_many_sizes_variants_and_step_counts(backend):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 256), (19, 256), (0, 256), (8, 256), (9, 256), (2, 2304)]
    batch = [adam_tensors(VARIANTS["fp32"], shape, generator, step=1 + i) for i, shape in enumerate(shapes)]
    batch.insert(2, adam_tensors(VARIANTS["fp16-fp32state"], (2100,), generator))
    assert_steps_like_the_reference(backend, batch)


@every_variant
def test_non_finite_gradients_affect_only_their_own_elements(backend, variant):
    tensors = adam_tensors(variant, (2, 64), torch.Generator().manual_seed(0))
    tensors.grad[0, :4] = torch.tensor([math.nan, math.inf, -math.inf, 1e30])
    assert_steps_like_the_reference(backend, [tensors])


@pytest.mark.parametrize(("betas", "decoupled"), [((0.9, 0.999), True), ((0.9, 0.999), False), ((0.0, 0.0), True)])
@pytest.mark.parametrize("step", [1, 2, 499, 500, 30_000])
def test_master_weights_with_fp32_moments_follow_torch_adam(backend, betas, decoupled, step):
    variant = VARIANTS["fp16-master32-fp32state-amsgrad"]
    tensors = adam_tensors(variant, (200,), torch.Generator().manual_seed(step), step=step)
    weight = master_weight(tensors)
    weight.grad = tensors.grad.double()
    optimizer = torch.optim.Adam([weight], 0.01, betas, 1e-8, 0.1, amsgrad=True, decoupled_weight_decay=decoupled)
    moments = zip(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"], tensors.moments, strict=True)
    optimizer.state[weight] = {"step": tensors.step - 1} | {name: moment.double() for name, moment in moments}
    optimizer.step()
    options = OPTIONS._replace(beta1=betas[0], beta2=betas[1], decoupled_weight_decay=decoupled)
    (actual,) = stepped(backend, [tensors], options)
    assert_close(master_weight(actual), weight, rtol=5e-7, atol=1e-7)


def test_shards_step_to_the_same_bits_as_the_whole(backend):
    whole = adam_tensors(VARIANTS["bf16-amsgrad"], (5, 300), torch.Generator().manual_seed(0))

    def shard(rows):
        state = [[tensor[rows] for tensor in field] for field in (whole.moments, whole.scales)]
        return StepOperands(whole.param[rows], whole.grad[rows], whole.step, *state, [], 3, rows.start * 300, 300)

    (expected,), shards = stepped(backend, [whole]), stepped(backend, [shard(slice(0, 2)), shard(slice(2, 5))])
    fields = zip(*([part.param, *part.moments, *part.scales] for part in shards), strict=True)
    joined = [torch.cat(field) for field in fields]
    assert_close(joined, [expected.param, *expected.moments, *expected.scales], rtol=0, atol=0)


@pytest.mark.huge
def test_rows_beyond_two_billion_elements_are_stepped(backend):
    if backend.name == "triton" and backend.device == "cpu":
        pytest.skip("the interpreter would take days")
    rows, columns = 2**19 + 1, 4096
    last_row = adam_tensors(VARIANTS["bf16-amsgrad"], (1, columns), torch.Generator().manual_seed(0))

    def tall(tensor):
        return tensor.to(backend.device).repeat(rows, 1)

    state = [[tall(tensor) for tensor in field] for field in (last_row.moments, last_row.scales)]
    whole = StepOperands(tall(last_row.param), tall(last_row.grad), last_row.step, *state, [], 3, 0, columns)
    backend.module.adam_step([whole], OPTIONS)
    reference.adam_step([last_row._replace(first_index=2**31)], OPTIONS)
    cases.assert_few_differ(whole.param[-1:].cpu(), last_row.param)
    cases.assert_codes_match(whole.moments[1][-1:].cpu(), last_row.moments[1])
