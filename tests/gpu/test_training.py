"""Training on a GPU, as users do it."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import qtensor
from tests.tiny_models import activations, llama, mlp, relative_error, tokens

pytestmark = pytest.mark.gpu

OPTIMIZERS = {
    "AdamW": lambda params: qtensor.AdamW8bit(params, lr=1e-3),
    "SGD": lambda params: qtensor.SGD8bit(params, lr=1e-3, momentum=0.9),
    "Lion": lambda params: qtensor.Lion8bit(params, lr=1e-4),
    "Muon": lambda params: qtensor.Muon8bit([each for each in params if each.ndim == 2], lr=1e-3),
}


def model_on(device):
    return mlp(256, 512).to(device)


def weight_of(model):
    weight = model[0].weight.detach().cpu()
    return weight.to_local() if hasattr(weight, "to_local") else weight


def update_after_training(model, optimizer, device):
    for x in activations(5, width=256):
        model(x.to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weight_of(model) - weight_of(model_on("cpu"))


def update_on(device, name):
    model = model_on(device)
    return update_after_training(model, OPTIMIZERS[name](model.parameters()), device)


@pytest.fixture
def one_rank():
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_moves_weights_as_it_does_on_the_cpu(name):
    assert relative_error(update_on("cuda", name), update_on("cpu", name)) < 0.05


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stepping_in_backward_gives_the_same_weights(name):
    model = model_on("cuda")
    optimizer = OPTIMIZERS[name](model.parameters())
    qtensor.step_in_backward(optimizer)
    assert torch.equal(update_after_training(model, optimizer, "cuda"), update_on("cuda", name))


@pytest.mark.parametrize("policy", [OffloadPolicy, CPUOffloadPolicy])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_trains_under_fsdp2(one_rank, name, policy):
    model = fully_shard(model_on("cuda"), offload_policy=policy())
    update = update_after_training(model, OPTIMIZERS[name](model.parameters()), "cuda")
    assert relative_error(update, update_on("cpu", name)) < 0.05


def test_a_step_under_a_grad_scaler_never_synchronizes():
    model, scaler = model_on("cuda"), torch.amp.GradScaler()
    optimizer = qtensor.AdamW8bit(model.parameters())
    for mode in ("default", "error"):
        scaler.scale(model(torch.randn(4, 256, device="cuda")).mean()).backward()
        before = weight_of(model)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            scaler.step(optimizer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        scaler.update()
        assert not torch.equal(weight_of(model), before)


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}], ids=["fp32", "bf16", "fp16"])
def test_trainer_resumes_exactly_from_an_asynchronous_checkpoint(precision, tmp_path):
    transformers = pytest.importorskip("transformers")
    examples = [{"input_ids": row, "labels": row} for row in torch.cat(tokens(5, length=8))]

    def train(folder, checkpoint=None):
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        arguments = transformers.TrainingArguments(str(folder), report_to=[], **settings, **precision)
        trainer = transformers.Trainer(llama(attn_implementation="eager"), arguments, train_dataset=examples)
        qtensor.set_trainer_optimizer(trainer)
        qtensor.set_trainer_checkpointer(trainer)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert trainer.model.device.type == "cuda"
        return {name: value.clone() for name, value in trainer.model.state_dict().items()}

    expected = train(tmp_path / "whole")
    resumed = train(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2"))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
