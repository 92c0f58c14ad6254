"""Which files of a `checkpoint-N` folder are read, and the folder's stored format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import qtensor
from qtensor.io import checksums
from tests.integrations.trainer.helpers import (
    EXAMPLES,
    assert_equal,
    async_trainer,
    callback,
    lora,
    make_trainer,
    moe,
    names,
    tiny,
    weights,
)

pytestmark = pytest.mark.usefixtures("disk")

GOLDEN = Path(__file__).parent / "golden"
GOLDEN_V2 = Path(__file__).parent / "golden_v2"


@pytest.mark.parametrize("model", [tiny, lora])
@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.filterwarnings("ignore:Training waits")
def test_a_callback_may_save_the_model_into_the_folder_again_even_at_a_later_step(tmp_path, disk, model, defer):
    def step_end(self, args, state, control, **_):
        if state.global_step == 3:
            disk.ready.set()

    def on_save(self, args, state, control, model, **_):
        model.save_pretrained(tmp_path / f"checkpoint-{state.global_step}")

    first = async_trainer(tmp_path, model(), defer_on_save=defer, max_steps=4)
    first.add_callback(callback(on_step_end=step_end, on_save=on_save))
    if defer:
        disk.ready.clear()
    first.train()
    second = async_trainer(tmp_path, model(), max_steps=4)
    second.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert_equal(weights(second), weights(first))


def test_a_save_of_the_model_alone_does_not_get_an_older_runs_optimizer(tmp_path):
    async_trainer(tmp_path, learning_rate=0.5, max_steps=2).train()
    make_trainer(tmp_path, save_only_model=True, max_steps=3).train()
    stock, ours = (make(tmp_path, max_steps=3, save_strategy="no") for make in (make_trainer, async_trainer))
    ours.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    (tmp_path / "checkpoint-2/optimizer.bin").unlink()
    stock.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_equal(weights(ours), weights(stock))


@pytest.mark.parametrize("model", [tiny, lora, moe])
def test_stock_dcp_reads_a_checkpoints_weights(tmp_path, model):
    (trainer := async_trainer(tmp_path, model(), max_steps=2)).train()
    snapshot, trainer.model, expected = tmp_path / "checkpoint-2/snapshot", model(), weights(trainer)
    saved = dcp.FileSystemReader(snapshot).read_metadata().state_dict_metadata
    state = {name: value for name, value in trainer.model.state_dict().items() if f"model.{name}" in saved}
    dcp.load({"model": state}, checkpoint_id=snapshot)
    assert_equal(weights(trainer), expected)


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.ones_(self.layer.weight)

    def forward(self, input_ids, labels):
        return {"loss": self.layer(torch.ones(2)).sum()}


def golden_trainer(folder, frozen_value=0.0):
    """One step, which is the whole run, of an adapter with a frozen half."""
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(Adapted(), peft.LoraConfig(r=1, lora_alpha=1, target_modules=["layer"]))
    torch.nn.init.constant_(model.layer.lora_A.default.weight.requires_grad_(False), frozen_value)
    trainer = async_trainer(folder, model, max_steps=1, per_device_train_batch_size=len(EXAMPLES))
    trainer.args.remove_unused_columns = False
    qtensor.set_trainer_optimizer(trainer)
    return trainer


@pytest.mark.parametrize("golden", [GOLDEN, GOLDEN_V2], ids=["1", "2"])
def test_a_golden_checkpoint_resumes(tmp_path, golden):
    (trainer := golden_trainer(tmp_path)).train(resume_from_checkpoint=golden / "checkpoint-1")
    layer = trainer.model.layer
    state = trainer.optimizer.state[layer.lora_B.default.weight]
    loaded = layer.lora_A.default.weight[0, 0], layer.lora_B.default.weight, state["exp_avg"], state["step"]
    assert [value.item() for value in loaded] == pytest.approx([0.25, -0.01, 0.05, 1])


def test_the_latest_golden_checkpoint_has_the_keys_that_are_written_today(tmp_path):
    golden_trainer(tmp_path, 0.25).train()
    folders = GOLDEN_V2 / "checkpoint-1", tmp_path / "checkpoint-1"
    old, new = (dcp.FileSystemReader(folder / "snapshot").read_metadata().planner_data for folder in folders)
    assert old == new
    for name in ("qtensor_trainer.json", "qtensor_weights.json"):
        old, new = (json.loads((folder / name).read_text()) for folder in folders)
        assert old.keys() == new.keys()
    old, new = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    torch.testing.assert_close(new, old)


def test_a_later_version_is_refused_and_not_passed_over(tmp_path):
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    shutil.copytree(GOLDEN / "checkpoint-1", tmp_path / "checkpoint-2")
    checksums.write_manifest(tmp_path / "checkpoint-2/qtensor_trainer.json", {"version": 3})
    with pytest.raises(ValueError, match="Upgrade qtensor"):
        golden_trainer(tmp_path).train(resume_from_checkpoint=True)
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-2"]


@pytest.mark.parametrize(
    "name", ["rng_state.pth", "scheduler.pt", "qtensor_trainer.json", "snapshot", "adapter_model.safetensors"]
)
def test_a_checkpoint_that_has_lost_a_part_is_refused(tmp_path, name):
    shutil.copytree(GOLDEN_V2, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(name))
    with pytest.raises(ValueError, match=f"is damaged: .*{name}"):
        golden_trainer(tmp_path).train(resume_from_checkpoint=tmp_path / "checkpoint-1")
