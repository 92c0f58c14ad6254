"""AdamW8bit inside Hugging Face's training libraries."""

import pytest
import torch

from qtensor import AdamW8bit
from tests.optim.helpers import assert_same_bits, is_8bit
from tests.tiny_models import llama, tokens

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

EXAMPLES = [{"input_ids": row, "labels": row} for row in torch.cat(tokens(2))]


def test_trainer_learns_and_resumes_to_the_same_bits(tmp_path):
    def run(checkpoint=None):
        settings = {"max_steps": 8, "save_steps": 4, "logging_steps": 1, "per_device_train_batch_size": 4}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=1e-2, use_cpu=True, report_to=[], **settings)
        trainer = transformers.Trainer(
            llama(), arguments, train_dataset=EXAMPLES, optimizer_cls_and_kwargs=(AdamW8bit, {"lr": 1e-2})
        )
        trainer.train(checkpoint)
        return trainer

    unbroken, resumed = run(), run(str(tmp_path / "checkpoint-4"))
    assert unbroken.state.log_history[-2]["loss"] < 0.8 * unbroken.state.log_history[0]["loss"]
    assert is_8bit(resumed.optimizer.state[resumed.model.lm_head.weight]["exp_avg"])
    assert_same_bits(resumed.model.parameters(), unbroken.model.parameters())


def test_accelerate_accumulates_saves_and_resumes_to_the_same_bits(tmp_path):
    def run(resume):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
        model, optimizer = accelerator.prepare(model, AdamW8bit(model.parameters(), lr=1e-2))
        if resume:
            accelerator.load_state(tmp_path)
        for step, batch in list(enumerate(tokens(8)))[4 if resume else 0 :]:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch, labels=batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            if step == 3:
                accelerator.save_state(tmp_path)
        assert optimizer.state[model.lm_head.weight]["step"] == 4
        return model.parameters()

    assert_same_bits(run(resume=False), run(resume=True))
