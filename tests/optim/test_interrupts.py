"""A step is complete or not begun, wherever an interrupt arrives."""

import itertools
import signal

import pytest
import torch
from torch import nn

from qtensor import AdamW8bit
from qtensor.kernels.commands import run_whole
from tests.interrupts import count_lines, interrupted
from tests.optim.helpers import gradient, parameters, train


def optimizer_for(kind):
    params = parameters((64, 64), (3,), dtype=torch.bfloat16)
    if kind == "unusual":  # not contiguous, and sharing memory
        params = [nn.Parameter(torch.ones(3, 4).T), params[1], nn.Parameter(params[1].detach())]
    return AdamW8bit([{"params": params[:1]}, {"params": params[1:]}], lr=0.1)


def give_gradients(optimizer):
    for index, param in enumerate(param for group in optimizer.param_groups for param in group["params"]):
        param.grad = gradient(param, index, 0)


def values(optimizer):
    """The weights and the state. State of step 0 counts as none, but must be whole."""
    states = [state for state in optimizer.state.values() if state]
    assert all(list(state) == ["step", "exp_avg", "exp_avg_sq"] for state in states)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    tensors = [*params, *(value for state in states if state["step"] for value in state.values())]
    return torch.cat([(tensor.detach() + 0).float().flatten() for tensor in tensors])


def check_each_line(kind, earlier_steps, interrupt=None, every=1):
    def prepared():
        train(optimizer := optimizer_for(kind), range(earlier_steps))
        give_gradients(optimizer)
        return optimizer

    before = values(optimizer := prepared())
    lines, after = count_lines(optimizer.step), values(optimizer)
    outcomes = set()
    for line in itertools.chain(range(0, lines, every), [lines - 1]):
        optimizer = prepared()
        interrupted(optimizer.step, line, *([interrupt] if interrupt else []))
        outcomes.add(is_taken := torch.equal(values(optimizer), after))
        if not is_taken:
            assert torch.equal(values(optimizer), before), line
            optimizer.step()
            assert torch.equal(values(optimizer), after), line
    assert outcomes == {False, True}


@pytest.mark.parametrize(("kind", "earlier_steps"), [("usual", 0), ("usual", 2), ("unusual", 1)])
def test_an_exception_at_any_line_leaves_the_step_whole_or_not_taken(kind, earlier_steps):
    with torch.enable_grad():  # an interrupt can skip the exit of no_grad
        check_each_line(kind, earlier_steps)


@pytest.mark.parametrize(("number", "every"), [(signal.SIGINT, 17), (signal.SIGTERM, 53)])
def test_a_signal_is_postponed_on_a_backend_that_runs_python(monkeypatch, number, every):
    monkeypatch.setenv("QTENSOR_BACKEND", "reference")
    previous = signal.signal(number, signal.default_int_handler)
    try:
        with torch.enable_grad():
            check_each_line("usual", 1, lambda: signal.raise_signal(number), every)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)


def test_every_postponed_handler_runs_in_order_although_the_first_raises():
    events = []

    def send_both():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)

    previous_int = signal.signal(signal.SIGINT, signal.default_int_handler)
    previous_term = signal.signal(signal.SIGTERM, lambda *_: events.append("handled"))
    try:
        with pytest.raises(KeyboardInterrupt):
            run_whole([send_both, lambda: events.append("stepped")])
    finally:
        signal.signal(signal.SIGINT, previous_int)
        signal.signal(signal.SIGTERM, previous_term)
    assert events == ["stepped", "handled"]
