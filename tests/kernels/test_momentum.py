import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qtensor.kernels.momentum import MomentumOptions
from tests.kernels import cases
from tests.kernels.adam_cases import LION_OPTIONS, VARIANTS, momentum_tensors
from tests.kernels.test_adam import assert_steps_like_the_reference, shapes

NAMES = "fp32", "bf16-amsgrad", "bf16-master24", "fp16-master32-fp32state-amsgrad"
every_variant = pytest.mark.parametrize("variant", [VARIANTS[name] for name in NAMES], ids=NAMES)

options = st.builds(
    MomentumOptions,
    lr=st.sampled_from([torch.tensor(0.01), torch.tensor([0.1], dtype=torch.float64)]),
    stochastic_round=st.booleans(),
    block_size=st.sampled_from([256, 2, 64, 2048]),
    beta=st.sampled_from([0.999, 0.5]),
    weight=st.sampled_from([0.001, 1.0]),  # at 0.001 and a beta of 0.999, every change is dithered
    update_beta=st.sampled_from([0.9, -0.25]),
    update_weight=st.sampled_from([0.1, 1.5]),
    use_sign=st.booleans(),
    weight_decay=st.sampled_from([0.1, 0.0]),
    decoupled_weight_decay=st.booleans(),
    maximize=st.booleans(),
    grad_scale=st.sampled_from([None, torch.tensor(4.0)]),
    found_inf=st.sampled_from([None, torch.tensor(0.0)]),
)


@every_variant
@settings(max_examples=8)
@given(st.data(), st.lists(shapes, min_size=1, max_size=3), options, cases.misalignments, cases.generators)
def test_step_matches_the_reference(backend, variant, data, shapes, options, misalignment, generator):
    batch = []
    for shape in shapes:
        tensors = momentum_tensors(variant, shape, generator, options.block_size)
        if not tensors.scales or variant.param == torch.float32:
            tensors = data.draw(st.sampled_from([tensors, tensors._replace(moments=[], scales=[])]))
        layout = data.draw(st.just("contiguous") | cases.layouts)
        first_index = data.draw(st.sampled_from([0, 2**33 + 1]))
        batch.append(tensors._replace(grad=cases.with_layout(tensors.grad, layout), first_index=first_index))
    assert_steps_like_the_reference(backend, batch, options, misalignment, "momentum_step")


@every_variant
def test_found_inf_skips_the_step(backend, variant):
    tensors = momentum_tensors(variant, (4, 300), torch.Generator().manual_seed(0))
    tensors.grad[0, 0] = math.nan
    before = [tensor.clone() for tensor in tensors.written()]
    options = LION_OPTIONS._replace(found_inf=torch.tensor(1.0))
    _, ((after,), _) = backend.run_in_place("momentum_step", [tensors], options)
    torch.testing.assert_close(after.written(), before, rtol=0, atol=0)


@every_variant
@pytest.mark.parametrize("use_sign", [False, True])
def test_dither_and_non_finite_gradients_match_the_reference(backend, variant, use_sign):
    tensors = momentum_tensors(variant, (4, 300), torch.Generator().manual_seed(0))
    tensors.grad[0, :4] = torch.tensor([math.nan, math.inf, -math.inf, 0])
    options = LION_OPTIONS._replace(use_sign=use_sign)
    assert_steps_like_the_reference(backend, [tensors], options, kernel="momentum_step")
