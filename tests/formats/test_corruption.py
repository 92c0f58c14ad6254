"""Loading, inspecting and sharding a corrupt checkpoint each report the cause in one line."""

import os
import shutil

import pytest
import torch

import qtensor
from qtensor.cli import main
from qtensor.formats.vllm_shards.writer import shard
from tests.formats.helpers import edit_json, edit_manifest, edit_tensors, logits, quantized
from tests.tiny_models import llama

LAYER, INDEX = "model.layers.0.mlp.up_proj", "model.safetensors.index.json"


def first_part(folder):
    return min(folder.glob("*.safetensors"))


def truncate(folder):
    os.truncate(first_part(folder), first_part(folder).stat().st_size - 1)


def flip_a_bit(folder):
    content = bytearray(first_part(folder).read_bytes())
    content[-9] ^= 1
    first_part(folder).write_bytes(content)


def remove_part(folder):
    first_part(folder).unlink()


def link_part_to_outside(folder):
    part = first_part(folder)
    part.symlink_to(part.rename(folder.parent / "outside"))


def make_part_a_pipe(folder):
    (part := first_part(folder)).unlink()
    os.mkfifo(part)


def point_index_at(name):
    def damage(folder):
        outside = shutil.copy(first_part(folder), folder.parent / "outside")
        edit_json(folder / INDEX, lambda index: index["weight_map"].update(extra=name or str(outside)))

    return damage


def change_tensor(name, change):
    key = f"{LAYER}.{name}"
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({key: change(tensors[key]).contiguous()}))


def remove_tensor(name):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(f"{LAYER}.{name}"))


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def change_json(name, **fields):
    return lambda folder: edit_json(folder / name, lambda content: content.update(fields))


def change_settings(**fields):
    return lambda folder: edit_json(folder / "config.json", lambda config: config["quantization_config"].update(fields))


def change_manifest(**fields):
    return lambda folder: edit_manifest(folder / NATIVE, lambda content: content.update(fields))


CT, NATIVE = "compressed-tensors", "qtensor_state.json"
DAMAGE = [
    (CT, truncate, "model.safetensors is cut short"),
    (CT, remove_part, "has neither model.safetensors nor"),
    (CT, link_part_to_outside, "'model.safetensors' points out of"),
    (CT, make_part_a_pipe, "model.safetensors is not a regular file"),
    (CT, change_tensor("weight", torch.t), "is int8 [96, 160], and must be int8 [160, 96]"),
    (CT, change_tensor("weight", torch.Tensor.float), "must be an int8 matrix"),
    (CT, change_tensor("weight_scale", torch.flatten), "is float32 [160], and must be"),
    (CT, change_tensor("weight_scale", torch.zeros_like), "has a scale that is zero"),
    (CT, change_tensor("input_scale", lambda scale: scale * torch.nan), f"{LAYER}.input_scale in"),
    (CT, remove_tensor("input_scale"), f"has no tensor {LAYER}.input_scale"),
    (CT, remove_tensor("input_zero_point"), f"has no tensor {LAYER}.input_zero_point"),
    (CT, write("config.json", '{"a": 1'), "config.json is cut short"),
    (CT, write("config.json", "[]"), "config.json does not hold a JSON object"),
    (CT, write("config.json", "[" * 100_000), "config.json is nested over the limit"),
    (CT, write("config.json", '{"a":' * 70 + "1" + "}" * 70), "config.json is nested over the limit"),
    (CT, lambda folder: os.truncate(folder / "config.json", 2**31), "config.json is over the limit of 64 MiB"),
    (CT, change_json("config.json", hidden_size="96"), "hidden_size='96'"),
    (CT, change_json("config.json", num_hidden_layers=10**12), "has no tensor model.layers.2"),
    ("indexed", remove_part, ".safetensors is missing"),
    ("indexed", point_index_at("../outside"), "'../outside' points out of"),
    ("indexed", point_index_at(None), "outside' points out of"),
    ("indexed", change_json(INDEX, weight_map=[1]), f"{INDEX} is damaged"),
    ("ascend", change_tensor("deq_scale", torch.zeros_like), "has a scale that is zero"),
    ("ascend", change_tensor("quant_bias", torch.Tensor.float), "must be int32 [160]"),
    ("ascend", change_tensor("input_offset", lambda offset: offset + 0.5), "must be an integer"),
    ("qtensor", truncate, "bytes, and was written with"),
    ("qtensor", flip_a_bit, "model.safetensors does not match its checksum"),
    ("qtensor", write("qtensor_buffers.safetensors", ""), "qtensor_buffers.safetensors has 0 bytes"),
    ("qtensor", change_settings(version=1), "config.json is damaged: it does not match its checksum"),
    ("qtensor", change_settings(version=4), "format version 4"),
    ("tree", truncate, "bytes, and was written with"),
    ("tree", change_json("config.json", rms_norm_eps=1), "config.json does not match its checksum"),
    ("tree", flip_a_bit, "qtensor_state.safetensors does not match its checksum"),
    ("tree", change_manifest(version=4), "format version 4"),
    ("tree", change_json(NATIVE, version=1), f"{NATIVE} is damaged: it does not match its checksum"),
    ("qtensor", change_json("config.json", rms_norm_eps=1), "config.json does not match its checksum"),
    ("qtensor", write("generation_config.json", "{}"), "generation_config.json does not match its checksum"),
    ("tree", change_manifest(state={"dict": {"a": {"pickle": 1}}}), f"{NATIVE} is damaged"),
    ("tree", change_manifest(files={"../outside": {}}), "points out of"),
    ("parts", remove_part, ".safetensors is missing"),
]


@pytest.mark.parametrize(("name", "damage", "message"), DAMAGE, ids=[f"{name}: {text}" for name, _, text in DAMAGE])
def test_corruption_is_reported_in_one_line(name, damage, message, copy_of, tmp_path, capsys):
    damage(folder := copy_of(name))
    with pytest.raises((ValueError, FileNotFoundError)) as error:
        qtensor.from_pretrained(folder)
    assert message in str(error.value)
    commands = [["inspect"], ["shard", "--tensor-parallel-size=2", f"--output={tmp_path / 'out'}"]]
    for command in commands[:1] if name in ("qtensor", "tree", "parts") else commands:
        capsys.readouterr()
        assert main([*command, str(folder)]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
    assert not (tmp_path / "out").exists()


def test_zero_scale_that_was_saved_is_refused_and_the_model_kept(tmp_path, monkeypatch):
    broken, model = quantized(), llama()
    broken.get_submodule(LAYER).weight.scale[3] = 0
    with pytest.raises(ValueError, match=f"{LAYER}.weight has a scale that is zero"):
        qtensor.save(broken, tmp_path)
    monkeypatch.setattr("qtensor.formats.pretrained.writer.check_scales", lambda *_: None)
    qtensor.save(broken, tmp_path)
    with pytest.raises(ValueError, match=f"{LAYER}.weight in .* has a scale that is zero"):
        qtensor.load(model, tmp_path)
    assert torch.equal(logits(model), logits(llama()))


def test_code_in_the_folder_is_not_run(copy_of):
    folder = copy_of("qtensor")
    (folder / "custom.py").write_text("raise SystemExit")
    change_json("config.json", architectures=["Custom"], auto_map={"AutoConfig": "custom.Config"})(folder)
    with pytest.raises(ValueError, match=r"\['Custom'\], which transformers does not have"):
        qtensor.from_pretrained(folder, verify_config=False)


def test_side_file_that_links_out_of_the_folder_is_not_copied(copy_of, tmp_path):
    folder = copy_of(CT)
    (tmp_path / "private").write_text("mine")
    (folder / "README.md").symlink_to(tmp_path / "private")
    with pytest.raises(ValueError, match=r"'README\.md' points out of"):
        shard(folder, tmp_path / "out", 2)


def test_links_of_the_hugging_face_cache_are_followed(originals, tmp_path):
    repository = tmp_path / "models--someone--model"
    blobs, snapshot = shutil.copytree(originals / "indexed", repository / "blobs"), repository / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert torch.equal(*(logits(qtensor.from_pretrained(folder)) for folder in (snapshot, originals / CT)))
    shard(snapshot, tmp_path / "out", 2)
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())


def test_single_file_beside_indexed_parts_is_refused_rather_than_ignored(copy_of, originals):
    folder = copy_of("indexed")
    shutil.copy(originals / "compressed-tensors" / "model.safetensors", folder)
    with pytest.raises(ValueError, match="two sets of weights"):
        qtensor.from_pretrained(folder)
