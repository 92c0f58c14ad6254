"""Ctrl-C or SIGKILL at any line of a Trainer's resume and saves loses no checkpoint.

These run only if QTENSOR_INTERRUPTIONS gives the number of seeded trials of each test, or is `all`.
"""

import functools
import gc
import os
import shutil
import sys
from unittest import mock

import pytest

import qtensor
from qtensor.checkpoint.async_save import worker
from tests.integrations.trainer.helpers import assert_equal, async_trainer, lora, tiny, transformers, weights
from tests.interrupts import interrupted
from tests.test_interruptions import ForkedProcess, in_child, kill, lines_to_try, stop_at, warm  # noqa: F401

pytestmark = [
    pytest.mark.skipif("QTENSOR_INTERRUPTIONS" not in os.environ, reason="set QTENSOR_INTERRUPTIONS"),
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
]


def session(folder, model):
    """Three steps, each with a save that deletes the one before."""
    trainer = async_trainer(folder, model(), max_steps=3, save_steps=1, save_total_limit=1)
    trainer.remove_callback(transformers.PrinterCallback)
    qtensor.set_trainer_optimizer(trainer)
    return trainer


def interrupt_trainers(how, model, root):
    from qtensor.integrations.transformers.trainer import run

    def resume():
        session(folder, model).train(resume_from_checkpoint=True)

    def resume_with_commits(wrapper):
        with mock.patch.object(run, "_publish", lambda *args: wrapper(functools.partial(publish, *args))):
            resume()

    def reset():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(root / "first/checkpoint-1", folder / "checkpoint-1")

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
        for line in lines[0]:
            reset()
            if how == "kill in commit":
                die = functools.partial(interrupted, line=line, interrupt=kill)
                interrupt = in_child(lambda die=die: (resume_with_commits(die), kill()))
            else:
                interrupt = stop_at(line, resume, how)
            latest = max(folder.glob("checkpoint-*"))
            trainer = session(folder, model)
            trainer.args.save_strategy = "no" if line % 2 else "steps"  # saving needs the folder's lock again
            trainer.train(resume_from_checkpoint=latest)  # which raises if it is damaged
            assert_equal(weights(trainer), weights(first))
            del interrupt


@pytest.mark.parametrize(
    ("how", "model"), [("ctrl-c", tiny), ("ctrl-c", lora), ("kill", tiny), ("kill in commit", tiny)]
)
def test_soak_a_stopped_trainer_resumes_to_the_same_weights(how, model, warm, tmp_path):  # noqa: F811
    warm(interrupt_trainers, how, model, tmp_path)
