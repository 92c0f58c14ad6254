"""A run deletes only its own checkpoints."""

import pytest

import qtensor
from tests.integrations.trainer.helpers import assert_equal, async_trainer, callback, make_trainer, names, weights

pytestmark = pytest.mark.usefixtures("disk")


def weight_files(folder):
    return {path.read_bytes() for path in folder.rglob("model.safetensors")}


@pytest.mark.parametrize("make", [make_trainer, async_trainer])
def test_a_later_run_keeps_an_earlier_runs_checkpoints_and_resumes_its_own(tmp_path, make):
    def later(**settings):
        return async_trainer(tmp_path, max_steps=4, save_steps=1, save_total_limit=1, **settings)

    def stop(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3

    make(tmp_path, learning_rate=0.5, save_steps=3).train()
    earlier = weight_files(tmp_path)
    with pytest.warns(UserWarning, match="has checkpoints of an earlier run"):
        later(init={"callbacks": [callback(on_step_end=stop)]}).train()
    assert names(tmp_path) == ["checkpoint-3", "checkpoint-6", "earlier-1"]
    (resumed := later()).train(resume_from_checkpoint=True)
    assert names(tmp_path) == ["checkpoint-4", "checkpoint-6", "earlier-1"]
    assert qtensor.resume(tmp_path, resumed.model).parent.name == "checkpoint-4"
    assert earlier < weight_files(tmp_path)
    (unstopped := make_trainer(tmp_path / "stock", max_steps=4, save_strategy="no")).train()
    assert_equal(weights(resumed), weights(unstopped))


def test_keeping_only_the_best_checkpoint_spares_an_earlier_runs(tmp_path):
    async_trainer(tmp_path, max_steps=3, save_steps=3).train()
    settings = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 1}
    settings |= {"metric_for_best_model": "score", "init": {"compute_metrics": lambda _: {"score": 1}}}
    with pytest.warns(UserWarning, match="has checkpoints of an earlier run"):
        (trainer := async_trainer(tmp_path, max_steps=2, save_steps=1, **settings)).train()
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-3"] and trainer.args.save_total_limit == 1
