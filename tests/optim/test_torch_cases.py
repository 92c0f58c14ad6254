"""PyTorch's own optimizer cases, on tensors large enough to be quantized."""

import copy

import pytest
import torch

from qtensor import Adam8bit, AdamW8bit
from tests.optim.helpers import assert_same_bits, distance, is_8bit, parameters, reloaded, train

pytest.importorskip("expecttest")
from torch.testing._internal.common_optimizers import optim_db

OURS = {torch.optim.AdamW: AdamW8bit, torch.optim.Adam: Adam8bit}
INFOS = [info for info in optim_db if info.optim_cls in OURS]
SHAPES = (64, 256), (16, 8, 8, 8), (7,)


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        pytest.param(info.optim_cls, case.kwargs, id=f"{info.name}, {case.desc}")
        for info in INFOS
        for case in info.optim_inputs_func(device="cuda")  # which adds the capturable ones, and makes no CUDA tensor
    ],
)
def test_each_configuration_follows_torch_and_resumes_exactly(theirs, options):
    mine, reference = parameters(*SHAPES), parameters(*SHAPES)
    optimizer = OURS[theirs](mine, **copy.deepcopy(options))
    train(optimizer, range(4))
    resumed = OURS[theirs](twins := copy.deepcopy(mine))
    resumed.load_state_dict(reloaded(optimizer.state_dict()))
    train(optimizer, range(4, 8))
    train(resumed, range(4, 8))
    train(theirs(reference, **options | {"capturable": False}), range(8))
    assert is_8bit(optimizer.state[mine[1]]["exp_avg"]) and distance(mine, reference, parameters(*SHAPES)) < 0.02
    assert_same_bits(twins, mine)


ERRORS = [
    pytest.param(OURS[info.optim_cls], case, id=f"{info.name}, {case.optimizer_error_input.desc}")
    for info in INFOS
    for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    # These are limits of PyTorch's own implementations, which ours does not have.
    if "foreach" not in case.optimizer_error_input.kwargs and "both floats" not in case.error_regex
]


@pytest.mark.parametrize(("ours", "case"), ERRORS)
def test_each_bad_input_raises_what_torch_raises(ours, case):
    given, expect = case.optimizer_error_input, pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
    with expect(case.error_type, match=case.error_regex):
        ours(parameters((64, 256)) if given.params is None else given.params, **given.kwargs).step()
