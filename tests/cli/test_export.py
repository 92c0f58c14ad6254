import pytest
import transformers

import qtensor
from tests.cli.helpers import assert_same_export
from tests.formats.helpers import contents, quantized
from tests.tiny_models import family, llama


@pytest.mark.parametrize(
    ("model_type", "format", "options"),
    [("qwen3_moe", "compressed-tensors", {"quantize_head": True}), ("llama", "ascend", {"kv_cache": True})],
)
def test_folder_becomes_what_export_writes(model_type, format, options, tokenizer, succeeds, tmp_path):
    qtensor.save(quantized(family(model_type), **options), tmp_path / "own")
    tokenizer.save_pretrained(tmp_path / "own")
    succeeds("export", tmp_path / "own", "--format", format, "-o", tmp_path / "out")
    qtensor.export(qtensor.from_pretrained(tmp_path / "own"), tmp_path / "expected", format)
    assert_same_export(tmp_path / "out", tmp_path / "expected")
    assert (tmp_path / "out" / "tokenizer.json").exists() and not list((tmp_path / "out").glob("qtensor*"))


def test_folder_from_save_pretrained_is_exported_and_sharded(model_folder, succeeds, fails, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=qtensor.QTensorConfig())
    model.save_pretrained(tmp_path / "own")
    succeeds("export", tmp_path / "own", "-o", tmp_path / "out")
    qtensor.export(model, tmp_path / "expected")
    assert_same_export(tmp_path / "out", tmp_path / "expected")
    for name in ("own", "out"):
        succeeds("shard", tmp_path / name, "--tensor-parallel-size", 2, "-o", tmp_path / f"{name}-2")
    assert contents(tmp_path / "own-2") == contents(tmp_path / "out-2")
    assert "own cannot be split" in fails("shard", tmp_path / "own", "--tensor-parallel-size", 4, "-o", tmp_path / "4")
    assert "quantized already" in fails("quantize", tmp_path / "own", "-o", tmp_path / "twice")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["expected", "out", "out-2", "own", "own-2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [(None, "no int8 layers"), ({"rotate": True}, "Quantize without --rotate"), ({"kv_cache": True}, "--kv-cache")],
)
def test_what_the_format_cannot_hold_is_refused_in_flags(options, message, fails, tmp_path):
    qtensor.save(llama() if options is None else quantized(**options), tmp_path / "own")
    assert message in fails("export", tmp_path / "own", "-o", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["own"]
