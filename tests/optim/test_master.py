"""Reading master weights, and starting from fp32 ones."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.testing import assert_close

from qtensor import AdamW8bit, Muon8bit, SGD8bit, fuse_, load_master_state_dict, master_state_dict
from tests.optim.helpers import assert_same_bits, gradient, train


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(100, 64), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Linear(64, 100))
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("dtype", "bits", "error"),
    [(torch.bfloat16, 32, 2**-23), (torch.bfloat16, 24, 2**-15), (torch.float16, 32, 2**-23)],
)
def test_fp32_weights_survive_a_16_bit_model(dtype, bits, error):
    model = tied_model()
    weights = model.state_dict()
    optimizer = AdamW8bit(model.to(dtype).parameters(), master_weight_bits=bits)
    load_master_state_dict(model, optimizer, weights)
    masters = master_state_dict(model, optimizer)
    assert list(masters) == list(weights) and masters["3.weight"] is masters["0.weight"]
    assert masters["1.running_var"].dtype == dtype and not any(value.requires_grad for value in masters.values())
    for name, param in model.named_parameters():
        assert_close(masters[name], weights[name], rtol=error, atol=2**-40)
        assert torch.equal(param, weights[name].to(dtype))


@pytest.mark.parametrize("fused", [False, True])
def test_master_weights_train_as_fp32_weights_do(fused):
    options, reference = {"lr": 1e-5, "momentum": 0.9, "dampening": 0.5}, tied_model()
    model = copy.deepcopy(reference).bfloat16()
    optimizer = SGD8bit([{"params": model.parameters(), "state_bits": 32}], master_weight_bits=32, **options)
    buffer = fuse_(model, optimizer) if fused else None
    load_master_state_dict(model, optimizer, reference.state_dict())
    stock = torch.optim.SGD(reference.parameters(), **options)
    for step in range(5):
        for index, (param, twin) in enumerate(zip(model.parameters(), reference.parameters(), strict=True)):
            twin.grad = gradient(param, index, step).float()
        stock.step()
        train(optimizer, [step])
    masters = master_state_dict(model, optimizer)
    for name, param in reference.named_parameters():
        assert_close(masters[name], param, rtol=1e-6, atol=1e-9)
    assert buffer is None or "optim.state.0.weight.master_low" in buffer.views()


def test_only_parameters_with_master_weights_become_fp32():
    model = tied_model().bfloat16()
    model[3].bias.requires_grad_(False)
    optimizers = [
        Muon8bit([model[2].weight], master_weight_bits=24),
        AdamW8bit(
            [{"params": [model[0].weight, model[3].bias], "master_weight_bits": 32}, {"params": [model[2].bias]}]
        ),
        torch.optim.SGD(model[1].parameters()),
    ]
    masters = master_state_dict(model, optimizers)
    assert {key for key in masters if masters[key].dtype == torch.float32} == {"0.weight", "2.weight", "3.weight"}
    assert_close(masters, model.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert not any(optimizer.state for optimizer in optimizers)


@pytest.mark.parametrize(
    ("bits", "edit", "message"),
    [
        (None, {}, "master_weight_bits=32"),
        (32, {"3.bias": torch.ones(3)}, r"shape \[100\] as 3.bias"),
        (32, {"other": torch.ones(3)}, "unknown key other"),
    ],
)
def test_a_load_that_cannot_work_changes_nothing(bits, edit, message):
    model = tied_model().bfloat16()
    weights = {key: value + 1 for key, value in tied_model().state_dict().items()} | edit
    with pytest.raises(ValueError, match=message):
        load_master_state_dict(model, AdamW8bit(model.parameters(), master_weight_bits=bits), weights)
    assert_same_bits(model.parameters(), tied_model().bfloat16().parameters())


def test_another_models_optimizer_is_refused():
    with pytest.raises(ValueError, match="steps no parameter of this Sequential"):
        master_state_dict(tied_model(), AdamW8bit(tied_model().parameters()))


def test_a_resume_after_loading_master_weights_asks_for_every_parameters_state():
    weights, model = tied_model().state_dict(), tied_model().bfloat16()
    model[1].float()  # so the norm has no master weights
    optimizer = AdamW8bit(model.parameters(), master_weight_bits=32)
    load_master_state_dict(model, optimizer, weights)
    state = get_optimizer_state_dict(model, optimizer)["state"]
    assert {name: int(each["step"]) for name, each in state.items()} == {n: 0 for n, _ in model.named_parameters()}


def test_a_state_dict_hook_cannot_drop_master_weights_in_silence():
    model = tied_model().bfloat16()
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({"2.bias": state["2.bias"].clone()}))
    with pytest.raises(ValueError, match=r"2\.bias has master weights, but a hook"):
        master_state_dict(model, AdamW8bit(model.parameters(), master_weight_bits=32))
