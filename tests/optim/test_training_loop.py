"""step_in_backward under Accelerate and Trainer, which say when they accumulate and whether they clip."""

import gc

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from qtensor import Lion8bit, SGD8bit, step_in_backward
from qtensor.optim.applied_gradient import applied_gradient_of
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
                assert (applied_gradient_of(model[0].weight) is not None) == (in_backward and index % 2 == 1)
                optimizer.step()
                optimizer.zero_grad()
        runs.append(model.parameters())
    assert_same_bits(*runs)


def trainer(folder, in_backward, kind=Lion8bit, save_strategy="no", **options):
    optimizer = kind((model := llama(num_hidden_layers=1)).parameters())
    if in_backward:
        step_in_backward(optimizer)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=2,
        use_cpu=True,
        save_strategy=save_strategy,
        report_to=[],
        **options,
    )
    records = [{"input_ids": ids, "labels": ids} for ids in torch.cat(tokens(2, length=4))]
    return transformers.Trainer(model, arguments, train_dataset=records, optimizers=(optimizer, None))


def test_trainer_accumulates_to_the_bits_of_an_ordinary_run(tmp_path):
    runs = [trainer(tmp_path, each, max_grad_norm=0, gradient_accumulation_steps=2) for each in (False, True)]
    for each in runs:
        each.train()
    assert_same_bits(*(each.model.parameters() for each in runs))


def logged_norms(run):
    return [entry["grad_norm"] for entry in run.state.log_history if "grad_norm" in entry]


@pytest.mark.parametrize("limit", [0, 0.01])
def test_trainers_max_grad_norm_is_honoured_and_its_logged_norm_is_true(tmp_path, limit):
    options = {"kind": SGD8bit, "max_grad_norm": limit, "logging_steps": 1, "lr_scheduler_type": "constant"}
    runs = [trainer(tmp_path, in_backward, **options) for in_backward in (False, True)]
    gc.freeze()
    for run in runs:
        run.optimizer.param_groups[0]["params"].pop()  # the head, which the logged norm still counts
        run.train()
    start = parameters_to_vector(llama(num_hidden_layers=1).parameters())
    expected, moved = ((parameters_to_vector(run.model.parameters()) - start).norm() for run in runs)
    assert 0.8 < moved / expected < 1.5
    assert logged_norms(runs[1]) == pytest.approx(logged_norms(runs[0]), rel=1e-3)
    assert min(logged_norms(runs[0])) > 50 * limit


def test_trainer_resumes_a_clipped_run_to_the_same_bits(tmp_path):
    options = {"kind": SGD8bit, "max_grad_norm": 0.01, "save_strategy": "steps", "save_steps": 1}
    unbroken, resumed = (trainer(tmp_path, True, **options) for _ in range(2))
    unbroken.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_same_bits(resumed.model.parameters(), unbroken.model.parameters())


def test_accelerates_clipping_raises_with_the_remedy():
    accelerator, model = accelerate.Accelerator(cpu=True), mlp()
    model, optimizer = accelerator.prepare(model, SGD8bit(model.parameters()))
    step_in_backward(optimizer)
    accelerator.backward(model(activations()[0]).sum())
    with pytest.raises(RuntimeError, match="pass max_grad_norm"):
        accelerator.clip_grad_norm_(model.parameters(), 1)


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
