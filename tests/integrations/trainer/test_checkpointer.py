"""set_trainer_checkpointer beside callbacks, subclasses, failures and settings that it cannot serve."""

import errno
import os
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import qtensor
from tests.integrations.trainer.helpers import (
    assert_equal,
    async_trainer,
    callback,
    launched,
    lora,
    make_trainer,
    names,
    tiny,
    transformers,
    weights,
)

run = pytest.importorskip("qtensor.integrations.transformers.trainer.run")
snapshots = pytest.importorskip("qtensor.integrations.transformers.trainer.snapshots")

pytestmark = pytest.mark.usefixtures("disk")


def listener(seen):
    def on_save(self, args, state, control, **_):
        complete = Path(args.output_dir, f"checkpoint-{state.global_step}", "snapshot", ".metadata").exists()
        seen.append((state.global_step, complete))

    return callback(on_save=on_save)


def test_a_callback_gets_on_save_with_the_folder_complete_and_the_model_unchanged(tmp_path):
    trainer, seen = async_trainer(tmp_path, max_steps=3), []
    trainer.add_callback(listener(seen))
    trainer.add_callback(callback(on_step_begin=lambda *_, **__: seen.append("step")))
    with pytest.warns(UserWarning, match="because Listener has an on_save"):
        trainer.train()
    assert seen == ["step", "step", (2, True), "step", (3, True)]


@pytest.mark.parametrize("built_in", [False, True])
def test_a_deferred_on_save_does_not_hold_up_training(tmp_path, disk, built_in):
    def step_end(self, args, state, control, **_):
        if state.global_step == 3:
            seen.append("step 3")
            disk.ready.set()

    trainer, seen = async_trainer(tmp_path, defer_on_save=not built_in, max_steps=4), []
    trainer.add_callback(uploader := listener(seen))
    if built_in:
        type(uploader).on_save.__module__ = transformers.integrations.WandbCallback.__module__
    trainer.add_callback(callback(on_step_end=step_end))
    disk.ready.clear()
    trainer.train()
    assert seen == ["step 3", (2, True), (4, True)]


class Extended(transformers.Trainer):
    """Keeps files of its own in each checkpoint, in the three usual ways."""

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "head").write_text(str(self.state.global_step))

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        name = f"checkpoint-{self.state.global_step}"
        Path(self._get_output_dir(trial), name, "ema").write_text("")
        os.makedirs(Path(self.args.output_dir, name), exist_ok=True)
        Path(self.args.output_dir, name, "notes").write_text("")

    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self.head = Path(resume_from_checkpoint, "head").read_text()


def test_a_subclass_keeps_its_files_and_its_overrides(tmp_path):
    first, second = (async_trainer(tmp_path, kind=Extended, max_steps=3) for _ in range(2))
    first.train()
    qtensor.set_trainer_checkpointer(second)  # a second call changes nothing
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert isinstance(second, Extended) and second.head == "2"
    assert_equal(weights(second), weights(first))
    for folder in ("checkpoint-2", "checkpoint-3"):
        assert {"head", "ema", "notes", "config.json", "training_args.bin"} <= {*names(tmp_path / folder)}


def test_a_subclass_that_never_reads_the_snapshot_is_stopped(tmp_path):
    async_trainer(tmp_path, max_steps=1).train()
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}
    for method in ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_best_model"):
        kind = type("Own", (transformers.Trainer,), {method: lambda *_: None})
        with pytest.raises(RuntimeError, match=f"Have Own.{method} call super"):
            async_trainer(tmp_path, kind=kind, **best).train(resume_from_checkpoint=True)


def test_the_checkpoint_on_sigterm_is_an_ordinary_one(tmp_path):
    def request(self, args, state, control, **_):
        manager.is_checkpoint_requested = state.global_step == 3

    trainer = async_trainer(tmp_path, enable_jit_checkpoint=True)
    manager = next(each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager"))
    trainer.callback_handler.callbacks.insert(0, callback(on_step_end=request))
    trainer.train()
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    assert_equal(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3").state_dict(), weights(trainer)
    )


def test_a_failed_save_stops_training_and_deletes_nothing(tmp_path, disk):
    async_trainer(tmp_path, max_steps=1).train()
    disk.error = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(OSError, match="No space"):
        async_trainer(tmp_path, max_steps=2, save_total_limit=1).train(resume_from_checkpoint=True)
    assert names(tmp_path) == ["checkpoint-1"]


def test_a_full_disk_under_trainers_own_files_is_named(tmp_path):
    trainer = async_trainer(tmp_path)
    trainer._save_rng_state = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match=f"is too full for {tmp_path / 'checkpoint-2'}"):
        trainer.train()
    assert names(tmp_path) == []


def test_a_second_trainer_on_the_same_folder_is_refused(tmp_path):
    def start_second(*_, **__):
        with pytest.raises(FileExistsError, match=str(tmp_path)):
            second.train()

    first, second = (async_trainer(tmp_path, max_steps=1, save_total_limit=1) for _ in range(2))
    first.add_callback(callback(on_step_end=start_second))
    first.train()
    assert names(tmp_path) == ["checkpoint-1"] and second.state.global_step == 0
    second.train()


@pytest.mark.parametrize("is_on_accelerator", [False, True])
def test_views_of_the_weights_stay_live(tmp_path, monkeypatch, is_on_accelerator):
    def keep_views(*_, **__):
        views.append({name: param.detach() for name, param in trainer.model.named_parameters()})

    monkeypatch.setattr(snapshots, "_is_on_accelerator", lambda _: is_on_accelerator)
    trainer, views = async_trainer(tmp_path, max_steps=3, optim="adafactor"), []  # whose state appears later
    keep_views()
    trainer.add_callback(callback(on_train_begin=keep_views))
    trainer.train()
    assert_equal(views, [weights(trainer)] * 2)


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="views would not follow the weights")
@pytest.mark.parametrize(("event", "is_fused"), [("on_log", True), ("on_step_begin", False)])
@pytest.mark.parametrize("model", [tiny, lora])
def test_an_accelerators_weights_are_fused_unless_a_callback_may_write_them_during_the_copy(
    tmp_path, monkeypatch, model, event, is_fused
):
    def record(*_, **__):
        tables.append(first._qtensor_run.snapshots()._buffer.table())

    monkeypatch.setattr(snapshots, "_is_on_accelerator", lambda _: True)
    first, second = (async_trainer(tmp_path, model(), max_steps=3) for _ in range(2))
    tables = []
    first.add_callback(callback(**{event: record}))
    first.train()
    assert any(entry["name"].startswith("model.") for entry in tables[-1]["entries"]) == is_fused
    second.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert_equal(weights(second), weights(first))


def test_an_interrupted_train_finishes_its_last_save(tmp_path, disk):
    def interrupt(self, args, state, control, **_):
        if state.global_step == 3:
            disk.ready.set()
            raise KeyboardInterrupt

    trainer = async_trainer(tmp_path, init={"callbacks": [callback(on_step_end=interrupt)]})
    callbacks = list(trainer.callback_handler.callbacks)
    disk.ready.clear()
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert names(tmp_path) == ["checkpoint-2"] and trainer.callback_handler.callbacks == callbacks


@pytest.mark.parametrize("name", ["save_on_each_node", "push_to_hub"])
def test_a_setting_that_cannot_work_is_refused_by_name(tmp_path, name):
    early, late = make_trainer(tmp_path), async_trainer(tmp_path)
    for trainer in (early, late):
        setattr(trainer.args, name, True)  # afterwards, so that Trainer does not call the hub
    with pytest.raises(ValueError, match=name):
        qtensor.set_trainer_checkpointer(early)
    with pytest.raises(ValueError, match=name):
        late.train()
    assert type(early) is transformers.Trainer and names(tmp_path) == []


def test_an_optimizer_whose_state_would_not_come_back_is_refused(tmp_path):
    foreign = type("AdamW4bit", (torch.optim.AdamW,), {"__module__": "torchao.optim.adam"})
    trainer = async_trainer(tmp_path, init={"optimizer_cls_and_kwargs": (foreign, {})})
    with pytest.raises(ValueError, match="torchao's AdamW4bit"):
        trainer.train()
    assert trainer.state.global_step == 0


def without_worker():
    return mock.patch.object(run, "TrainerSnapshots", **{"return_value.model_folder.saves_itself.return_value": False})


def callbacks_on_two_ranks(folder):
    rank, seen = dist.get_rank(), []

    def publish(*args):  # rank 1 learns last that the save is complete
        original(*args)
        assert rank == 0 or released.wait(60)

    def step_end(self, args, state, control, **_):
        if state.global_step == 4:
            released.set()
        if rank == 0 or released.is_set():
            trainer._qtensor_run.wait()

    def on_save(*_, **__):
        seen.append(trainer.state.global_step)

    original, released = run._publish, threading.Event()
    with launched(), without_worker(), mock.patch.object(run, "_publish", publish):
        trainer = async_trainer(folder / "deferred", defer_on_save=True, max_steps=4, ddp_backend="gloo")
        trainer.add_callback(callback(on_step_end=step_end, on_save=on_save))
        trainer.train()
        trainer = async_trainer(folder / "waiting", max_steps=3, ddp_backend="gloo")
        if rank == 0:
            trainer.add_callback(callback(on_save=on_save))
        trainer.train()
    return seen


def test_ranks_agree_on_when_on_save_comes_even_if_only_one_has_a_callback(tmp_path, ranks):
    assert ranks.run(2, callbacks_on_two_ranks, tmp_path) == [[4, 4, 2, 3], [4, 4]]


def rank_0_cannot_write(folder):
    """With a best model, Trainer's save has a barrier after the model's files."""
    settings = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "ddp_backend": "gloo"}
    with launched(), without_worker() as snapshots:
        snapshots.return_value.model_folder.write_configs.side_effect = PermissionError("config.json is read-only")
        with pytest.raises((PermissionError, RuntimeError), match=r"config\.json is read-only") as caught:
            async_trainer(folder, **settings).train()
    return caught.type


def test_all_ranks_raise_if_rank_0_cannot_write_the_small_files(tmp_path, ranks):
    assert ranks.run(2, rank_0_cannot_write, tmp_path) == [PermissionError, RuntimeError]
    assert names(tmp_path) == []
