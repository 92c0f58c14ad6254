"""A flipped bit in any of our own formats is caught, or changes nothing that is loaded."""

import pickle
import random
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import qtensor
from qtensor.attention.scale_files import load_scales, write_scales
from qtensor.cli.inspect import inspect
from qtensor.formats.vllm_shards.writer import shard
from tests.checkpoint.helpers import assert_same, build, save_in_process, stock_state, train, values_in
from tests.formats.helpers import edit_json, flip_bit, quantized, read_json
from tests.tiny_models import activations, llama, mlp

GOLDEN = Path(__file__).parent / "golden" / "v2"
EXPORT = Path(__file__).parent / "formats" / "golden" / "ascend"


def native(folder):
    qtensor.save(qtensor.from_pretrained(EXPORT), folder, max_part_size=3000)

    def load():
        model = qtensor.from_pretrained(folder)
        configs = {"config": model.config.to_dict(), "generation": model.generation_config.to_dict()}
        return {"weights": model.state_dict()} | configs

    return load


def optimizer(folder):
    train(*(run := build()), [0])
    qtensor.save(run[1], folder)

    def load():
        qtensor.load(run[1], folder)
        return run[1].state_dict()

    return load


def asynchronous(folder):
    train(*(run := build()), [0])
    save_in_process(qtensor.fuse_(*run), folder / "1")

    def load():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Passing over")
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            latest = qtensor.latest_checkpoint(folder)
            dcp.load(state := stock_state(*run), checkpoint_id=latest)
        return state

    return load


def shards(folder):
    shard(EXPORT, folder, 2)

    def load():
        inspect(folder)  # which alone reads the engine's JSON files
        configs = {path.name: read_json(path) for path in folder.glob("*.json") if "generation" not in path.name}
        return {str(rank): qtensor.load_shard(folder, rank, 2) for rank in range(2)} | configs

    return load


def measured(folder):
    qtensor.calibrate(mlp(), qtensor.Int8StaticConfig(activations())).save(path := folder / "scales.safetensors")
    return lambda: {name: vars(scales) for name, scales in qtensor.Int8MeasuredConfig.load(path)._layers.items()}


def attention(folder, name="scales.safetensors"):
    write_scales(folder / name, {layer: torch.rand(2, 4) + 1 for layer in range(2)})
    return lambda: load_scales(folder / name)


def attention_archive(folder):
    return attention(folder, "scales.pt")


def is_caught(load, expected, path, bit):
    flip_bit(path, bit)
    try:
        found = values_in(load())
    except (ValueError, FileNotFoundError, UserWarning) as error:
        assert str(path.parent) in str(error)
        return True
    finally:
        flip_bit(path, bit)
    assert_same(found, expected)
    return False


@pytest.mark.parametrize("write", [native, optimizer, asynchronous, shards, measured, attention, attention_archive])
def test_100_flips_are_each_caught_or_harmless(write, tmp_path):
    load, rng = write(tmp_path), random.Random(0)
    expected, paths = values_in(load()), sorted(filter(Path.is_file, tmp_path.rglob("*")))
    flips = [(path, rng.randrange(8 * path.stat().st_size)) for path in rng.choices(paths, k=100)]
    assert sum(is_caught(load, expected, *flip) for flip in flips) > 30


@pytest.mark.parametrize(
    ("write", "name", "fields"),
    [
        (optimizer, "qtensor_state.json", [b'"version": 3', b'"checksum"']),
        (measured, "scales.safetensors", [b'version\\": 2', b"checksum", b"tensors"]),
        (attention, "scales.safetensors", [b'qtensor.attention_scales":"2', b"qtensor.checksum", b"__metadata__"]),
    ],
)
def test_a_flip_in_the_version_or_the_checksums_key_does_not_hide_a_second_flip(write, name, fields, tmp_path):
    load, path = write(tmp_path), tmp_path / name
    expected, content = values_in(load()), path.read_bytes()
    flip_bit(path, 8 * (content.index(b"0.01") + 3 if name.endswith("json") else len(content) - 4))
    for field in fields:
        for bit in range(8 * content.index(field), 8 * (content.index(field) + len(field))):
            assert is_caught(load, expected, path, bit)


def test_a_pickled_config_is_verified_too():
    config = qtensor.calibrate(mlp(), qtensor.Int8StaticConfig(activations()))
    with pytest.raises(ValueError, match="does not match its checksum"):
        pickle.loads(pickle.dumps(config).replace(b'"rotation": 1', b'"rotation": 2'))


def test_a_config_may_be_reformatted_or_edited_on_purpose_and_files_may_be_added(tmp_path):
    qtensor.save(quantized(llama(num_hidden_layers=1)), tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    edit_json(tmp_path / "config.json", lambda config: None)
    assert qtensor.from_pretrained(tmp_path).config.use_cache
    edit_json(tmp_path / "config.json", lambda config: config.update(use_cache=False))
    with pytest.raises(ValueError, match="verify_config=False"):
        qtensor.from_pretrained(tmp_path)
    qtensor.load(llama(num_hidden_layers=1), tmp_path)
    qtensor.save(qtensor.from_pretrained(tmp_path, verify_config=False), tmp_path, overwrite=True)
    assert not qtensor.from_pretrained(tmp_path).config.use_cache


def test_scale_files_of_version_2_load():
    assert load_scales(GOLDEN / "attention.safetensors")["layer_3"].tolist() == [[0.5, 2]]
    scales = qtensor.Int8MeasuredConfig.load(GOLDEN / "measured.safetensors").fqn_to_config["0"]
    assert (scales.smoothing.tolist(), scales.input_scale, scales.zero_point) == ([1, 2, 4, 8], 0.25, -3)
