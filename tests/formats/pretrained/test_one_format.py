"""`save`, `save_pretrained` and the command write one format, whose checksums tie its files to one save."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig

import qtensor
from qtensor import Int8DynamicConfig, Int8Weight
from qtensor.cli import main
from qtensor.cli.inspect import inspect
from tests.formats.helpers import contents, edit_json, read_json, stored
from tests.formats.pretrained.helpers import MODELS, assert_same, int8_names, logits, quantized, saved
from tests.tiny_models import llama

GOLDEN = Path(__file__).parent / "golden"
load = transformers.AutoModelForCausalLM.from_pretrained
READERS = [load, qtensor.from_pretrained]


def int8_llama(**options):
    return quantized(llama(**options), Int8DynamicConfig())


def other_int8_llama():
    """It has the shapes of `int8_llama`, and differs in its config and in every file of weights."""
    model = llama(rms_norm_eps=0.1)
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    return quantized(model, Int8DynamicConfig())


@pytest.mark.parametrize("kind", ["tied", "untied", "marian", "mixtral", "qwen3_vl"])
def test_all_writers_give_the_same_tensors_and_all_readers_the_same_model(kind, tmp_path):
    open_folder = saved(MODELS[kind](), tmp_path / "float")
    model = quantized(open_folder(), Int8DynamicConfig(calibration="random"))
    qtensor.save(model, tmp_path / "save")
    model.save_pretrained(tmp_path / "save_pretrained")
    assert contents(tmp_path / "save").keys() == contents(tmp_path / "save_pretrained").keys()
    assert main(["quantize", str(tmp_path / "float"), "-o", str(tmp_path / "streamed")]) == 0
    assert main(["quantize", str(tmp_path / "float"), "-o", str(tmp_path / "whole"), "--in-memory"]) == 0
    for name in ("save", "save_pretrained", "streamed", "whole"):
        torch.testing.assert_close(stored(tmp_path / name), stored(tmp_path / "save"), rtol=0, atol=0)
        assert (inspect(tmp_path / name).format, inspect(tmp_path / name).format_version) == ("qtensor", 3)
    assert_same(open_folder(tmp_path / "streamed"), model)
    assert_same(qtensor.from_pretrained(tmp_path / "save_pretrained"), model)


WITHOUT_QTENSOR = """
import sys, transformers
for folder, mismatches in zip(sys.argv[1:] * 2, [False, False, True, True]):
    try:
        transformers.AutoModel.from_pretrained(folder, ignore_mismatched_sizes=mismatches)
    except ValueError as error:
        print("import qtensor" in str(error))
assert "qtensor" not in sys.modules
"""


def test_without_qtensor_a_folder_is_refused_even_if_mismatches_are_ignored(tmp_path):
    qtensor.save(quantized(MODELS["qwen3_vl"](), Int8DynamicConfig()), tmp_path, max_part_size=50_000)
    command = [sys.executable, "-c", WITHOUT_QTENSOR, GOLDEN / "v3", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 4, done.stderr


@pytest.mark.parametrize("size", ["50GB", "60KB"])
def test_a_save_that_stops_at_any_rename_is_refused_or_gives_one_whole_model(size, tmp_path, monkeypatch):
    old, new = int8_llama(), other_int8_llama()
    old.save_pretrained(tmp_path / "old", max_shard_size="60KB")
    outcomes = []
    for stop in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(stop))
        renames = itertools.count()

        def rename(source, target, stop=stop, renames=renames):
            if next(renames) == stop:
                raise KeyboardInterrupt
            shutil.move(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", rename)
            patch.setattr(Path, "replace", rename)
            try:
                new.save_pretrained(folder, max_shard_size=size)
                break
            except KeyboardInterrupt:
                pass
        for reader in (*READERS, inspect):
            try:
                result = reader(folder)
            except (OSError, ValueError):
                outcomes.append("refused")
            else:
                outcomes.append("old")
                assert stop == 0 and (reader is inspect or torch.equal(logits(result), logits(old)))
    assert set(outcomes) == {"old", "refused"}
    assert_same(load(folder), new)
    new.save_pretrained(tmp_path / "new", max_shard_size=size)
    assert contents(folder) == contents(tmp_path / "new")


@pytest.mark.parametrize("reader", [*READERS, inspect])
@pytest.mark.parametrize("pattern", ["config.json", "model-00002-*"])
def test_a_file_from_another_save_is_refused(pattern, reader, tmp_path):
    int8_llama().save_pretrained(tmp_path / "a", max_shard_size="60KB")
    other_int8_llama().save_pretrained(tmp_path / "b", max_shard_size="60KB")
    [path] = (tmp_path / "b").glob(pattern)
    shutil.copy(path, tmp_path / "a")
    with pytest.raises(ValueError, match="does not match its checksum"):
        reader(tmp_path / "a")


@pytest.mark.parametrize("reader", [*READERS, inspect])
def test_a_single_file_left_beside_the_parts_is_refused(reader, tmp_path):
    int8_llama().save_pretrained(tmp_path / "a", max_shard_size="60KB")
    other_int8_llama().save_pretrained(tmp_path / "b")
    shutil.copy(tmp_path / "b" / "model.safetensors", tmp_path / "a")
    with pytest.raises(ValueError, match="mixes two saves"):
        reader(tmp_path / "a")


def test_save_pretrained_keeps_other_files_and_takes_no_second_variant(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "model.safetensors-00001-of-00001.safetensors").touch()  # no variant, but Qwen3.5's name for a part
    model = int8_llama()
    model.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
    with pytest.raises(ValueError, match="another variant"):
        model.save_pretrained(tmp_path, variant="int8")


@pytest.mark.parametrize("save", [qtensor.save, lambda model, folder: model.save_pretrained(folder)])
@pytest.mark.parametrize("origin", ["the model", "AutoConfig", "qtensor"])
def test_a_config_that_is_saved_again_keeps_the_checksums_and_the_guard(origin, save, tmp_path):
    model = int8_llama()
    save(model, tmp_path)
    guard = read_json(tmp_path / "config.json")["transformers_weights"]
    config = {
        "the model": model.config,
        "AutoConfig": transformers.AutoConfig.from_pretrained(tmp_path),
        "qtensor": qtensor.from_pretrained(tmp_path).config,
    }[origin]
    config.max_position_embeddings = 777
    config.save_pretrained(tmp_path)
    model.generation_config.save_pretrained(tmp_path)
    for reader in READERS:
        again = reader(tmp_path)
        assert_same(again, model)
        assert again.config.max_position_embeddings == 777
    assert inspect(tmp_path).verified == ["checksums", "scales"]
    assert read_json(tmp_path / "config.json")["transformers_weights"] == guard


def test_a_float_model_replaces_an_int8_one_in_its_folder(tmp_path):
    int8_llama().save_pretrained(tmp_path)
    llama().save_pretrained(tmp_path, is_main_process=False)
    assert inspect(tmp_path).format == "qtensor"
    llama().save_pretrained(tmp_path)
    assert inspect(tmp_path).format == "float"
    assert torch.equal(logits(load(tmp_path)), logits(llama()))


def test_generation_settings_may_be_edited_after_save_pretrained(tmp_path):
    int8_llama().save_pretrained(tmp_path / "int8")
    edit_json(tmp_path / "int8" / "generation_config.json", lambda settings: settings.update(max_new_tokens=7))
    assert qtensor.from_pretrained(tmp_path / "int8").generation_config.max_new_tokens == 7
    assert main(["export", str(tmp_path / "int8"), "-o", str(tmp_path / "export")]) == 0
    assert read_json(tmp_path / "export" / "generation_config.json")["max_new_tokens"] == 7


def test_a_subclass_that_overrides_save_pretrained_writes_the_same_folder(tmp_path):
    class Noting(transformers.LlamaForCausalLM):
        def save_pretrained(self, save_directory, **options):
            super().save_pretrained(save_directory=save_directory, **options)
            self.config.note = "mine"
            self.config.save_pretrained(save_directory)

    model = quantized(Noting(llama().config).eval(), Int8DynamicConfig())
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert_same(load(tmp_path), model)
    assert load(tmp_path).config.note == "mine" and inspect(tmp_path).format_version == 3


@pytest.mark.parametrize("path", ["/", "../pooling", "a/..", "link"])
def test_a_module_outside_the_folder_is_refused(path, tmp_path, capsys):
    llama().save_pretrained(tmp_path / "float")
    (tmp_path / "pooling").mkdir()
    (tmp_path / "float" / "link").symlink_to(tmp_path / "pooling")
    (tmp_path / "float" / "modules.json").write_text(json.dumps([{"path": ""}, {"path": path}]))
    assert main(["quantize", str(tmp_path / "float"), "-o", str(tmp_path / "int8")]) == 1
    assert "is not a subfolder" in capsys.readouterr().err


def test_a_float_model_from_save_is_an_ordinary_one_to_transformers(tmp_path):
    qtensor.save(llama(), tmp_path)
    model = load(tmp_path)
    assert torch.equal(logits(model), logits(llama()))
    assert model.half().dtype == torch.float16


def test_a_tie_that_the_config_lacks_is_kept(tmp_path):
    model = int8_llama()
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    qtensor.save(model, tmp_path)
    assert_same(load(tmp_path), model)
    first, second = qtensor.from_pretrained(tmp_path).model.layers
    assert first.mlp.up_proj.weight is second.mlp.up_proj.weight


def test_a_model_with_adapters_is_saved_whole_and_transformers_does_not_open_it(tmp_path):
    model, target = int8_llama(), llama()
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    target.add_adapter(LoraConfig(target_modules=["q_proj"]))
    qtensor.save(model, tmp_path)
    qtensor.load(target, tmp_path)
    assert_same(target, model)
    with pytest.raises(OSError, match="no file named"):
        load(tmp_path)


def test_a_model_built_from_the_folders_config_passes_none_of_our_entries_on(tmp_path):
    qtensor.save(int8_llama(), tmp_path / "int8")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path / "int8"))
    qtensor.load(model, tmp_path / "int8")
    qtensor.export(model, tmp_path / "export")
    assert "transformers_weights" not in read_json(tmp_path / "export" / "config.json")
    type(model)(model.config).save_pretrained(tmp_path / "float")
    assert not read_json(tmp_path / "float" / "config.json").keys() & {"transformers_weights", "quantization_config"}


def test_a_model_that_quantize_changed_can_be_dequantized():
    model = int8_llama()
    expected = model.model.layers[0].mlp.up_proj.weight.dequantize()
    assert int8_names(model.dequantize()) == []
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, expected)


def test_push_to_hub_uploads_the_saved_files(tmp_path, monkeypatch):
    calls = {}

    class Hub:
        def __init__(self, token):
            calls["token"] = token

        def create_repo(self, name, **_):
            return type("Repository", (), {"repo_id": f"someone/{name}"})

        def upload_folder(self, **options):
            calls.update(options)

    monkeypatch.setattr("huggingface_hub.HfApi", Hub)
    int8_llama().save_pretrained(tmp_path / "int8", push_to_hub=True, token="t", commit_message="Add")
    assert (calls["repo_id"], calls["token"], calls["commit_message"]) == ("someone/int8", "t", "Add")
    assert set(calls["allow_patterns"]) == set(contents(tmp_path / "int8"))


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_released_pickle_of_the_config_and_the_quantizer_loads(weights_only):
    saved = torch.load(GOLDEN / "quantizer-v1.pt", weights_only=weights_only)
    assert saved["config"] == saved["quantizer"].quantization_config == qtensor.QTensorConfig()
    assert saved["quantizer"].pre_quantized


@pytest.mark.parametrize("options", [[], ["--in-memory"]])
def test_a_sentence_transformers_folder_opens_as_its_source_did(options, tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.models")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(tmp_path / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    parts = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(32, "cls"), modules.Dense(32, 5)]
    source = sentence_transformers.SentenceTransformer(modules=parts, device="cpu")
    source.save(str(tmp_path / "float"), create_model_card=False)

    assert main(["quantize", str(tmp_path / "float"), "-o", str(tmp_path / "int8"), *options]) == 0
    result = sentence_transformers.SentenceTransformer(str(tmp_path / "int8"), device="cpu")
    assert isinstance(result[0].auto_model.encoder.layer[0].output.dense.weight, Int8Weight)
    qtensor.quantize_(source[0].auto_model, Int8DynamicConfig(calibration="random"))
    texts = ["a b c", "c a"]
    assert (result.encode(texts) == source.encode(texts)).all()
    result.save(str(tmp_path / "again"), create_model_card=False)
    again = sentence_transformers.SentenceTransformer(str(tmp_path / "again"), device="cpu")
    assert (again.encode(texts) == source.encode(texts)).all()
