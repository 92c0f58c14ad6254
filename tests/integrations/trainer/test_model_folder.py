"""A checkpoint is the folder that a stock Trainer writes for the model, and holds the weights once."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import qtensor
from qtensor.cli import main
from tests.integrations.trainer.helpers import (
    EXAMPLES,
    assert_equal,
    async_trainer,
    lora,
    make_trainer,
    moe,
    names,
    tiny,
    transformers,
    weights,
)
from tests.tiny_models import family, gpt2, llama

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.usefixtures("disk")


def two_adapters():
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], modules_to_save=["norm"])
    model = peft.get_peft_model(tiny(), config)
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"]))
    return model


def injected():
    model = tiny()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]), "mine")
    return model


def prompt():
    return peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def added_tokens():
    return peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1, 5]))


def int8_base():
    qtensor.quantize_(model := tiny(), qtensor.Int8DynamicConfig())
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


def own_way_to_save():
    class WithoutNorms(transformers.LlamaForCausalLM):
        def save_pretrained(self, folder, state_dict=None, **options):
            kept = {name: value for name, value in self.state_dict().items() if "norm" not in name}
            super().save_pretrained(folder, state_dict=kept, **options)

    (model := tiny()).__class__ = WithoutNorms
    return model


def transposed_experts():
    return family("llama4", num_hidden_layers=1)


def model_files(folder):
    def without_order(config):
        return {key: sorted(value) if key == "target_modules" else value for key, value in config.items()}

    tensors = {path.relative_to(folder): load_file(path) for path in folder.rglob("*.safetensors")}
    configs = {path.relative_to(folder): json.loads(path.read_text()) for path in folder.rglob("*config.json")}
    return tensors, {path: without_order(config) for path, config in configs.items()}


def logits(model):
    return model.eval()(input_ids=EXAMPLES[0]["input_ids"][None]).logits


def stored_in_snapshot(folder):
    """The model's tensors that the snapshot keeps a copy of."""
    infos = dcp.FileSystemReader(folder / "snapshot").read_metadata().storage_data
    return {at.fqn for at, info in infos.items() if at.fqn.startswith("model.") and "distcp" in info.relative_path}


@pytest.mark.parametrize(
    "model", [gpt2, moe, transposed_experts, two_adapters, injected, prompt, added_tokens, int8_base, own_way_to_save]
)
def test_the_models_files_are_those_of_a_stock_checkpoint(tmp_path, model):
    for make, name in ((make_trainer, "stock"), (async_trainer, "ours")):
        make(tmp_path / name, model(), max_steps=1).train()
    ours, stock = (model_files(tmp_path / name / "checkpoint-1") for name in ("ours", "stock"))
    assert_equal(ours[0], stock[0])
    assert ours[1] == stock[1]
    assert bool(stored_in_snapshot(tmp_path / "ours/checkpoint-1")) == (model in (prompt, own_way_to_save))


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.usefixtures("capsys")
def test_from_pretrained_and_the_commands_open_a_checkpoint(tmp_path, is_int8):
    model = moe(tie_word_embeddings=True)
    if is_int8:
        qtensor.quantize_(model, qtensor.Int8DynamicConfig())
    async_trainer(tmp_path, model, max_steps=1).train()
    folder = tmp_path / "checkpoint-1"
    assert_equal(logits(transformers.AutoModelForCausalLM.from_pretrained(folder)), logits(model))
    assert_equal(logits(qtensor.from_pretrained(folder)), logits(model))
    assert not stored_in_snapshot(folder)
    assert not main(["inspect", str(folder)])
    if not is_int8:
        assert not main(["quantize", str(folder), "-o", str(tmp_path / "int8")])


@pytest.mark.parametrize("has_new_tokens", [False, True])
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_the_commands_open_an_adapters_checkpoint(tmp_path, capsys, has_new_tokens):
    def quantize(folder, name, *flags):
        return main(["quantize", str(folder), "-o", str(tmp_path / name), "--smooth", "false", *flags])

    tiny().save_pretrained(base := tmp_path / "base")
    llama(num_hidden_layers=2).save_pretrained(tmp_path / "deeper")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if has_new_tokens:
        model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    async_trainer(tmp_path / "run", model, max_steps=1).train()
    folder = tmp_path / "run/checkpoint-1"
    assert not main(["inspect", str(folder)])
    assert quantize(folder, "ours") and f"--base {base}" in capsys.readouterr().err
    assert quantize(folder, "ours", "--base", str(tmp_path / "deeper")) and "not fit" in capsys.readouterr().err
    assert not quantize(folder, "ours", "--base", str(base))
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert not quantize(tmp_path / "merged", "expected")
    assert_equal(*(load_file(tmp_path / name / "model.safetensors") for name in ("ours", "expected")))
    assert names(tmp_path) == ["base", "deeper", "expected", "merged", "ours", "run"]


def test_peft_opens_a_checkpoint_and_another_base_or_alpha_is_refused(tmp_path):
    async_trainer(tmp_path, model := lora(), max_steps=1).train()
    assert_equal(logits(peft.PeftModel.from_pretrained(tiny(), tmp_path / "checkpoint-1")), logits(model))
    other_base = lora()
    other_base.model.model.norm.weight.data += 1
    for other, message in [(lora(lora_alpha=3), "has lora_alpha=8"), (other_base, "model.norm.weight")]:
        before = weights(trainer := async_trainer(tmp_path, other))
        with pytest.raises(ValueError, match=message):
            trainer.train(resume_from_checkpoint=True)
        assert_equal(weights(trainer), before)


def test_save_only_model_stores_no_state_and_loads_the_best_model(tmp_path):
    settings = {"save_only_model": True, "load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    settings |= {"save_steps": 1, "max_steps": 2, "metric_for_best_model": "score"}
    settings["init"] = {"compute_metrics": lambda _: {"score": 1}}  # no later step is better than the first
    stock, ours = make_trainer(tmp_path / "stock", **settings), async_trainer(tmp_path / "ours", **settings)
    for trainer in (stock, ours):
        torch.manual_seed(0)
        trainer.train()
    assert ours.state.best_global_step == 1
    assert_equal(weights(ours), weights(stock))
    assert b"optim" not in (tmp_path / "ours/checkpoint-1/snapshot/.metadata").read_bytes()


def test_a_subclass_chooses_what_the_models_files_hold_and_still_resumes(tmp_path):
    class HeadOnly(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, {"lm_head.weight": self.model.lm_head.weight.detach()})

    first, second = (async_trainer(tmp_path, kind=HeadOnly, max_steps=3) for _ in range(2))
    first.train()
    assert list(load_file(tmp_path / "checkpoint-2/model.safetensors")) == ["lm_head.weight"]
    second.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert_equal(weights(second), weights(first))


def test_a_plain_trainer_does_not_resume_without_the_optimizers_state(tmp_path):
    async_trainer(tmp_path, max_steps=1).train()
    with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):
        make_trainer(tmp_path).train(resume_from_checkpoint=True)


def test_qtensor_resume_reads_a_trainers_folder(tmp_path):
    async_trainer(tmp_path, trained := tiny(), max_steps=3).train()
    qtensor.resume(tmp_path, model := tiny())
    assert torch.equal(logits(model), logits(trained))
