"""PyTorch's own optimizer cases, on tensors large enough to be quantized."""

import copy
import re

import pytest
import torch

from qtensor import Adam8bit, AdamW8bit, Muon8bit, SGD8bit
from tests.optim.helpers import assert_same_bits, distance, is_8bit, parameters, reloaded, train

pytest.importorskip("expecttest")
from torch.testing._internal.common_optimizers import optim_db

OURS = {torch.optim.AdamW: AdamW8bit, torch.optim.Adam: Adam8bit, torch.optim.SGD: SGD8bit, torch.optim.Muon: Muon8bit}
INFOS = [info for info in optim_db if info.optim_cls in OURS]
SHAPES = (64, 256), (16, 8, 8, 8), (7,)
MATRICES = (64, 256), (300, 48), (7, 3)


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        pytest.param(info.optim_cls, case.kwargs, id=f"{info.name}, {case.desc}")
        for info in INFOS
        for case in info.optim_inputs_func(device="cuda")  # which adds the capturable ones, and makes no CUDA tensor
    ],
)
def test_each_configuration_follows_torch_and_resumes_exactly(theirs, options):
    # Orthogonalizing lifts small differences, even those of one rounding in bf16.
    shapes, limit = (MATRICES, 0.05) if theirs is torch.optim.Muon else (SHAPES, 0.02)
    mine, reference = parameters(*shapes), parameters(*shapes)
    optimizer = OURS[theirs](mine, **copy.deepcopy(options))
    train(optimizer, range(4))
    resumed = OURS[theirs](twins := copy.deepcopy(mine))
    resumed.load_state_dict(reloaded(optimizer.state_dict()))
    train(optimizer, range(4, 8))
    train(resumed, range(4, 8))
    train(stock := theirs(reference, **{key: options[key] for key in options.keys() - {"capturable"}}), range(8))
    assert distance(mine, reference, parameters(*shapes)) < limit
    assert all(is_8bit(value) for key, value in optimizer.state[mine[1]].items() if key != "step")
    assert optimizer.param_groups[0].keys() == stock.param_groups[0].keys()
    keys = [{index: state.keys() for index, state in each.state_dict()["state"].items()} for each in (optimizer, stock)]
    assert keys[0] == keys[1]
    assert_same_bits(twins, mine)


ERRORS = [
    pytest.param(OURS[info.optim_cls], case, id=f"{info.name}, {case.optimizer_error_input.desc}")
    for info in INFOS
    for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    # These are limits of PyTorch's own implementations, which ours does not have.
    if "foreach" not in case.optimizer_error_input.kwargs
    and not re.search("both floats|only supports 2D", case.error_regex)
]


@pytest.mark.parametrize(("ours", "case"), ERRORS)
def test_each_bad_input_raises_what_torch_raises(ours, case):
    given, expect = case.optimizer_error_input, pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
    with expect(case.error_type, match=case.error_regex):
        ours(parameters((64, 256)) if given.params is None else given.params, **given.kwargs).step()
