"""Resuming from set_trainer_checkpointer's folders, against runs of an unchanged Trainer that never stop."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import qtensor
from tests.integrations.trainer.helpers import (
    EXAMPLES,
    assert_equal,
    async_trainer,
    callback,
    launched,
    lora,
    make_trainer,
    moe,
    names,
    tiny,
    transformers,
    weights,
)

pytestmark = pytest.mark.usefixtures("disk")


def int8_lora():
    qtensor.quantize_(model := lora(), qtensor.Int8DynamicConfig())
    return model


def int8():
    qtensor.quantize_(model := tiny(), qtensor.Int8DynamicConfig())
    return model


def train(trainer, resume=None, **options):
    if trainer.args.optim.startswith("adamw"):
        qtensor.set_trainer_optimizer(trainer, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def outcome(trainer):
    state = trainer.state
    history = [entry for entry in state.log_history if "loss" in entry]
    trained = {name: value for name, value in weights(trainer).items() if not isinstance(value, qtensor.Int8Weight)}
    return trained, history, state.epoch, state.total_flos, trainer.lr_scheduler.get_last_lr(), torch.get_rng_state()


@pytest.mark.parametrize(
    ("model", "settings", "options"),
    [
        (lambda: tiny(tie_word_embeddings=True), {"gradient_accumulation_steps": 3}, {}),  # 4 steps are an epoch
        (lambda: tiny().bfloat16(), {}, {"master_weight_bits": 24}),
        (tiny, {"optim": "adafactor"}, {}),  # its state appears at the first step, and has other shapes
        (int8_lora, {}, {}),
        (int8, {}, {}),
        (moe, {}, {"optimizer_class": qtensor.Muon8bit, "fp32_state": "lm_head"}),
    ],
    ids=["accumulation", "master weights", "adafactor", "lora", "int8", "muon"],
)
def test_a_resumed_run_equals_one_that_never_stopped(tmp_path, model, settings, options):
    settings = settings | {"logging_steps": 1, "lr_scheduler_type": "cosine", "warmup_steps": 1, "max_steps": 5}
    expected = outcome(train(make_trainer(tmp_path / "stock", model(), save_strategy="no", **settings), **options))
    assert_equal(outcome(train(async_trainer(tmp_path / "run", model(), **settings), **options)), expected)
    assert names(tmp_path / "run") == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
    assert not list(tmp_path.rglob("optimizer.pt"))
    shutil.rmtree(tmp_path / "run/checkpoint-5")
    for resume in (True, tmp_path / "run/checkpoint-2"):  # the second replaces the later folders
        assert_equal(outcome(train(async_trainer(tmp_path / "run", model(), **settings), resume, **options)), expected)


def test_ordinary_checkpoints_resume_even_on_top_of_an_older_snapshot(tmp_path):
    train(async_trainer(tmp_path, learning_rate=0.5, max_steps=2))
    settings = {"max_steps": 3, "init": {"model_init": lambda: tiny()}, "per_device_train_batch_size": len(EXAMPLES)}
    expected = weights(train(make_trainer(tmp_path, **settings)))
    (tmp_path / "checkpoint-3/trainer_state.json").unlink()  # as a kill would leave it
    with pytest.warns(UserWarning, match="Passing over .*checkpoint-3"):
        resumed = train(async_trainer(tmp_path, **settings), True)
    assert_equal(weights(resumed), expected)
    resumed.train(resume_from_checkpoint=True)  # a new model, from the folder that it has just written
    assert_equal(weights(resumed), expected)
    resumed.save_model(tmp_path / "final")
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final").state_dict(), expected)


def test_an_ordinary_checkpoint_resumes_with_the_experts_that_it_stores_one_by_one(tmp_path):
    expected = weights(train(make_trainer(tmp_path, moe(tie_word_embeddings=True), max_steps=3)))
    resumed = async_trainer(tmp_path, moe(tie_word_embeddings=True), max_steps=3, save_strategy="no")
    assert_equal(weights(train(resumed, tmp_path / "checkpoint-2")), expected)
    with pytest.raises(ValueError, match=r"it lacks lm_head\.weight"):
        train(async_trainer(tmp_path, moe()), True)


def test_a_lora_checkpoint_has_frozen_adapters_and_resized_embeddings_but_no_base(tmp_path):
    peft = pytest.importorskip("peft")
    tiny().config.save_pretrained(tmp_path / "base")

    def model(seed):
        base = tiny()
        base.name_or_path = str(tmp_path / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(base.config.vocab_size + 3, mean_resizing=False)
        adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
        adapted.base_model.model.model.layers[0].self_attn.q_proj.lora_A.requires_grad_(False)
        return adapted

    expected = weights(train(async_trainer(tmp_path / "run", model(1), max_steps=3)))
    folder = tmp_path / "run/checkpoint-2"
    assert b"mlp" not in (folder / "snapshot/.metadata").read_bytes()
    assert_equal(weights(train(async_trainer(tmp_path / "run", model(2), max_steps=3), folder)), expected)


def test_a_kill_at_any_step_of_a_save_leaves_the_previous_checkpoint(tmp_path, disk):
    def step_end(self, args, state, control, **_):
        if state.global_step == 3:
            trainer._qtensor_run.wait()
            disk.ready.clear()
        if state.global_step == 5:  # so training goes on while step 4 is unwritten
            shutil.copytree(tmp_path / "run", tmp_path / "killed")
            disk.ready.set()

    trainer = async_trainer(tmp_path / "run", save_total_limit=1)
    trainer.add_callback(callback(on_step_end=step_end))
    expected = weights(train(trainer))
    assert names(tmp_path / "run") == ["checkpoint-6"]
    assert Path(transformers.trainer_utils.get_last_checkpoint(tmp_path / "killed")).name == "checkpoint-2"
    assert_equal(weights(train(async_trainer(tmp_path / "killed", save_total_limit=1), True)), expected)
    assert names(tmp_path / "killed") == ["checkpoint-6"]


def test_damage_and_other_models_are_refused_before_anything_is_loaded(tmp_path):
    expected = weights(train(async_trainer(tmp_path, max_steps=4, save_steps=1)))
    for name in ("checkpoint-3/snapshot/__0_0.distcp", "checkpoint-4/model.safetensors"):
        data = bytearray((tmp_path / name).read_bytes())
        data[len(data) // 2] ^= 1
        (tmp_path / name).write_bytes(data)
    (with_buffer := tiny()).register_buffer("average", torch.ones(2))
    for model, step, message in [
        (tiny(), 3, "is damaged"),
        (tiny(), 4, "is damaged"),
        (tiny(intermediate_size=64), 2, "has the shape"),
        (tiny(attention_bias=True), 2, "it lacks .*bias"),
        (with_buffer, 2, "it lacks average"),
        (lora(), 2, "the model lacks"),
    ]:
        before = weights(trainer := async_trainer(tmp_path, model))
        with pytest.raises(ValueError, match=message):
            train(trainer, tmp_path / f"checkpoint-{step}")
        assert_equal(weights(trainer), before)
    with pytest.warns(UserWarning, match="Passing over .*checkpoint-[34]"):
        assert_equal(weights(train(async_trainer(tmp_path, max_steps=4), True)), expected)
    with pytest.raises(ValueError, match="No valid checkpoint"):
        train(async_trainer(tmp_path / "empty"), True)


@pytest.mark.parametrize(("model", "limit"), [(tiny, 1), (lora, 2)])
def test_the_best_model_and_the_kept_folders_are_the_stock_ones(tmp_path, model, limit):
    def run(make, folder):
        scores = iter([3, 1, 2, 4])
        init = {"compute_metrics": lambda _: {"loss_like": next(scores)}}
        settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 4, "init": init}
        settings |= {"metric_for_best_model": "loss_like", "greater_is_better": False, "save_total_limit": limit}
        trainer = make(folder, model(), load_best_model_at_end=True, **settings)
        trainer.train()
        saved = json.loads((folder / "checkpoint-2/trainer_state.json").read_text())
        assert saved["best_model_checkpoint"] == trainer.state.best_model_checkpoint == str(folder / "checkpoint-2")
        return weights(trainer)

    assert_equal(run(async_trainer, tmp_path / "run"), run(make_trainer, tmp_path / "stock"))
    assert names(tmp_path / "run") == names(tmp_path / "stock")


def two_ranks(folder, sharded):
    def model():
        model = moe(tie_word_embeddings=True, attention_dropout=0.2) if sharded else tiny()
        if sharded:  # as from_pretrained(distributed_config=...) does
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
            model._is_distributed_loading_by_transformers = True
        return model

    def run(make, resume=None, **settings):
        settings |= {"max_steps": 4, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 3}
        trainer = make(folder, model(), ddp_backend="gloo", save_strategy="no", **settings)
        if "save_steps" in settings:  # Trainer's constructor refuses to save a sharded model
            trainer.args.save_strategy = "steps"
        torch.manual_seed(dist.get_rank())
        return outcome(train(trainer, resume))

    with launched(), warnings.catch_warnings():
        warnings.filterwarnings("error", message="The ranks hold different")
        expected = run(make_trainer)
        assert_equal(run(async_trainer, save_steps=1, save_total_limit=2), expected)
        assert [name for name in names(folder) if name.startswith("checkpoint")] == ["checkpoint-3", "checkpoint-4"]
        assert_equal(run(async_trainer, folder / "checkpoint-3"), expected)
        opened = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-4")
        assert_equal(dict(opened.state_dict()), expected[0])


@pytest.mark.parametrize("sharded", [False, True])
def test_two_ranks_with_real_workers_resume_exactly(tmp_path, ranks, sharded):
    if sharded and not hasattr(transformers.PreTrainedModel, "is_distributed_loading_by_transformers"):
        pytest.skip("this Trainer would wrap a sharded model in DDP")
    ranks.run(2, two_ranks, tmp_path, sharded)
