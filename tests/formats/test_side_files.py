"""Every file of a source is converted, copied, or left out by name."""

import json
import shutil

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

import qtensor
from qtensor.cli import main
from qtensor.formats.hub import locate
from tests.formats.helpers import contents, edit_json, logits, stored, task
from tests.tiny_models import llama, relative_error

COPIED = ["LICENSE", "sparse_linear.pt", "model_head.pkl", "codec/config.json", "codec/pytorch_model.bin"]
COPIED += ["speaker.onnx", "codec/vocoder.onnx"]
LEFT_OUT = ["pytorch_model.bin", "model.fp16.safetensors", "model.gguf", "optimizer.pt", ".env", "onnx/model.onnx"]
LEFT_OUT += ["snapshot/__0_0.distcp", "qtensor_trainer.json"]
DRAFT = {"mtp.fc.weight": torch.ones(2, 2)}


def quantize(source, output, *flags):
    assert main(["quantize", str(source), "-o", str(output), *flags]) == 0


@pytest.fixture
def source(tmp_path):
    llama(num_hidden_layers=1).save_pretrained(folder := tmp_path / "source", max_shard_size="100kB")
    for name in COPIED + LEFT_OUT:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps({"model_type": name}))
    save_file(DRAFT, folder / "mtp.safetensors")
    return folder


def test_other_models_are_copied_and_other_copies_of_this_one_are_named(source, tmp_path, capsys):
    (model := llama(num_hidden_layers=1)).save_pretrained(source / "reward")
    qtensor.save(model, source / "earlier")
    (source / "voices.safetensors.index.json").write_text('{"weight_map": {"voice": "voices.safetensors"}}')
    shutil.copy(source / "reward/model.safetensors", source / "ema.safetensors")
    save_file({"voice": torch.ones(2)}, source / "voices.safetensors")
    quantize(source, tmp_path / "out", "--smooth=false", "--format=compressed-tensors")
    before, after = contents(source), contents(tmp_path / "out")
    others = [name for name in before if name.startswith(("voices.", "reward/"))]
    assert all(after.pop(name) == before[name] for name in COPIED + others)
    assert relative_error(logits(qtensor.from_pretrained(tmp_path / "out")), logits(model)) < 0.1
    assert set(json.loads(after.pop("model.safetensors.index.json"))["weight_map"].values()) == {"model.safetensors"}
    assert after.keys() == {"config.json", "generation_config.json", "model.safetensors"}
    assert torch.equal(stored(tmp_path / "out")["mtp.fc.weight"], DRAFT["mtp.fc.weight"])  # though no index listed it
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Left out")]
    named = {"earlier", "ema.safetensors", *(name.partition("/")[0] for name in LEFT_OUT)}
    assert set(line.partition(": ")[2].split(", ")) == named


def test_export_copies_the_files_of_a_source_that_has_other_weights(source, tmp_path):
    qtensor.quantize_(model := qtensor.from_pretrained(source), qtensor.Int8DynamicConfig(rotate=False))
    with pytest.warns(UserWarning, match=r"copied codec/pytorch_model\.bin, .*sparse_linear\.pt"):
        qtensor.export(model, tmp_path / "out")
    before, after = contents(source), contents(tmp_path / "out")
    assert all(after[name] == before[name] for name in COPIED) and after.keys().isdisjoint(LEFT_OUT)


def test_linked_folder_is_refused_rather_than_skipped(source, tmp_path, capsys):
    (source / "voices").symlink_to(source / "codec")
    assert main(["quantize", str(source), "-o", str(tmp_path / "out")]) == 1
    assert "voices is a link to a folder" in capsys.readouterr().err


def test_hub_name_brings_what_the_index_names_and_what_a_command_copies(source, tmp_path, monkeypatch):
    index = source / "model.safetensors.index.json"
    edit_json(index, lambda content: content["weight_map"].update(dict.fromkeys(DRAFT, "mtp.safetensors")))

    def download(name, **patterns):
        for file in filter_repo_objects(contents(source), **patterns):
            (tmp_path / "cache" / file).parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(source / file, tmp_path / "cache" / file)
        return tmp_path / "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert torch.equal(logits(qtensor.from_pretrained("someone/model")), logits(llama(num_hidden_layers=1)))
    assert not (tmp_path / "cache" / "sparse_linear.pt").exists()
    shutil.rmtree(tmp_path / "cache")
    assert contents(locate("someone/model")).keys() == contents(source).keys() - set(LEFT_OUT)


def test_sentence_transformers_opens_an_export_as_it_did_the_source(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    task("bert", "").save_pretrained(tmp_path / "bert")
    tokenizer = Tokenizer(models.WordLevel({"pad": 0, "one": 1, "two": 2}, "pad"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="pad").save_pretrained(tmp_path / "bert")
    original = library.SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    original.append(library.sentence_transformer.modules.Dense(32, 8))
    original.save(str(tmp_path / "source"), create_model_card=False)
    quantize(tmp_path / "source", tmp_path / "out", "--format=compressed-tensors")
    written = library.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    actual, expected = (each.encode(["one", "two"], convert_to_tensor=True) for each in (written, original))
    assert actual.shape == (2, 8) and 0 < relative_error(actual, expected) < 0.02
