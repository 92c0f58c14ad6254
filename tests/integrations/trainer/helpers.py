"""Tiny trainers."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import qtensor
from tests.tiny_models import family, llama, tokens

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

EXAMPLES = [{"input_ids": row, "labels": row} for row in torch.cat(tokens(5, length=8))]


def tiny(**options):
    """Dropout makes the weights depend on the generator's state."""
    return llama(num_hidden_layers=1, attention_dropout=0.2, **options)


def moe(**options):
    return family("qwen3_moe", num_hidden_layers=1, num_experts=4, **options)


def lora(**options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(tiny(), peft.LoraConfig(r=48, target_modules=["q_proj"], lora_dropout=0.1, **options))


def make_trainer(folder, model=None, *, kind=transformers.Trainer, init=None, **settings):
    defaults = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **defaults | settings
    )
    init = init or {}
    model = tiny() if model is None and "model_init" not in init else model
    return kind(model, arguments, train_dataset=EXAMPLES, eval_dataset=EXAMPLES[:2], **init)


def async_trainer(folder, model=None, *, defer_on_save=False, **settings):
    trainer = make_trainer(folder, model, **settings)
    qtensor.set_trainer_checkpointer(trainer, defer_on_save=defer_on_save)
    return trainer


def callback(**methods):
    return type("Listener", (transformers.TrainerCallback,), methods)()


def names(folder):
    return sorted(os.listdir(folder))


def weights(trainer):
    state = trainer.model.state_dict()
    return {name: getattr(value, "full_tensor", value.clone)() for name, value in state.items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def launched():
    """Set what torchrun would, in a rank of the `ranks` fixture. Accelerate keeps its state in class attributes."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, variables):
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            accelerate.state.GradientState._reset_state()
