"""step_in_backward under Accelerate and Trainer, which say when they accumulate and whether they clip."""

import gc

import pytest
import torch

from qtensor import Lion8bit, SGD8bit, step_in_backward
from tests.optim.helpers import assert_same_bits
from tests.tiny_models import activations, llama, mlp, tokens

accelerate, transformers = pytest.importorskip("accelerate"), pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    accelerate.state.GradientState._reset_state()  # a Trainer that was stopped leaves its last batch marked there
    yield
    gc.unfreeze()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_accelerate_accumulates_and_steps_in_the_last_backward_pass():
    runs = []
    for in_backward in (False, True):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
        optimizer = SGD8bit(model.parameters(), momentum=0.9)
        if in_backward:
            step_in_backward(optimizer)
        model, optimizer = accelerator.prepare(model, optimizer)
        gc.freeze()  # as large training jobs do
        for index, x in enumerate(activations()):
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                assert (model[0].weight.grad is None) == (in_backward and index % 2 == 1)
                optimizer.step()
                optimizer.zero_grad()
        runs.append(model.parameters())
    assert_same_bits(*runs)


def trainer(folder, in_backward, **options):
    optimizer = Lion8bit((model := llama(num_hidden_layers=1)).parameters())
    if in_backward:
        step_in_backward(optimizer)
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, per_device_train_batch_size=2, use_cpu=True, save_strategy="no", report_to=[], **options
    )
    records = [{"input_ids": ids, "labels": ids} for ids in torch.cat(tokens(2, length=4))]
    return transformers.Trainer(model, arguments, train_dataset=records, optimizers=(optimizer, None))


def test_trainer_accumulates_to_the_bits_of_an_ordinary_run(tmp_path):
    runs = [trainer(tmp_path, each, max_grad_norm=0, gradient_accumulation_steps=2) for each in (False, True)]
    for each in runs:
        each.train()
    assert_same_bits(*(each.model.parameters() for each in runs))


def test_trainers_default_clipping_is_refused_before_a_weight_changes(tmp_path):
    run = trainer(tmp_path, in_backward=True)
    gc.freeze()
    with pytest.raises(RuntimeError, match="Set max_grad_norm=0"):
        run.train()
    assert_same_bits(run.model.parameters(), llama(num_hidden_layers=1).parameters())


def test_clipping_is_refused_after_earlier_steps_without_it(tmp_path):
    run = trainer(tmp_path, in_backward=True, max_grad_norm=0)
    run.train()
    run.args.max_grad_norm = 1
    with pytest.raises(RuntimeError, match="Set max_grad_norm=0"):
        run.train()


@pytest.mark.parametrize("prepared_first", [False, True])
def test_accelerates_scaler_is_refused_before_a_weight_changes(prepared_first):
    accelerator, model = accelerate.Accelerator(cpu=True), mlp()
    accelerator.scaler = torch.amp.GradScaler("cpu")  # as in fp16 on a GPU
    optimizer = SGD8bit(model.parameters())
    if not prepared_first:
        step_in_backward(optimizer)
    prepared = accelerator.prepare(optimizer)
    with pytest.raises(ValueError, match="GradScaler"):
        if prepared_first:
            step_in_backward(prepared)
        accelerator.backward(model(activations()[0]).sum())
    assert_same_bits(model.parameters(), mlp().parameters())
