import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from qtensor import Adam8bit, AdamW8bit, Int8Weight
from tests.optim.helpers import assert_same_bits, distance, gradient, is_8bit, parameters, reloaded, train

SHAPES = (64, 256), (7,)
TWINS = [(AdamW8bit, torch.optim.AdamW), (Adam8bit, torch.optim.Adam)]
OPTIONS = [{}, {"amsgrad": True}, {"maximize": True}, {"weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-2}]


@pytest.mark.parametrize(("ours", "theirs"), TWINS)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("state_bits", "tolerance"), [(8, 0.02), (32, 1e-4)])
def test_follows_torch_optim(ours, theirs, options, state_bits, tolerance):
    mine, reference = parameters(*SHAPES), parameters(*SHAPES)
    train(ours([{"params": mine, "state_bits": state_bits}], lr=1e-2, **options), range(20))
    train(theirs(reference, lr=1e-2, **options), range(20))
    assert distance(mine, reference, parameters(*SHAPES)) < tolerance


@pytest.mark.parametrize(("ours", "theirs"), TWINS)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_state_dict_has_the_keys_and_defaults_of_torch_optim(ours, theirs, amsgrad):
    mine = ours([{"params": parameters(*SHAPES), "state_bits": 8}], amsgrad=amsgrad)
    reference = theirs(parameters(*SHAPES), amsgrad=amsgrad)
    train(mine, [0])
    train(reference, [0])
    assert mine.state_dict()["param_groups"] == reference.state_dict()["param_groups"]
    assert list(mine.state_dict()["state"][0]) == list(reference.state_dict()["state"][0])


def test_any_shape_steps_and_keeps_its_layout():
    def make():
        params = parameters((50257, 64), (1000, 577), (4096, 8), (32, 16, 3, 3), (3, 5), (), (0, 4), (8192,), (4096, 2))
        params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
        return params

    mine, reference = make(), make()
    optimizer = AdamW8bit(mine, lr=1e-2)
    train(optimizer, range(3))
    train(torch.optim.AdamW(reference, lr=1e-2), range(3))
    assert [is_8bit(optimizer.state[param]["exp_avg"]) for param in mine] == [True] * 4 + [False] * 5
    assert [param.stride() for param in mine] == [param.stride() for param in make()]
    for param, expected, start in zip(mine, reference, make(), strict=True):
        assert not param.numel() or distance([param], [expected], [start]) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_parameters_follow_fp32_and_keep_fp32_state(dtype):
    mine, reference = parameters(*SHAPES, dtype=dtype), parameters(*SHAPES)
    optimizer = AdamW8bit(mine, lr=5e-2)
    train(optimizer, range(20))
    train(torch.optim.AdamW(reference, lr=5e-2), range(20))
    assert distance(mine, reference, parameters(*SHAPES)) < 0.03
    assert {value.dtype for state in optimizer.state.values() for value in state.values()} == {torch.float32}


@pytest.mark.parametrize(("stochastic", "expected"), [(True, 0.98), (False, 1.0)])
def test_stochastic_rounding_adds_up_steps_too_small_for_bf16(stochastic, expected):
    param = nn.Parameter(torch.ones(64, 256, dtype=torch.bfloat16))
    optimizer = AdamW8bit([param], lr=1e-4, weight_decay=0, bf16_stochastic_round=stochastic)
    param.grad, generator_state = torch.ones_like(param), torch.get_rng_state()
    for _ in range(200):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(expected, abs=5e-4)
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.parametrize(("start", "lr"), [(0.02, 1e-6), (-1.0, 1e-6), (0.0, 1e-9), (2.0**-14, 1e-9)])
def test_steps_too_small_for_fp16_add_up(start, lr):
    param = nn.Parameter(torch.full((64, 256), start, dtype=torch.float16))
    before = param.detach().double()
    optimizer = AdamW8bit([param], lr=lr, weight_decay=0)
    param.grad = torch.ones_like(param)
    for _ in range(200):
        optimizer.step()
    assert (before - param).mean().item() == pytest.approx(200 * lr, rel=0.08 if start == -1 else 0.02)


def test_a_step_of_zero_leaves_every_fp16_value_as_it_was():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(256, 256).nan_to_num(0, 0, 0)
    param = nn.Parameter(values.clone())
    param.grad = torch.ones_like(param)
    AdamW8bit([param], lr=0).step()
    assert torch.equal(param, values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [24, 32])
def test_master_weights_follow_fp32_at_a_rate_too_small_for_the_parameter(dtype, bits):
    start = parameters(*SHAPES, dtype=dtype)
    mine, reference = copy.deepcopy(start), [nn.Parameter(param.float()) for param in start]
    optimizer = AdamW8bit([{"params": mine, "state_bits": 32}], lr=1e-4, master_weight_bits=bits)
    train(optimizer, range(300))
    train(torch.optim.AdamW(reference, lr=1e-4), range(300))
    rounding = (reference[0].to(dtype) - reference[0]).norm()
    assert (mine[0] - reference[0]).norm() < 1.1 * rounding + 0.01 * (reference[0] - start[0]).norm()
    assert sum(value.dtype == torch.int8 for value in optimizer.state[mine[0]].values()) == (bits - 16) // 8


def test_rates_change_between_steps_and_groups_are_added():
    def run(optimizer_class):
        first, second, third = params = parameters((64, 256), (32, 300), (64, 64))
        optimizer = optimizer_class([{"params": [first], "lr": 1e-2}, {"params": [second]}], lr=torch.tensor(3e-2))
        train(optimizer, range(3))
        optimizer.param_groups[0]["lr"] = 1e-4
        optimizer.param_groups[1]["lr"].fill_(1e-3)
        optimizer.add_param_group({"params": [third], "lr": 2e-2, "weight_decay": 0.5})
        train(optimizer, range(3, 6))
        return params

    assert distance(run(AdamW8bit), run(torch.optim.AdamW), parameters((64, 256), (32, 300), (64, 64))) < 0.02


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.8),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "ConstantLR": lr_scheduler.ConstantLR,
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.7),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 8),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 1e-3, 1e-2, 3),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 1e-2, total_steps=9),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3]),
    "ReduceLROnPlateau": lambda o: _Plateau(o, patience=1),
}


class _Plateau(lr_scheduler.ReduceLROnPlateau):
    def step(self):
        super().step(1.0)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_works_across_a_resume(name):
    def run(optimizer_class):
        params = parameters(*SHAPES)
        optimizer = optimizer_class(params, lr=1e-2)
        scheduler = SCHEDULERS[name](optimizer)
        train(optimizer, range(4), scheduler)
        saved, saved_schedule = reloaded(optimizer.state_dict()), scheduler.state_dict()
        optimizer = optimizer_class(params, lr=1e-2)
        scheduler = SCHEDULERS[name](optimizer)
        optimizer.load_state_dict(saved)
        scheduler.load_state_dict(saved_schedule)
        train(optimizer, range(4, 8), scheduler)
        return params

    assert distance(run(AdamW8bit), run(torch.optim.AdamW), parameters(*SHAPES)) < 0.02


def test_closure_runs_with_gradients_and_hooks_run_once():
    (param,) = parameters((64, 256))
    optimizer, calls = AdamW8bit([param], foreach=True, fused=False), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        loss = optimizer.step(closure)
    assert param.square().sum() < loss
    assert calls == ["before", "after"]


def test_grad_scaler_clipping_and_accumulation_match_torch_optim():
    def run(optimizer_class):
        params = parameters(*SHAPES)
        optimizer, scaler = optimizer_class(params, lr=1e-2), torch.amp.GradScaler("cpu")
        for step in range(6):
            for part in range(2):
                loss = sum((param * gradient(param, i, 2 * step + part)).sum() for i, param in enumerate(params))
                scaler.scale(loss * (torch.inf if step == 2 else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(params, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
        assert optimizer.state[params[0]]["step"] == 5
        return params

    assert distance(run(AdamW8bit), run(torch.optim.AdamW), parameters(*SHAPES)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_grad_scaler_leaves_skipping_to_the_kernel(unscale_first, device="cuda"):
    def run(skips_on_host):
        params = [nn.Parameter(param.detach().to(device)) for param in parameters(*SHAPES)]
        optimizer, scaler = AdamW8bit(params, lr=1e-2, eps=0.1), torch.amp.GradScaler(device)
        if skips_on_host:
            optimizer.register_step_pre_hook(lambda *_: None)
        for step in range(5):
            loss = sum((param * gradient(param, i, step).to(device)).sum() for i, param in enumerate(params))
            scaler.scale(loss * (torch.inf if step in (0, 2) else 1)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert [optimizer.state[param]["step"] for param in params] == [3] * len(params)
        return params

    assert distance(run(True), run(False), [param.to(device) for param in parameters(*SHAPES)]) < 1e-3


def test_a_channels_last_parameter_leaves_the_others_their_plan(monkeypatch):
    params, plain = (parameters((64, 64), (8, 4, 3, 3), (7,)) for _ in range(2))
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    optimizer, checked = AdamW8bit(params), []
    train(optimizer, [0])
    with monkeypatch.context() as patch:
        patch.setattr("qtensor.optim.checks.check_parameter", lambda param, name: checked.append(name))
        train(optimizer, [1, 2])
    train(AdamW8bit(plain), range(3))
    assert checked == [1, 1]
    assert_same_bits(params, plain)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_keeps_training_with_the_same_options(duplicate):
    first, second = parameters((64, 256), (64, 256), dtype=torch.bfloat16)
    groups = [{"params": [first]}, {"params": [second], "state_bits": 32}]
    optimizer = AdamW8bit(groups, block_size=64, master_weight_bits=24)
    train(optimizer, range(3))
    twin = duplicate(optimizer)
    train(optimizer, range(3, 6))
    train(twin, range(3, 6))
    assert_same_bits([group["params"][0] for group in twin.param_groups], [first, second])
    assert groups[1]["state_bits"] == 32


def test_a_step_invalidates_a_graph_that_saved_the_parameter():
    (param,) = parameters((64, 256))
    loss = param.square().sum()
    train(AdamW8bit([param]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_moments_that_were_replaced_from_outside_are_converted():
    mine, reference = parameters(*SHAPES), parameters(*SHAPES)
    for optimizer in (AdamW8bit(mine, lr=1e-2), torch.optim.AdamW(reference, lr=1e-2)):
        train(optimizer, range(3))
        for state in optimizer.state.values():
            state["exp_avg"] = state["exp_avg"] * -1
        train(optimizer, range(3, 6))
    assert distance(mine, reference, parameters(*SHAPES)) < 0.03


def test_state_of_another_shape_is_an_error_and_no_crash():
    (param,) = parameters((64, 256))
    optimizer = AdamW8bit([param])
    train(optimizer, [0])
    param.data = torch.zeros(128, 256)
    with pytest.raises(ValueError, match=r"\[64, 256\].*\[128, 256\]"):
        train(optimizer, [1])


@pytest.mark.parametrize(
    "change",
    [
        lambda param, state: setattr(param, "data", param.data.clone()),
        lambda param, state: setattr(param, "data", param.data.T.contiguous().T),
        lambda param, state: state.update(copy.deepcopy(state)),
        lambda param, state: state["exp_avg"].share_memory_(),
        lambda param, state: state.update(step=float(state["step"])),
    ],
)
def test_tensors_may_move_between_steps(change):
    moved, still = parameters(*SHAPES), parameters(*SHAPES)
    optimizer = AdamW8bit(moved)
    train(optimizer, range(3))
    change(moved[0], optimizer.state[moved[0]])
    train(optimizer, range(3, 6))
    train(AdamW8bit(still), range(6))
    assert_same_bits(moved, still)


def test_state_that_is_replaced_is_freed_and_freed_storage_is_an_error():
    (param,) = parameters((64, 256))
    optimizer = AdamW8bit([param])
    train(optimizer, range(2))
    codes = weakref.ref(optimizer.state[param]["exp_avg"].codes)
    optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"].clone()
    assert codes() is None
    param.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        train(optimizer, [2])


def test_a_compiled_training_step_gives_the_same_bits():
    mine, eager = parameters(*SHAPES), parameters(*SHAPES)
    optimizer = AdamW8bit(mine)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(optimizer, range(3))
    train(AdamW8bit(eager), range(3))
    assert_same_bits(mine, eager)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: torch.zeros(4, dtype=torch.complex64), "'bad' is torch.complex64"),
        (lambda: torch.zeros(4, dtype=torch.float64), "'bad' is torch.float64"),
        (lambda: Int8Weight.from_float(torch.ones(4, 4)), "bad is an unfrozen Int8Weight"),
        (lambda: torch.zeros(4), "'bad' has a sparse gradient"),
    ],
)
def test_what_cannot_be_stepped_is_refused_before_anything_changes(bad, message):
    (good,), bad = parameters((64, 256)), nn.Parameter(bad())
    good.grad, bad.grad = torch.ones_like(good), torch.ones(bad.shape, dtype=bad.dtype)
    if "sparse" in message:
        bad.grad = bad.grad.to_sparse()
    optimizer = AdamW8bit([{"params": [("good", good)]}, {"params": [("bad", bad)]}])
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        optimizer.step()
    assert_same_bits([good], parameters((64, 256)))
    assert not any(state.get("step", 0) for state in optimizer.state.values())


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"eps": -1},
        {"betas": (0.9, 1)},
        {"weight_decay": -1},
        {"block_size": 100},
        {"master_weight_bits": 16},
        {"differentiable": True},
        {"lr": torch.ones(2)},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError):
        AdamW8bit(parameters((4,)), **options)


def test_a_bad_group_is_not_added():
    optimizer = AdamW8bit(parameters((4,)))
    with pytest.raises(ValueError, match="state_bits=4"):
        optimizer.add_param_group({"params": parameters((4,)), "state_bits": 4})
    assert len(optimizer.param_groups) == 1


@pytest.mark.huge
def test_the_tail_of_a_parameter_of_over_two_billion_elements_is_right():
    param = nn.Parameter(torch.zeros(2**19 + 8, 4096, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    param.grad[-1] = -1
    AdamW8bit([param], lr=0.5, bf16_stochastic_round=False).step()
    assert param[-1].eq(0.5).all() and param[-9:-1].eq(-0.5).all() and param[:8].eq(-0.5).all()


def test_adam_takes_decoupled_weight_decay_as_torch_optim_does():
    mine, reference = parameters(*SHAPES), parameters(*SHAPES)
    options = {"lr": 1e-2, "weight_decay": 0.5, "decoupled_weight_decay": True}
    train(Adam8bit(mine, **options), range(10))
    train(torch.optim.Adam(reference, **options), range(10))
    assert distance(mine, reference, parameters(*SHAPES)) < 0.02


def test_moments_that_are_replaced_by_views_of_themselves_are_read_as_those_views():
    mine, reference = parameters((64, 64)), parameters((64, 64))
    for (param,), optimizer in ((mine, AdamW8bit(mine)), (reference, torch.optim.AdamW(reference))):
        train(optimizer, range(3))
        optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"].T
        train(optimizer, range(3, 6))
    assert distance(mine, reference, parameters((64, 64))) < 0.02
