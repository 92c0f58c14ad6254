import re
from unittest.mock import Mock

import pytest
import transformers

import qtensor
from qtensor.cli import main
from qtensor.streaming.units import NotStreamableError
from tests.cli.helpers import assert_same_export
from tests.formats.helpers import contents, quantized
from tests.tiny_models import family, llama, overflowing

pytestmark = pytest.mark.filterwarnings("default:Engines cannot rotate")


@pytest.mark.parametrize(
    ("model_type", "format", "options"),
    [
        ("qwen3_moe", "compressed-tensors", {"quantize_head": True}),
        ("qwen3_moe", "compressed-tensors", {"quantize_head": True, "dynamic_fraction": 1}),  # which rotates
        ("llama", "ascend", {"kv_cache": True}),
        ("llama", "ascend", {"kv_cache": True, "rotate": True}),
    ],
)
def test_folder_becomes_what_export_writes(model_type, format, options, tokenizer, succeeds, tmp_path):
    qtensor.save(quantized(family(model_type), **options), tmp_path / "own")
    tokenizer.save_pretrained(tmp_path / "own")
    succeeds("export", tmp_path / "own", "--format", format, "-o", tmp_path / "out")
    qtensor.export(qtensor.from_pretrained(tmp_path / "own"), tmp_path / "expected", format)
    assert_same_export(tmp_path / "out", tmp_path / "expected")
    assert (tmp_path / "out" / "tokenizer.json").exists() and not list((tmp_path / "out").glob("qtensor*"))


def test_folder_from_save_pretrained_is_exported_and_sharded(model_folder, succeeds, fails, capsys, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=qtensor.QTensorConfig())
    model.save_pretrained(tmp_path / "own")
    assert main(["export", str(tmp_path / "own"), "-o", str(tmp_path / "out")]) == 0
    assert re.search(r"14 rotated layers were quantized again.* KL of \d", capsys.readouterr().err)
    qtensor.export(model, tmp_path / "expected")
    assert_same_export(tmp_path / "out", tmp_path / "expected")
    for name in ("own", "out"):
        succeeds("shard", tmp_path / name, "--tensor-parallel-size", 2, "-o", tmp_path / f"{name}-2")
    assert contents(tmp_path / "own-2") == contents(tmp_path / "out-2")
    assert "own cannot be split" in fails("shard", tmp_path / "own", "--tensor-parallel-size", 4, "-o", tmp_path / "4")
    assert "quantized already" in fails("quantize", tmp_path / "own", "-o", tmp_path / "twice")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["expected", "out", "out-2", "own", "own-2"]


@pytest.mark.parametrize("is_streamable", [True, False])
def test_rotated_tied_head_is_exported_block_by_block_or_whole(is_streamable, succeeds, monkeypatch, tmp_path):
    model = llama(tie_word_embeddings=True, num_hidden_layers=1)
    qtensor.quantize_(model, qtensor.Int8DynamicConfig(quantize_head=True))
    qtensor.save(model, tmp_path / "own")
    if not is_streamable:
        monkeypatch.setattr("qtensor.cli.export.BlockQuantizer", Mock(side_effect=NotStreamableError("it is a test")))
    succeeds("export", tmp_path / "own", "-o", tmp_path / "out")
    qtensor.export(qtensor.from_pretrained(tmp_path / "own"), tmp_path / "expected")
    assert_same_export(tmp_path / "out", tmp_path / "expected")


def test_rotated_model_that_random_tokens_overflow_is_exported(succeeds, tmp_path):
    qtensor.quantize_(model := overflowing(), qtensor.Int8DynamicConfig())
    qtensor.save(model, tmp_path / "own")
    succeeds("export", tmp_path / "own", "-o", tmp_path / "out")
    qtensor.export(qtensor.from_pretrained(tmp_path / "own"), tmp_path / "expected")
    assert_same_export(tmp_path / "out", tmp_path / "expected")


def test_cache_scales_are_refused_for_shards_before_the_export(fails, tmp_path):
    qtensor.save(quantized(kv_cache=True), tmp_path / "own")
    flags = "--format", "ascend", "--tensor-parallel-size", 2, "-o", tmp_path / "out"
    assert "own has scales for an int8 cache, which shards" in fails("shard", tmp_path / "own", *flags)


@pytest.mark.parametrize(
    ("options", "message"),
    [(None, "no int8 layers"), ({"kv_cache": True}, "--kv-cache")],
)
def test_what_the_format_cannot_hold_is_refused_in_flags(options, message, fails, tmp_path):
    qtensor.save(llama() if options is None else quantized(**options), tmp_path / "own")
    assert message in fails("export", tmp_path / "own", "-o", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["own"]
