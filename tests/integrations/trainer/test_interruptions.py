"""Ctrl-C or SIGKILL at any line of a Trainer's resume and saves loses no checkpoint.

These run only if QTENSOR_INTERRUPTIONS gives the number of seeded trials of each test, or is `all`.
"""

import copy
import functools
import gc
import os
import shutil
import sys
from unittest import mock

import pytest

import qtensor
from qtensor.checkpoint.async_save import worker
from qtensor.checkpoint.async_save.locks import RunLock
from tests.integrations.trainer.helpers import assert_equal, async_trainer, lora, tiny, transformers, weights
from tests.interrupts import interrupted
from tests.test_interruptions import ForkedProcess, in_child, kill, lines_to_try, stop_at, warm  # noqa: F401

pytestmark = [
    pytest.mark.skipif("QTENSOR_INTERRUPTIONS" not in os.environ, reason="set QTENSOR_INTERRUPTIONS"),
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
]


RESUME_EVERY = 10  # trials. The others compare the files, which is quicker.
STATE_FILES = ("*.safetensors", "snapshot/*.distcp", "scheduler.pt", "rng_state.pth")


def state_in(checkpoint):
    return {path.name: path.read_bytes() for pattern in STATE_FILES for path in checkpoint.glob(pattern)}


def dense():
    """A trial's time grows with the number of tensors in the optimizer's state."""
    model = tiny().requires_grad_(False)
    model.lm_head.requires_grad_()
    model.model.norm.requires_grad_()
    return model


def session(folder, model):
    """Three steps of a copy of the model, each with a save that deletes the one before."""
    trainer = async_trainer(folder, copy.deepcopy(model), max_steps=3, save_steps=1, save_total_limit=1)
    trainer.remove_callback(transformers.PrinterCallback)
    qtensor.set_trainer_optimizer(trainer)
    return trainer


def interrupt_trainers(how, build, root):
    from qtensor.integrations.transformers.trainer import folders, run

    def resume():
        session(folder, model).train(resume_from_checkpoint=True)

    def resume_with_commits(wrapper):
        with mock.patch.object(run, "_publish", lambda *args: wrapper(functools.partial(publish, *args))):
            resume()

    def reset():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(root / "first/checkpoint-1", folder / "checkpoint-1")

    model = build()
    folder, publish, lines = root / "run", run._publish, []
    with mock.patch.object(worker.subprocess, "Popen", ForkedProcess):
        first = session(root / "first", model)
        first.args.save_total_limit = None
        first.train()
        gc.freeze()  # each train() collects garbage, which would take most of a trial's time
        reset()
        if how == "kill in commit":  # which runs on a thread of its own
            resume_with_commits(lambda commit: lines.append(lines_to_try(commit)))
        else:
            lines.append(lines_to_try(resume))
        for trial, line in enumerate(lines[0]):
            reset()
            if how == "kill in commit":
                die = functools.partial(interrupted, line=line, interrupt=kill)
                interrupt = in_child(lambda die=die: (resume_with_commits(die), kill()))
            else:
                interrupt = stop_at(line, resume, how)
            latest = max(folder.glob("checkpoint-*"))
            assert all(folders.verify(latest)) and state_in(latest) == state_in(root / "first" / latest.name), line
            RunLock(folder).release()  # which raises if the stopped run still holds it
            if not trial % RESUME_EVERY:
                (trainer := session(folder, model)).train(resume_from_checkpoint=latest)
                assert_equal(weights(trainer), weights(first))
            del interrupt


@pytest.mark.parametrize(
    ("how", "model"), [("ctrl-c", dense), ("ctrl-c", lora), ("kill", dense), ("kill in commit", dense)]
)
def test_soak_a_stopped_trainer_resumes_to_the_same_weights(how, model, warm, tmp_path):  # noqa: F811
    warm(interrupt_trainers, how, model, tmp_path)
