"""What `save_pretrained` writes, and who reads it."""

import copy
import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, QTensorConfig
from qtensor.cli.inspect import inspect
from tests.formats.pretrained.helpers import IDS, MODELS, assert_same, int8_names, logits, quantized, saved
from tests.tiny_models import llama, relative_error, tokens

GOLDEN = Path(__file__).parent / "golden" / "v1"
load = transformers.AutoModelForCausalLM.from_pretrained

CHILD = """
import sys
{first}
import torch, transformers
def load(**options):
    return transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)
for options in ({{}}, {{"device_map": "cpu", "dtype": torch.bfloat16}}) * ("qtensor" not in sys.modules):
    try:
        load(**options)
    except RuntimeError:
        print("refused")
import qtensor
print(type(load().model.layers[0].mlp.experts.down_proj).__name__)
"""


@pytest.mark.parametrize(("first", "refusals"), [("", 2), ("import qtensor", 0)])
def test_a_new_process_loads_a_folder_after_import_qtensor_and_fails_before(first, refusals):
    done = subprocess.run([sys.executable, "-c", CHILD.format(first=first), GOLDEN], capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * refusals + ["Int8Weight"], done.stderr


@pytest.mark.parametrize("reader", [load, qtensor.from_pretrained])
@pytest.mark.parametrize("version", ["v1", "v3"])
def test_the_golden_folder_loads(version, reader):
    model = reader(GOLDEN.with_name(version))
    query, experts = model.model.layers[0].self_attn.q_proj.weight, model.model.layers[0].mlp.experts.down_proj
    assert torch.equal(query.dequantize(), (torch.arange(64.0).view(8, 8) - 32) * 0.25 * 2)
    assert (query.input_scale.item(), query.zero_point.item()) == (0.125, -3)
    assert torch.equal(experts.codes, torch.arange(64, dtype=torch.int8).view(2, 8, 4)) and experts.rotation == 2
    assert experts.scale.tolist() == [[0.5] * 8] * 2 and not experts.is_static
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.codes.eq(7).all()
    assert model.model.norm.weight.tolist() == list(range(8))


@pytest.mark.parametrize("kind", ["tied", "mixtral"])
def test_a_model_from_plain_quantize_is_saved_inspected_and_exported(kind, tmp_path):
    model = quantized(MODELS[kind](), Int8DynamicConfig())
    qtensor.export(model, tmp_path / "direct")
    pickle.loads(pickle.dumps(copy.deepcopy(model))).save_pretrained(tmp_path / "int8")
    assert_same(again := load(tmp_path / "int8"), model)
    assert inspect(tmp_path / "int8").int8_layers == {"dynamic": len(int8_names(model))}
    qtensor.export(again, tmp_path / "export")
    qtensor.save(again, tmp_path / "native")
    qtensor.from_pretrained(tmp_path / "native").save_pretrained(tmp_path / "int8")  # over the files that `again` maps
    assert_same(again, model)
    assert_same(load(tmp_path / "int8"), model)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("direct", "export")}) == 1


def test_another_class_or_dtype_loads_the_same_codes(tmp_path):
    (model := quantized(llama(), Int8StaticConfig(tokens(1)))).save_pretrained(tmp_path / "lm")
    model.model.save_pretrained(tmp_path / "body")
    codes = model.model.layers[1].mlp.up_proj.weight.codes
    for folder, auto in (("lm", transformers.AutoModel), ("body", transformers.AutoModelForSequenceClassification)):
        other = auto.from_pretrained(tmp_path / folder, dtype=torch.bfloat16, pad_token_id=0)
        assert torch.equal(other.base_model.layers[1].mlp.up_proj.weight.codes, codes)
        assert other(IDS)[0].dtype == torch.bfloat16 and len(int8_names(other)) == 14
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        load(tmp_path / "lm", intermediate_size=64)


def test_a_given_state_dict_is_the_one_that_is_saved(tmp_path):
    model, other = (quantized(llama(), Int8StaticConfig(tokens(1, seed=seed))) for seed in (0, 5))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert_same(load(tmp_path), other)


def test_dequantize_gives_an_ordinary_model(tmp_path):
    config = QTensorConfig(Int8DynamicConfig(quantize_head=True))
    model = saved(MODELS["mixtral"](), tmp_path / "float")(quantization_config=config)
    values = {name: model.get_parameter(name).dequantize() for name in int8_names(model)}
    model.dequantize().save_pretrained(tmp_path / "plain")
    again = load(tmp_path / "plain")
    assert not hasattr(again.config, "quantization_config") and int8_names(again) == []
    assert all(torch.equal(again.get_parameter(name), value) for name, value in values.items())


def test_a_flipped_bit_is_caught_or_changes_nothing(tmp_path):
    (model := load(GOLDEN)).save_pretrained(tmp_path)
    path, ids, generator = tmp_path / "model.safetensors", torch.arange(4)[None], random.Random(0)
    intact, expected = path.read_bytes(), model(ids).logits
    for _ in range(40):
        damaged = bytearray(intact)
        damaged[generator.randrange(len(intact))] ^= 1 << generator.randrange(8)
        path.unlink()
        path.write_bytes(damaged)
        try:
            assert torch.equal(load(tmp_path)(ids).logits, expected)
        except ValueError as error:
            assert str(tmp_path) in str(error)


@pytest.mark.parametrize("reader", [load, qtensor.from_pretrained, inspect])
def test_a_later_version_is_refused(reader, tmp_path):
    load(GOLDEN).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"version 4.*Upgrade qtensor"):
        reader(tmp_path)


def save_sharded_model(folder):
    model = fully_shard(load(GOLDEN))
    with pytest.raises(ValueError, match="sharded over ranks"):
        model.save_pretrained(folder)
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    model.save_pretrained(folder, state_dict=state)


def test_a_sharded_model_is_saved_from_its_full_state_dict(ranks, tmp_path):
    ranks.run(2, save_sharded_model, tmp_path)
    ids = torch.arange(4)[None]
    assert torch.equal(load(tmp_path)(ids).logits, load(GOLDEN)(ids).logits)


def test_a_pipeline_quantizes_saves_and_loads(tmp_path):
    from tokenizers import Tokenizer, models

    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    (tokenizer := transformers.PreTrainedTokenizerFast(tokenizer_object=letters)).save_pretrained(tmp_path / "float")
    expected = quantized(saved(llama(), tmp_path / "float")(), Int8DynamicConfig())
    options = {"max_new_tokens": 4, "do_sample": False}
    ids = expected.generate(torch.tensor([list(b"abc")]), **options)[0].tolist()
    first = transformers.pipeline(
        "text-generation", str(tmp_path / "float"), model_kwargs={"quantization_config": QTensorConfig()}
    )
    first.model.save_pretrained(tmp_path / "int8")
    tokenizer.save_pretrained(tmp_path / "int8")
    for each in (first, transformers.pipeline("text-generation", str(tmp_path / "int8"), device_map="auto")):
        assert_same(each.model, expected)
        assert each("abc", return_tensors=True, **options)[0]["generated_token_ids"] == ids


@pytest.mark.parametrize("trains", ["adapter", "floats"])
def test_trainer_resumes_exactly_and_its_checkpoint_loads(trains, tmp_path):
    load_float = saved(MODELS["mixtral"](), tmp_path / "float")
    quantized(load_float(), Int8DynamicConfig()).save_pretrained(tmp_path / "int8")

    def train(folder, **options):
        torch.manual_seed(0)
        model = load_float(quantization_config=QTensorConfig()) if options else load(tmp_path / "int8")
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"])) if trains == "adapter" else model
        arguments = transformers.TrainingArguments(
            str(folder), max_steps=2, save_steps=1, learning_rate=1e-2, per_device_train_batch_size=2, use_cpu=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in IDS])
        trainer.train(**options)
        return model.eval()

    expected = train(tmp_path / "run")
    assert not torch.equal(logits(expected), logits(load(tmp_path / "int8")))
    assert_same(train(tmp_path / "resumed", resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1")), expected)
    last = tmp_path / "run" / "checkpoint-2"
    assert torch.equal(logits(load(last)), logits(expected))  # an adapter's folder names its int8 base
    if trains == "adapter":
        PeftModel.from_pretrained(load(tmp_path / "int8"), last).merge_and_unload().save_pretrained(tmp_path / "merged")
        merged = load(tmp_path / "merged")
        assert isinstance(merged.model.layers[0].self_attn.q_proj.weight, Int8Weight)
        assert relative_error(logits(merged), logits(expected)) < 0.1


def test_an_adapter_that_transformers_added_is_saved_alone(tmp_path):
    model = saved(llama(), tmp_path / "float")(quantization_config=QTensorConfig())
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    assert_same(load(tmp_path / "adapter", quantization_config=QTensorConfig()), model)
