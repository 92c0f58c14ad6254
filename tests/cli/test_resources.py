import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from qtensor.cli import main, resources
from qtensor.io.resident_memory import return_freed_memory
from qtensor.streaming import footprint
from qtensor.streaming.streamed_model import StreamedModel
from tests.tiny_models import llama

BLOCK_BYTES = 4 * sum(weight.numel() for weight in llama().model.layers[0].parameters())


@pytest.fixture
def refusal(model_folder, flags, capsys, monkeypatch, tmp_path):
    """Run the command, which must fail before it reads a weight, and return the kilobytes that it asks for."""

    def run(*options, flags=flags):
        monkeypatch.setattr(StreamedModel, "read", None)
        assert main(list(map(str, ["quantize", model_folder, *flags, *options]))) == 1
        assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]
        size, unit = re.search(r"needs ([\d.]+) (kB|MB)", message := capsys.readouterr().err).groups()
        return float(size) * {"kB": 1e3, "MB": 1e6}[unit], message

    return run


def test_too_little_memory_for_a_block_is_refused_with_the_amount(refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "available_memory", lambda: BLOCK_BYTES)
    monkeypatch.setattr(footprint, "_OVERHEAD", 0)
    size, message = refusal("--smooth", "false", flags=["-o", tmp_path / "out"])
    assert 1.25 * BLOCK_BYTES < size < 2 * BLOCK_BYTES and "model.layers.0" in message

    smoothed, message = refusal(flags=["-o", tmp_path / "out"])
    solver = 3 * 8 * 1024 * 160  # three fp64 copies of 1,024 rows of the widest input
    assert solver < smoothed < solver + 3 * BLOCK_BYTES and "add --smooth false" in message


def test_option_that_needs_the_whole_model_says_so(refusal, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 2 * BLOCK_BYTES)
    size, message = refusal("--dynamic-fraction", 0.5)
    assert size > 2.5 * BLOCK_BYTES and "held whole, since --dynamic-fraction 0.5" in message


def test_default_leaves_a_model_unsmoothed_if_that_needs_all_of_it_and_it_does_not_fit(succeeds, tmp_path, monkeypatch):
    config = transformers.RwkvConfig(vocab_size=128, hidden_size=32, num_hidden_layers=4)  # blocks with side effects
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path / "model")
    monkeypatch.setattr(footprint, "_OVERHEAD", 0)
    monkeypatch.setattr(resources, "available_memory", lambda: (tmp_path / "model/model.safetensors").stat().st_size)
    printed = succeeds("quantize", tmp_path / "model", "-o", tmp_path / "out")
    assert "quantized in memory" not in printed and "Not smoothed, so less accurate" in printed


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_estimate_bounds_the_peak_of_smoothing_a_wide_block(model_folder, succeeds, tmp_path, monkeypatch):
    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def note_bound(needed, *_):
        return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        bounds.append(resident("VmRSS") + needed)

    bounds, flags = [], ["--no-rotate", "--overwrite", "-o", tmp_path / "out"]
    succeeds("quantize", model_folder, *flags)  # loads the kernels, which most of the overhead is for
    llama(hidden_size=384, intermediate_size=4096, num_hidden_layers=1).save_pretrained(tmp_path / "wide")
    monkeypatch.setattr(footprint, "_OVERHEAD", 30 * 10**6)
    monkeypatch.setattr(resources, "check_memory", note_bound)
    succeeds("quantize", tmp_path / "wide", *flags)
    assert resident("VmHWM") < bounds[0]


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
