import re
import shutil
from types import SimpleNamespace

import pytest

from qtensor.cli import main, resources
from qtensor.streaming.streamed_model import StreamedModel
from tests.tiny_models import llama

BLOCK_BYTES = 4 * sum(weight.numel() for weight in llama().model.layers[0].parameters())


@pytest.fixture
def refusal(model_folder, flags, capsys, monkeypatch, tmp_path):
    """Run the command, which must fail before it reads a weight, and return the kilobytes that it asks for."""

    def run(*options):
        monkeypatch.setattr(StreamedModel, "read", None)
        assert main(list(map(str, ["quantize", model_folder, *flags, *options]))) == 1
        assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]
        size, unit = re.search(r"needs ([\d.]+) (kB|MB)", message := capsys.readouterr().err).groups()
        return float(size) * {"kB": 1e3, "MB": 1e6}[unit], message

    return run


def test_too_little_memory_for_a_block_is_refused_with_the_amount(refusal, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: BLOCK_BYTES)
    size, message = refusal()
    assert 1.25 * BLOCK_BYTES < size < 2 * BLOCK_BYTES and "model.layers.0" in message


def test_option_that_needs_the_whole_model_says_so(refusal, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 2 * BLOCK_BYTES)
    size, message = refusal("--dynamic-fraction", 0.5)
    assert size > 2.5 * BLOCK_BYTES and "held whole, since --dynamic-fraction 0.5" in message


def test_too_little_disk_is_refused_with_the_amount(refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=BLOCK_BYTES // 2))
    assert refusal()[0] > BLOCK_BYTES / 2


def test_limit_of_an_enclosing_control_group_counts(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "memory.max").write_text("1000000\n")
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    assert resources.available_memory() > 10**6
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    assert resources.available_memory() < 10**6


def test_missing_or_short_part_is_named_before_any_work(fails, tmp_path, monkeypatch):
    llama().save_pretrained(tmp_path / "model", max_shard_size="200kB")
    monkeypatch.setattr(StreamedModel, "read", None)
    last = max((tmp_path / "model").glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    assert f"{last} is cut short" in fails("quantize", tmp_path / "model", "-o", tmp_path / "out")
    last.unlink()
    assert f"{last} is missing" in fails("quantize", tmp_path / "model", "-o", tmp_path / "out")
