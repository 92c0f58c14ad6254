"""SGD8bit, Lion8bit and Muon8bit: what they share, with fp32 optimizers as the judges."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.testing import assert_close

import qtensor
from benchmarks.peers import Lion
from qtensor import AdamW8bit, Lion8bit, Muon8bit, SGD8bit, fuse_
from tests.optim.helpers import assert_same_bits, distance, gradient, is_8bit, parameters, reloaded, train

SHAPES = (64, 256), (300, 48), (7, 3)
TWINS = {
    "sgd": (SGD8bit, torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}),
    "dampened sgd": (SGD8bit, torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.5, "maximize": True}),
    "plain sgd": (SGD8bit, torch.optim.SGD, {"lr": 0.01, "dampening": 0.5}),
    "lion": (Lion8bit, Lion, {"lr": 0.01, "weight_decay": 0.1}),
    "muon": (Muon8bit, torch.optim.Muon, {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"}),
    "muon without nesterov": (Muon8bit, torch.optim.Muon, {"lr": 0.02, "nesterov": False}),
}
OURS = {name: functools.partial(ours, **options) for name, (ours, _, options) in TWINS.items()}
every_twin = pytest.mark.parametrize(("ours", "theirs", "options"), TWINS.values(), ids=TWINS)
every_optimizer = pytest.mark.parametrize("make", OURS.values(), ids=OURS)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@every_twin
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_fp32_state_gives_the_fp32_optimizers_results(monkeypatch, backend, ours, theirs, options):
    monkeypatch.setenv("QTENSOR_BACKEND", backend)
    mine, reference = parameters(*SHAPES), parameters(*SHAPES)
    train(optimizer := ours([{"params": mine, "state_bits": 32}], **options), range(6))
    train(stock := theirs(reference, **options), range(6))
    assert_close(optimizer.state_dict()["state"], stock.state_dict()["state"])
    assert distance(mine, reference, parameters(*SHAPES)) < (0.01 if ours is Muon8bit else 1e-5)


@every_twin
@pytest.mark.parametrize("route", ["state dict", "dcp"])
def test_checkpoints_pass_to_and_from_the_fp32_optimizer(tmp_path, route, ours, theirs, options):
    model, reference = nn.ParameterList(parameters(*SHAPES)), parameters(*SHAPES)
    optimizer = theirs(model.parameters(), **options)
    train(optimizer, range(4))
    for leg, kind in enumerate([ours, theirs], 1):
        saved, optimizer = optimizer, kind(model.parameters(), **options)
        if route == "dcp":
            dcp.save(get_optimizer_state_dict(model, saved), checkpoint_id=tmp_path / str(leg))
            dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / str(leg))
            set_optimizer_state_dict(model, optimizer, state)
        else:
            optimizer.load_state_dict(reloaded(saved.state_dict() if leg == 1 else saved.float_state_dict()))
        train(optimizer, range(4 * leg, 4 * leg + 4))
    train(theirs(reference, **options), range(12))
    assert distance(model, reference, parameters(*SHAPES)) < (0.01 if ours is SGD8bit else 0.05)


@every_optimizer
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, 24)])
def test_a_fused_run_that_is_resumed_at_every_step_has_the_bits_of_a_plain_one(tmp_path, make, dtype, bits):
    model, unbroken = nn.ParameterList(parameters(*SHAPES, dtype=dtype)), parameters(*SHAPES, dtype=dtype)
    for step in range(3):
        buffer = fuse_(model, optimizer := make(model.parameters(), master_weight_bits=bits))
        if step:
            qtensor.load(optimizer, tmp_path / str(step))
        if step == 0:
            optimizer.load_state_dict(reloaded(optimizer.state_dict()))
        train(optimizer, [step])
        qtensor.save(optimizer, tmp_path / str(step + 1))
    train(plain := make(unbroken, master_weight_bits=bits), range(3))
    assert_same_bits(model, unbroken)
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)
    assert any("momentum_buffer.codes" in name or "exp_avg.codes" in name for name in buffer.views()) == (
        make is not OURS["plain sgd"]
    )


@every_optimizer
@pytest.mark.parametrize("bits", [None, 32])
def test_updates_far_below_a_bf16_ulp_add_up(make, bits):
    """The gradient is constant, so only the step count varies the noise."""
    grad = torch.randn(64, 128).bfloat16()
    ours, reference = nn.Parameter(torch.full((64, 128), 1.5).bfloat16()), nn.Parameter(torch.full((64, 128), 1.5))
    lr = 4e-3 if make.func is Muon8bit else 4e-4
    for param in (ours, reference):
        optimizer, param.grad = make([param], lr=lr, master_weight_bits=bits), grad.to(param.dtype)
        for _ in range(50):
            optimizer.step()
    moved, expected = ours.detach().float() - 1.5, reference.detach() - 1.5
    assert 0.95 < (moved * expected).sum() / expected.square().sum() < 1.05
    assert (moved - expected).abs().mean() < 2**-7


@pytest.mark.parametrize("name", ["sgd", "lion", "muon"])
def test_a_momentum_follows_changes_that_are_smaller_than_a_code(name):
    ours, theirs, _ = TWINS[name]
    options = {"lr": 1e-3, "weight_decay": 0} | {
        "sgd": {"momentum": 0.99},
        "muon": {"momentum": 0.99, "ns_steps": 0},
    }.get(name, {})
    grad, momenta = torch.rand(16, 256) + 1, []
    for kind in (ours, theirs):
        optimizer = kind([param := nn.Parameter(torch.ones(16, 256))], **options)
        for step in range(500):
            param.grad = grad * (torch.arange(256) % 2 if step >= 300 else 1)
            optimizer.step()
        momenta += optimizer.state[param].values()
    assert is_8bit(momenta[0]) and 0.95 < momenta[0][:, ::2].mean() / momenta[1][:, ::2].mean() < 1.05


@pytest.mark.parametrize("name", ["sgd", "lion"])
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_non_finite_gradient_harms_its_own_element_only(name, poison):
    runs = []
    for value in (poison, 0):
        optimizer = OURS[name](params := parameters((16, 256)))
        params[0].grad = torch.randn(16, 256, generator=torch.Generator().manual_seed(0))
        params[0].grad[3, 7] = value
        optimizer.step()
        train(optimizer, range(5))
        params[0].data[3, 7] = 0
        runs.append(params)
    assert distance(*runs, parameters((16, 256))) < 0.02


@every_optimizer
def test_mixed_dtypes_layouts_and_a_copy_step_alike(make):
    plain = [*parameters((64, 256)), *parameters((300, 48), dtype=torch.bfloat16)]
    strided = [nn.Parameter(param.detach().T.contiguous().T) for param in plain]
    train(optimizer := make(strided), range(2))
    train(twin := copy.deepcopy(optimizer), range(2, 4))
    train(make(plain), range(4))
    assert_same_bits(twin.param_groups[0]["params"], plain)


def test_only_the_first_gradient_of_each_parameter_escapes_dampening():
    runs = []
    for kind in (SGD8bit, torch.optim.SGD):
        optimizer = kind(params := parameters((7,), (9,)), lr=0.1, momentum=0.9, dampening=0.8)
        for step in range(4):
            params[1].requires_grad_(step > 1)
            train(optimizer, [step])
        runs.append(params)
    assert_close(*runs)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_dampened_momentum_of_16_bit_parameters_is_loaded_into_state_made_ahead(tmp_path, steps_before):
    options = {"lr": 0.0, "momentum": 0.9, "dampening": 0.8}
    reference, params = parameters((7,)), [nn.Parameter(torch.ones(7).bfloat16())]
    stock, optimizer = torch.optim.SGD(reference, **options), SGD8bit(params, **options)
    for step in range(4):
        if step == steps_before:
            optimizer._initialize_state()
            dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
            (optimizer := SGD8bit(params, **options))._initialize_state()  # as fuse_ does
            dcp.load(state := optimizer.state_dict(), checkpoint_id=tmp_path)
            optimizer.load_state_dict(state)
        elif step == 3:
            optimizer.load_state_dict(stock.state_dict())
        train(optimizer, [step])
        reference[0].grad = gradient(params[0], 0, step).float()
        stock.step()
        assert_close(optimizer.state[params[0]]["momentum_buffer"], stock.state[reference[0]]["momentum_buffer"])


def test_lion_refuses_adams_checkpoint():
    train(adam := torch.optim.AdamW(params := parameters(*SHAPES)), [0])
    with pytest.raises(ValueError, match="second moment"):
        Lion8bit(params).load_state_dict(adam.state_dict())


def test_momentum_that_is_turned_on_later_starts_from_the_gradient():
    runs = []
    for kind in (SGD8bit, torch.optim.SGD):
        train(optimizer := kind(params := parameters((7,)), lr=0.1), range(2))
        optimizer.param_groups[0]["momentum"] = 0.9
        train(optimizer, range(2, 4))
        runs.append(params)
    assert_close(*runs)


@pytest.mark.parametrize("kind", [SGD8bit, Muon8bit])
def test_another_optimizers_checkpoint_is_refused(kind):
    train(adam := AdamW8bit(params := parameters(*SHAPES)), [0])
    with pytest.raises(ValueError, match="it has no momentum_buffer"):
        kind(params, momentum=0.9).load_state_dict(adam.state_dict())


def test_lion_takes_its_published_step():
    param = nn.Parameter(torch.tensor([1.0, 1.0, 1.0]))
    optimizer = Lion8bit([param], lr=0.5, betas=(0.75, 0.5), weight_decay=1.0)
    for grad in ([4.0, 4.0, 0.0], [-5.0, -7.0, 0.0]):  # the momentum is then 2, which outweighs -5 but not -7
        param.grad = torch.tensor(grad)
        optimizer.step()
    assert param.tolist() == [-0.5, 0.5, 0.25] and optimizer.state[param]["exp_avg"].tolist() == [-1.5, -2.5, 0]


@pytest.mark.parametrize("shape", [(3, 64, 256), (3, 256, 64)])
@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw"])
def test_muon_treats_a_stack_of_experts_as_separate_matrices(shape, adjust_lr_fn):
    (stack,) = parameters(shape)
    start, experts = stack.detach().clone(), [nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    ours, theirs = Muon8bit([stack], adjust_lr_fn=adjust_lr_fn), torch.optim.Muon(experts, adjust_lr_fn=adjust_lr_fn)
    for _ in range(3):
        stack.grad = torch.randn(shape) * torch.tensor([1e-3, 0, 50]).view(3, 1, 1)  # one expert gets no token
        for expert, grad in zip(experts, stack.grad, strict=True):
            expert.grad = grad.clone()
        ours.step()
        theirs.step()
    assert is_8bit(ours.state[stack]["momentum_buffer"]) and distance(stack, experts, start) < 0.03
    assert_close(stack[1], experts[1])


@pytest.mark.parametrize("shape", [(), (64,), (4, 4, 3, 3)])
def test_muon_names_a_parameter_that_is_no_matrix(shape):
    with pytest.raises(ValueError, match=r"only supports 2D parameters.*'odd'.*AdamW8bit"):
        Muon8bit([("odd", *parameters(shape))])


@pytest.mark.parametrize("option", [{"ns_steps": 100}, {"ns_coefficients": (1, 2)}, {"adjust_lr_fn": "other"}])
def test_muon_refuses_an_edited_option_before_anything_changes(option):
    optimizer = Muon8bit([{"params": [param]} for param in parameters(*SHAPES)])
    optimizer.param_groups[-1] |= option
    with pytest.raises(ValueError, match=r"ns_|other"):
        train(optimizer, [0])
    assert_same_bits([group["params"][0] for group in optimizer.param_groups], parameters(*SHAPES))


def test_muon_ignores_autocast_and_leaves_the_gradient_alone():
    runs = []
    for enabled in (False, True):
        (param,) = parameters((64, 256), dtype=torch.bfloat16)
        param.grad = param.detach().cos()
        with torch.autocast("cpu", torch.float16, enabled):
            Muon8bit([param], lr=0.1, nesterov=False).step()
        runs.append([param, param.grad])
    assert_same_bits(*runs)
    assert torch.equal(param.grad, parameters((64, 256), dtype=torch.bfloat16)[0].cos())


@pytest.mark.parametrize(("shape", "factor"), [((16, 64), 0.5), ((64, 16), 2.0)])
def test_muons_spectral_rate_is_not_clamped(shape, factor):
    moves = []
    for options in ({"adjust_lr_fn": "spectral_unclamped"}, {"adjust_lr_fn": "match_rms_adamw"}):
        param = torch.nn.Parameter(torch.zeros(shape))
        param.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        Muon8bit([param], **options).step()
        moves.append(param.detach())
    torch.testing.assert_close(moves[0] / factor, moves[1] / (0.2 * 8), rtol=1e-5, atol=1e-9)
