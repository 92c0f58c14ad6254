"""What the base class gives any optimizer, shown on one that qtensor does not ship, and stepping a subset."""

import itertools
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

from qtensor import AdamW8bit, Muon8bit, fuse_, step_in_backward
from qtensor.kernels import reference
from qtensor.kernels.reference.optim import load_grad, step_chunks
from qtensor.ops.fused_step import FusedStep
from qtensor.optim.base import Optimizer8bit
from qtensor.optim.state import Slot
from tests.optim.helpers import assert_same_bits, distance, gradient, is_8bit, parameters, reloaded, train

SHAPES = (64, 256), (7,), (32, 300), (64, 64)


class AdagradOptions(NamedTuple):
    lr: Tensor
    stochastic_round: bool
    block_size: int
    grad_scale: Tensor | None = None  # divides the gradient
    found_inf: Tensor | None = None  # skips the step


def adagrad_step(batch, options):
    step_chunks(step_chunk, batch, options)


def step_chunk(tensors, options):
    param, _, _, (total,), scales, *_ = tensors
    grad, format = load_grad(tensors, options.grad_scale), ("two_slope", False, options.block_size)
    values = (reference.dequantize_blocks(total, *scales, *format) if scales else total) + grad.square()
    param -= options.lr * grad / (values.sqrt() + 1e-10)
    stored = reference.quantize_blocks(values, *format) if scales else [values]
    for destination, new in zip([total, *scales], stored, strict=True):
        destination.copy_(new)


class Adagrad8bit(Optimizer8bit):
    _slots = (Slot("sum", signed=False),)
    _fused_step = FusedStep("adagrad_step", AdagradOptions, moment_counts=(1,))

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr}, 256, True, None)

    def _kernel_options(self, group, **common):
        return AdagradOptions(**common)


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    monkeypatch.setattr(reference, "adagrad_step", adagrad_step, raising=False)


def test_a_new_optimizer_takes_over_from_torch_optim_and_follows_it():
    mine, theirs = parameters(*SHAPES), parameters(*SHAPES)
    ours, stock = Adagrad8bit(mine), torch.optim.Adagrad(theirs)
    train(first := torch.optim.Adagrad(mine), range(3))
    ours.load_state_dict(first.state_dict())
    train(ours, range(3, 10))
    train(stock, range(10))
    assert list(ours.state[mine[0]]) == ["step", "sum"] and is_8bit(ours.state[mine[0]]["sum"])
    assert distance(mine, theirs, parameters(*SHAPES)) < 0.02


def test_a_new_optimizer_is_fused_and_resumes_exactly():
    model, unbroken = nn.ParameterList(parameters(*SHAPES)), parameters(*SHAPES)
    train(first := Adagrad8bit(model), range(3))
    buffer = fuse_(model, second := Adagrad8bit(model))
    table = buffer.table()
    assert "optim.state.0.sum.codes" in [entry["name"] for entry in table["entries"]]
    second.load_state_dict(reloaded(first.state_dict()))
    train(second, range(3, 6))
    train(Adagrad8bit(unbroken), range(6))
    assert_same_bits(model, unbroken)
    assert buffer.table() == table


def test_a_new_optimizer_clips_and_skips_in_backward():
    mine, theirs = parameters(*SHAPES), parameters(*SHAPES)
    ours, stock = Adagrad8bit(mine), torch.optim.Adagrad(theirs)
    step_in_backward(ours, 1.0)
    for step, factor in enumerate([1e-3, 1, 100, torch.nan, 1]):
        for params in (mine, theirs):
            sum((factor * param * gradient(param, index, step)).sum() for index, param in enumerate(params)).backward()
        ours.step()
        if torch.nn.utils.clip_grad_norm_(theirs, 1.0).isfinite():
            stock.step()
        stock.zero_grad()
    assert distance(mine, theirs, parameters(*SHAPES)) < 0.02


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("subsets", [[[3], [2], [1], [0]], [[0, 3], [2, 1]]])
def test_stepping_subsets_gives_the_bits_of_a_full_step(monkeypatch, backend, subsets):
    monkeypatch.setenv("QTENSOR_BACKEND", backend)
    in_parts, whole = (parameters(*SHAPES, dtype=torch.bfloat16) for _ in range(2))
    optimizer, full = (AdamW8bit([{"params": params[:2]}, {"params": params[2:]}]) for params in (in_parts, whole))
    for step, subset in itertools.product(range(4), subsets):
        for index, param in enumerate(in_parts):
            param.grad = gradient(param, index, step)
        optimizer._step_subset(sorted(subset))
    train(full, range(4))
    assert_same_bits(in_parts, whole)
    torch.testing.assert_close(optimizer.state_dict()["state"], full.state_dict()["state"], rtol=0, atol=0)


def test_each_subset_is_planned_once(monkeypatch):
    optimizer = AdamW8bit(params := parameters(*SHAPES))
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(2):
        for index in range(len(params)):
            optimizer._step_subset([index])
        monkeypatch.setattr(FusedStep, "plan", None)
    assert [optimizer.state[param]["step"] for param in params] == [2] * 4


def test_muon_plans_each_matrix_once(monkeypatch):
    planned, unplanned = (parameters((64, 64), (8, 16), dtype=torch.bfloat16) for _ in range(2))
    train(optimizer := Muon8bit(planned), [0])
    with monkeypatch.context() as patch:
        patch.setattr("qtensor.ops.fused_step.planner", None)
        train(optimizer, [1, 2])
    monkeypatch.setattr(FusedStep, "plan", lambda *_: None)
    train(Muon8bit(unplanned), range(3))
    assert_same_bits(planned, unplanned)


def move(tensor):
    tensor.data = tensor.data.clone()


def swap(first, second, key):
    first[key], second[key] = second[key], first[key]


CHANGES = {
    "parameter moved": lambda group, params, states: move(params[0]),
    "parameter cast": lambda group, params, states: setattr(params[0], "data", params[0].data.view(torch.float16)),
    "parameters swapped": lambda group, params, states: group["params"].reverse(),
    "parameter frozen": lambda group, params, states: params[1].requires_grad_(False),
    "codes moved": lambda group, params, states: move(states[0][[*states[0]][1]].codes),
    "scales shared": lambda group, params, states: states[0][[*states[0]][1]].scale.share_memory_(),
    "count moved": lambda group, params, states: move(states[0]["step"]),
    "count edited": lambda group, params, states: states[0]["step"].add_(5),
    "moments swapped": lambda group, params, states: swap(*states[:2], [*states[0]][1]),
    "moment renamed": lambda group, params, states: states[0].update(other=states[0].popitem()[1]),
    "moment transposed": lambda group, params, states: states[2].update({k: v.t() for k, v in states[2].items()}),
    "transposed in place": lambda group, params, states: [value.t_() for value in states[2].values()],
    "state cleared": lambda group, params, states: states[0].clear(),
    "options": lambda group, params, states: group.update(lr=0.1, weight_decay=0.5, maximize=True),
    "rounding": lambda group, params, states: group.update(bf16_stochastic_round=False),
    "format": lambda group, params, states: group.update(block_size=32, master_weight_bits=24),
}


@pytest.mark.parametrize("make", [AdamW8bit, Muon8bit])
@pytest.mark.parametrize("change", CHANGES)
def test_no_plan_outlives_a_change(make, change):
    def run(keeps_plans):
        optimizer = make(params := parameters((64, 64), (64, 64), (8, 8), dtype=torch.bfloat16), lr=0.02)
        train(optimizer, range(2))
        states = [*optimizer.state.values()]
        old_memory = [each.untyped_storage() for each in (*params, states[0]["step"], [*states[0].values()][1].codes)]
        CHANGES[change](optimizer.param_groups[0], params, states)
        if not keeps_plans:
            optimizer._plans.clear()
        train(optimizer, range(2, 4))
        del old_memory
        return params, optimizer.float_state_dict()["state"]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
