"""step_in_backward: the bits of an ordinary run, with no stored gradients."""

import copy
import functools
import gc
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from qtensor import AdamW8bit, HostMirror, Lion8bit, Muon8bit, SGD8bit, fuse_, step_in_backward
from qtensor.checkpoint.buffer.copy_queue import CopyQueue
from qtensor.optim.applied_gradient import applied_gradient_of
from tests.optim.helpers import assert_same_bits, reloaded
from tests.tiny_models import family, mlp, tokens


def muon_and_adamw(model):
    matrices, others = Muon8bit.split_parameters(model)
    return [Muon8bit(matrices, lr=0.02), AdamW8bit(others)]


def in_two_groups(kind, model, **options):
    params = list(model.parameters())
    return [kind([{"params": params[::2]}, {"params": params[1::2], "lr": 3e-3}], **options)]


RECIPES = {
    "adamw": functools.partial(in_two_groups, AdamW8bit),
    "sgd": functools.partial(in_two_groups, SGD8bit, momentum=0.9, dampening=0.1),
    "lion": functools.partial(in_two_groups, Lion8bit),
    "muon": muon_and_adamw,
}


@pytest.mark.parametrize(
    ("recipe", "model_type", "reentrant"),
    [("adamw", "llama", None), ("sgd", "llama", True), ("lion", "gpt_neox", False), ("muon", "mixtral", False)],
)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_tied_model_gets_the_bits_of_an_ordinary_run(recipe, model_type, reentrant):
    pytest.importorskip("transformers")
    runs = []
    for in_backward in (False, True):
        model = family(model_type, tie_word_embeddings=True).bfloat16().train()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        optimizers = RECIPES[recipe](model)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        for optimizer in optimizers * in_backward:
            step_in_backward(optimizer)
        for ids in tokens(3, length=8):
            model(ids, labels=ids, use_cache=False).loss.backward()
            assert all((applied_gradient_of(param) is not None) == in_backward for param in model.parameters())
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                optimizer.load_state_dict(reloaded(optimizer.state_dict()))
        runs.append([model.state_dict(), [each.state_dict()["state"] for each in optimizers]])
    assert_close(*runs, rtol=0, atol=0)


def backward(model, seed=0):
    x = torch.randn(4, 48, generator=torch.Generator().manual_seed(seed))
    (loss := model(x).square().mean()).backward()
    return loss


def twins():
    """A model and its optimizer, twice."""
    return [(model := mlp(), AdamW8bit(model.parameters(), lr=0.01)) for _ in range(2)]


def test_each_gradient_is_freed_before_the_next_is_computed():
    (model, optimizer), _ = twins()
    step_in_backward(optimizer)
    alive = []
    for param in model.parameters():
        param.register_hook(lambda _: alive.append(sum(type(each.grad) is torch.Tensor for each in model.parameters())))
    backward(model)
    assert alive == [0] * 4


def test_closures_work_and_step_hooks_run_once():
    pairs, calls = twins(), []
    step_in_backward(pairs[0][1])
    pairs[0][1].register_step_pre_hook(lambda *_: calls.append("before"))
    pairs[0][1].register_step_post_hook(lambda *_: calls.append("after"))
    for model, optimizer in pairs:
        for _ in range(2):
            assert optimizer.step(functools.partial(backward, model)) > 0
            optimizer.zero_grad()
    assert_same_bits(*(model.parameters() for model, _ in pairs))
    assert calls == ["before", "after"] * 2


def test_gradients_accumulate_while_the_handle_is_removed():
    pairs = twins()
    for index, (model, optimizer) in enumerate(pairs):
        for _ in range(2):
            backward(model, seed=1)
            handle = step_in_backward(optimizer) if index else None
            backward(model, seed=2)
            optimizer.step()
            optimizer.zero_grad()
            if handle:
                handle.remove()
    assert_same_bits(*(model.parameters() for model, _ in pairs))


def test_late_shared_and_dropped_parameters_are_stepped_as_usual():
    runs = []
    for in_backward in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(48, 48) for _ in range(4)))
        model[2].weight = nn.Parameter(model[1].weight.detach())  # tied as load_state_dict(assign=True) leaves them
        model[3].bias.requires_grad_(False)
        optimizer = AdamW8bit([{"params": [model[0].bias]}, {"params": model[1:].parameters()}], lr=0.01)
        if in_backward:
            step_in_backward(optimizer)
        model[3].bias.requires_grad_(True)
        optimizer.add_param_group({"params": [model[0].weight]})
        for step in range(3):
            if step == 2:
                del optimizer.param_groups[0]
            backward(model, step)
            optimizer.step()
            model.zero_grad()
        runs.append(model.parameters())
    assert_same_bits(*runs)


def test_a_pending_snapshot_is_finished_before_a_weight_changes(monkeypatch):
    (model, optimizer), _ = twins()
    buffer, before, seen = fuse_(model, optimizer), copy.deepcopy(model.state_dict()), []
    step_in_backward(optimizer)
    mirror, wait = HostMirror(buffer.handle()), CopyQueue.wait
    mirror.copy()
    monkeypatch.setattr(CopyQueue, "wait", lambda queue: (seen.append(copy.deepcopy(model.state_dict())), wait(queue)))
    backward(model)
    assert_close([seen[0], mirror.state_dict()["model"]], [before, before], rtol=0, atol=0)
    assert not torch.equal(model[2].bias, before["2.bias"])
    mirror.close()


def test_a_second_backward_pass_is_refused_and_not_applied():
    pairs = twins()
    step_in_backward(pairs[0][1])
    for model, _ in pairs:
        backward(model)
    with pytest.raises(RuntimeError, match="gradient accumulation"):
        backward(pairs[0][0], seed=1)
    for _, optimizer in pairs:
        optimizer.step()
    assert_same_bits(*(model.parameters() for model, _ in pairs))


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)])
def test_a_rate_that_is_set_after_the_backward_pass_is_refused(lr):
    optimizer = SGD8bit((model := mlp()).parameters(), lr=copy.copy(lr))
    step_in_backward(optimizer)
    backward(model)
    optimizer.param_groups[0]["lr"] *= 2
    with pytest.raises(RuntimeError, match="lr was changed after the backward pass"):
        optimizer.step()


def test_a_scaled_loss_is_refused_before_a_weight_changes():
    step_in_backward(optimizer := AdamW8bit((model := mlp()).parameters()))
    with pytest.raises(RuntimeError, match="GradScaler"):
        torch.amp.GradScaler("cpu").scale(model(torch.ones(48)).sum()).backward()
    assert_same_bits(model.parameters(), mlp().parameters())
    disabled = torch.amp.GradScaler("cpu", enabled=False)
    disabled.scale(model(torch.ones(48)).sum()).backward()
    disabled.step(optimizer)
    assert optimizer.state[model[0].weight]["step"] == 1


USES = {
    "clip by norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1),
    "clip by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1),
    "log": lambda model: model[0].weight.grad.detach().float().norm(),
    "log through data": lambda model: model[0].weight.grad.data.cpu().numpy(),
    "index": lambda model: model[0].weight.grad[0],
    "mask": lambda model: model[0].weight.grad.mul_(torch.ones(48)),
    "another optimizer of ours": lambda model: SGD8bit(model.parameters()).step(),
    "another optimizer of PyTorch's": lambda model: torch.optim.AdamW(model.parameters(), weight_decay=0).step(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_using_an_applied_gradient_raises_with_the_remedy(use):
    step_in_backward(optimizer := AdamW8bit((model := mlp()).parameters()))
    backward(model)
    for _ in range(2):  # before and after the step
        with pytest.raises(RuntimeError, match=r"pass max_grad_norm.*grad_norm.*remove"):
            use(model)
        optimizer.step()


@pytest.mark.parametrize("replacement", [None, torch.zeros(48)])
def test_replacing_an_applied_gradient_raises(replacement):
    step_in_backward(optimizer := AdamW8bit((model := mlp()).parameters()))
    backward(model)
    with pytest.raises(RuntimeError, match="has applied this gradient"):
        model[2].bias.grad.zero_()
    model[2].bias.grad = replacement
    with pytest.raises(RuntimeError, match="replaced or dropped"):
        optimizer.step()


def test_a_loop_needs_no_zero_grad_even_if_the_model_is_cast_or_compiled():
    pairs = twins()
    handle = step_in_backward(pairs[0][1])
    for index, (model, optimizer) in enumerate(pairs):
        for step in range(4):
            backward(torch.compile(model, backend="eager", fullgraph=True) if step == 1 else model, step)
            optimizer.step()
            model.double().float()
            if index:
                optimizer.zero_grad()
    assert_same_bits(*(model.parameters() for model, _ in pairs))
    handle.remove()
    assert all(param.grad is None for param in pairs[0][0].parameters())


@pytest.mark.parametrize("foreach", [False, True])
def test_a_zeroed_gradient_steps_a_parameter_that_the_batch_does_not_reach(foreach):
    pairs = [(model := mlp(), AdamW8bit(model.parameters(), foreach=foreach)) for _ in range(2)]
    step_in_backward(pairs[0][1])
    for model, optimizer in pairs:
        for part in (model, model[0], model[0], model):
            backward(part)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert_same_bits(*(model.parameters() for model, _ in pairs))


def test_other_optimizers_and_a_second_call_are_refused():
    with pytest.raises(TypeError, match="cannot step a SGD"):
        step_in_backward(torch.optim.SGD(mlp().parameters()))
    step_in_backward(optimizer := AdamW8bit(mlp().parameters()))
    with pytest.raises(ValueError, match="already"):
        step_in_backward(optimizer)


def test_the_hooks_end_with_the_optimizer_and_are_not_copied():
    optimizer = AdamW8bit((model := mlp()).parameters())
    step_in_backward(optimizer)
    step_in_backward(copy.deepcopy(optimizer))
    del optimizer
    gc.collect()
    backward(model)
    assert all(param.grad is not None for param in model.parameters())


def test_a_parameter_steps_in_backward_for_one_optimizer_at_a_time():
    first, second = AdamW8bit((model := mlp()).parameters()), SGD8bit(model[2].parameters(), lr=1)
    handle = step_in_backward(first)
    with pytest.raises(ValueError, match="Another optimizer steps some of these parameters"):
        step_in_backward(second)
    handle.remove()
    with pytest.raises(ValueError, match="in two of these optimizers"):
        step_in_backward([first, second])
    step_in_backward(second)
    expected = model[2].bias - 1
    model(torch.ones(48)).sum().backward()
    assert torch.equal(model[2].bias, expected)


def test_a_gradient_that_is_being_offloaded_is_waited_for(monkeypatch):
    step_in_backward(optimizer := SGD8bit([param := nn.Parameter(torch.zeros(3))], lr=1))
    stream = SimpleNamespace(synchronize=lambda: param.grad.fill_(2))  # the copy ends
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)
    param.sum().backward()
    optimizer.step()
    assert param.tolist() == [-2, -2, -2]
