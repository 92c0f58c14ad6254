"""step_in_backward's max_grad_norm, with clip_grad_norm_ as the judge."""

import copy
import functools
import math
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.utils import clip_grad_norm_, get_total_norm, parameters_to_vector
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from qtensor import AdamW8bit, Lion8bit, Muon8bit, SGD8bit, fuse_, resume, step_in_backward
from qtensor.optim.clipping import SHARE
from tests.optim.helpers import assert_same_bits, distance, gradient, parameters, reloaded

SHAPES = (64, 64), (7, 3), (8, 512), (2, 5)
KINDS = {
    "adamw": AdamW8bit,
    "sgd": functools.partial(SGD8bit, momentum=0.9, weight_decay=0.1),
    "plain sgd": SGD8bit,
    "lion": Lion8bit,
    "muon": Muon8bit,
}
every_optimizer = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def backward(params, step=0, factors=(1, 1, 1, 1)):
    """Give each parameter its usual gradient times a factor. That makes a norm of about 128."""
    grads = [
        factor * gradient(param, index, step) for index, (param, factor) in enumerate(zip(params, factors, strict=True))
    ]
    sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)).backward()
    return grads


class Probe:
    """Plain SGD from zero, whose step shows the clipped gradient."""

    def __init__(self, limit):
        self.params = parameters(*SHAPES)
        self.optimizer = SGD8bit(self.params, lr=1)
        self.handle = step_in_backward(self.optimizer, limit)

    def step(self, step=0, factors=(1, 1, 1, 1)):
        """Return the gradient, and the same after clipping."""
        for param in self.params:
            param.detach().zero_()
        grads = backward(self.params, step, factors)
        self.optimizer.step()
        return parameters_to_vector(grads), -parameters_to_vector(self.params).detach()


@given(st.lists(st.tuples(*[st.sampled_from([0, 1e-12, 1e-3, 0.01, 1, 1e4, 1e17])] * 4), min_size=1, max_size=4))
def test_the_clipped_norm_never_passes_twice_the_limit(steps):
    probe = Probe(1.0)
    for factors in steps:
        assert probe.step(factors=factors)[1].norm() < 2


def test_a_steady_norm_is_clipped_as_clip_grad_norm_does_and_reported():
    probe = Probe(1.0)
    assert probe.handle.grad_norm is None
    for step in range(4):
        grad, clipped = probe.step(step)
        assert_close(probe.handle.grad_norm, grad.norm())
        assert (clipped - grad / grad.norm()).norm() < (0.03 if step else 0.5)


@pytest.mark.parametrize("limit", [1.0, 200.0])
@pytest.mark.parametrize("factors", [[1e6] * 4, [1e6, 1, 1, 1], [1, 1, 1, 1e6], [math.nan] * 4, [0] * 4], ids=str)
def test_the_step_after_a_spike_or_a_bad_batch_has_its_usual_size(limit, factors):
    probe = Probe(limit)
    probe.step(0)
    for bad_steps in (1, 3):
        for _ in range(bad_steps):
            assert probe.step(1, factors)[1].norm() < 2 * limit
        grad, clipped = probe.step(2)
        expected = grad * min(1, limit / grad.norm())
        assert 0.7 < clipped.norm() / expected.norm() < 1.5
        assert bad_steps > 1 or (clipped - expected).norm() < 0.05 * expected.norm()


def test_the_head_is_clipped_by_a_spike_that_only_later_gradients_show():
    head, *others = params = parameters(*[(8, 8)] * 6)
    step_in_backward(optimizer := SGD8bit(params, lr=1), 1.0)
    for factor in (1, 100):
        head.detach().zero_()
        (factor * sum(param.sum() for param in others) + head.sum()).backward()  # the last term's gradient comes first
        optimizer.step()
    assert 1 < head.norm() * math.sqrt(1 + 5 * 100**2) < 1.2


@pytest.mark.parametrize("limit", [None, 150.0, 1e30, math.inf])
def test_gradients_within_the_limit_are_left_alone(limit):
    probe = Probe(limit)
    for factors in ([1, 1, 1, 1], [0, 0, 0, 20], [1.5, 0, 0, 0]):
        grad, clipped = probe.step(factors=factors)
        assert torch.equal(clipped, grad)
        assert_close(probe.handle.grad_norm, grad.norm())


@every_optimizer
def test_each_optimizer_steps_as_it_does_after_clip_grad_norm(make):
    runs = []
    for in_backward in (False, True):
        params = parameters(*SHAPES)
        optimizer = make([{"params": params, "state_bits": 32}], lr=0.01)
        if in_backward:
            step_in_backward(optimizer, 200.0)
        for factor in (1, 1000, 1):
            backward(params, factors=[factor * each for each in (1, 10, 1, 10)])
            if not in_backward:
                clip_grad_norm_(params, 200.0)
            optimizer.step()
            optimizer.zero_grad()
        runs.append([params, {key: state for key, state in optimizer.float_state_dict()["state"].items() if state}])
    assert_close(*runs, rtol=1e-4, atol=5e-4)


@every_optimizer
@pytest.mark.parametrize(("backend", "limit", "poison"), [("cpu", 1.0, math.nan), ("reference", None, math.inf)])
def test_a_gradient_that_is_not_finite_leaves_its_parameter_and_state_alone(monkeypatch, make, backend, limit, poison):
    monkeypatch.setenv("QTENSOR_BACKEND", backend)
    optimizer = make(params := parameters(*SHAPES, dtype=torch.bfloat16), lr=0.1, master_weight_bits=24)
    handle = step_in_backward(optimizer, limit)
    backward(params)
    optimizer.step()
    before = [copy.deepcopy((param, optimizer.state[param])) for param in params]
    one_element = torch.ones(SHAPES[2])
    one_element[3, 7] = poison
    backward(params, 1, [1, 1, one_element, 1])
    optimizer.step()
    assert_close((params[2], optimizer.state[params[2]]), before[2], rtol=0, atol=0)
    assert not handle.grad_norm.isfinite()
    assert params[0].isfinite().all() and not torch.equal(params[0], before[0][0])


@every_optimizer
@pytest.mark.parametrize("route", ["before the handle", "after the handle", "dcp", "fused"])
def test_a_clipped_run_resumes_to_the_same_bits(tmp_path, make, route):
    def start(saved=None):
        model = nn.ParameterList(parameters(*SHAPES))
        optimizer = make(model.parameters(), lr=0.1)
        if route == "fused":
            fuse_(model, optimizer)
        if saved and route == "before the handle":
            optimizer.load_state_dict(saved)
        step_in_backward(optimizer, 1.0)
        if saved and route == "dcp":
            dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
            set_optimizer_state_dict(model, optimizer, state)
        elif saved and route != "before the handle":
            optimizer.load_state_dict(saved)
        return model, optimizer

    model, optimizer = start()
    backward(model)
    optimizer.step()
    if route == "dcp":
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    twin, resumed = start(reloaded(optimizer.state_dict()))
    twin.load_state_dict(model.state_dict())
    for params, each in ((model, optimizer), (twin, resumed)):
        backward(params, 1)
        each.step()
    assert_same_bits(twin, model)
    assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("route", ["resume", "dcp"])
@pytest.mark.parametrize("kinds", [("clips", "plain"), ("plain", "clips"), ("clips", "torch"), ("torch", "clips")])
def test_checkpoints_move_between_runs_that_clip_and_others(tmp_path, route, kinds):
    def start(kind):
        model = nn.ParameterList(parameters(*SHAPES))
        optimizer = (torch.optim.AdamW if kind == "torch" else AdamW8bit)(model.parameters())
        if kind == "clips":
            step_in_backward(optimizer, 1.0)
        return model, optimizer

    (model, optimizer), (twin, resumed) = map(start, kinds)
    backward(model)
    optimizer.step()
    dcp.save({"model": model.state_dict(), "optim": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=tmp_path)
    if route == "resume":
        resume(tmp_path, twin, resumed)
    else:
        dcp.load(state := {"optim": get_optimizer_state_dict(twin, resumed)}, checkpoint_id=tmp_path)
        set_optimizer_state_dict(twin, resumed, state["optim"])
    for saved, loaded in zip(model, twin, strict=True):
        assert (
            distance([resumed.state[loaded]["exp_avg"] + 0], [optimizer.state[saved]["exp_avg"] + 0], [0 * saved])
            < 0.02
        )
    backward(twin, 1)
    resumed.step()
    assert all(state["step"] == 2 and (kinds[1] != "torch" or SHARE not in state) for state in resumed.state.values())


def test_stored_shares_keep_their_meaning_and_stay_out_of_torch_optim():
    """The file is of one step with gradients of 300 and 400 in one element each, and is never regenerated."""
    stored = torch.load(Path(__file__).parent / "golden" / "clipping-v1.pt", weights_only=True)
    params = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    (stock := torch.optim.SGD(params)).load_state_dict(stored)
    assert not any(stock.state.values())
    (optimizer := SGD8bit(params)).load_state_dict(stored)
    assert [optimizer.state[param][SHARE] for param in params] == [300**2, 400**2]
    step_in_backward(optimizer, 1.0)
    (3 * params[0] + 4 * params[1]).backward()
    optimizer.step()
    assert_close(parameters_to_vector(params), torch.tensor([-0.6, -0.8]))


def test_a_checkpoint_without_clipping_resets_the_shares_in_place():
    plain, clipping = (AdamW8bit(parameters(*SHAPES)) for _ in range(2))
    step_in_backward(clipping, 1.0)
    for optimizer in (plain, clipping):
        backward(params := optimizer.param_groups[0]["params"])
        optimizer.step()
    share = clipping.state[params[0]][SHARE]
    assert share > 0
    clipping.load_state_dict(plain.state_dict())
    assert clipping.state[params[0]][SHARE] is share and share == 0


def test_several_optimizers_and_the_parameters_that_step_takes_share_one_norm():
    params = parameters(*SHAPES)
    optimizers = [SGD8bit(params[:2], lr=1), SGD8bit(params[2:3], lr=1)]
    handle = step_in_backward(optimizers, 1.0)
    optimizers[1].add_param_group({"params": params[3:]})
    for _ in range(2):
        start = parameters_to_vector(params)
        grads = backward(params, factors=[1, 1, 1, 30])
        for optimizer in optimizers:
            optimizer.step()
    assert_close(handle.grad_norm, get_total_norm(grads))
    assert_close(start - parameters_to_vector(params), parameters_to_vector(grads) / get_total_norm(grads))


def test_a_rate_may_change_after_each_optimizer_has_taken_a_step_alone():
    model = nn.ParameterList(parameters(*SHAPES))
    optimizers = [AdamW8bit([model[0], model[1]]), AdamW8bit([model[2], model[3]])]
    step_in_backward(optimizers, 1.0)
    state = get_optimizer_state_dict(model, optimizers)  # which steps each at a rate of 0
    state["param_groups"][0]["lr"] = 0.0
    set_optimizer_state_dict(model, optimizers, state)
    backward(model)
    for optimizer in optimizers:
        optimizer.step()
    assert [torch.equal(*pair) for pair in zip(model, parameters(*SHAPES), strict=True)] == [True, True, False, False]


def test_clipping_leaves_the_memory_that_autograd_still_reads_alone():
    first, offset = parameters((1, 8), (8,))
    step_in_backward(optimizer := SGD8bit([offset]), 1e-3)
    ((2 * first + offset[None]) * torch.arange(8)).sum().backward()  # the offset's gradient is a view of the sum's
    optimizer.step()
    assert first.grad.tolist() == [list(range(0, 16, 2))]


@every_optimizer
def test_no_value_is_read_on_the_host(make):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            is_rate = op is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.float64
            assert is_rate or torch.Tag.data_dependent_output not in op.tags
            return op(*args, **kwargs or {})

    step_in_backward(optimizer := make(params := parameters(*SHAPES)), 1.0)
    with NoReads():
        for step in range(2):
            backward(params, step)
            optimizer.step()
    assert not torch.equal(params[0], parameters(*SHAPES)[0])


@pytest.mark.parametrize("limit", [0, -1.0, math.nan, "1"])
def test_a_limit_that_is_not_positive_is_refused(limit):
    with pytest.raises(ValueError, match="Use a positive number, or None"):
        step_in_backward(SGD8bit(parameters(*SHAPES)), limit)
