import importlib.metadata
import io
import subprocess
import sys

import pytest
import torch

import qtensor
from qtensor.cli import info, main


def test_info_gives_the_reason_why_a_backend_is_unavailable(succeeds, monkeypatch):
    monkeypatch.setattr(info, "backends", lambda: {"cpu": None, "npu": "ImportError: no\ndriver"})
    lines = [" ".join(line.split()) for line in succeeds("info").splitlines()]
    assert {f"torch {torch.__version__}", "backend cpu available"} <= set(lines)
    assert "backend npu unavailable: ImportError: no driver" in lines


def test_ascii_terminal_gets_escapes_rather_than_a_failure(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii", write_through=True))
    assert main(["shard", str(model_folder), "--tensor-parallel-size=1", f"--output={tmp_path}/café"]) == 0
    assert b"caf\\xe9" in printed.getvalue()


@pytest.mark.parametrize(("size", "limit"), [("100kB", 100_000), ("0.1 MiB", 104_857), ("70000", 70_000)])
def test_shard_takes_sizes_and_dtypes_as_people_write_them(size, limit, model_folder, succeeds, tmp_path):
    succeeds(
        "shard", model_folder, "--tensor-parallel-size", 1, "-o", tmp_path, "--max-part-size", size, "--dtype", "FP16"
    )
    sizes = [path.stat().st_size for path in tmp_path.glob("*.safetensors")]
    assert limit / 2 < max(sizes) <= limit
    assert qtensor.load_shard(tmp_path, 0, 1)["lm_head.weight"].dtype == torch.float16


def test_process_count_without_compression_is_refused(model_folder, fails, tmp_path):
    flags = ["--tensor-parallel-size", 2, "-o", tmp_path, "--compress-process-num", 2]
    assert "Add --enable-compress" in fails("shard", model_folder, *flags)


def test_module_shards_without_transformers_or_compilers(model_folder, tmp_path):
    arguments = ["shard", model_folder, "--tensor-parallel-size", "2", "-o", tmp_path]
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qtensor", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "torch" in imported and not imported & {"transformers", "numba", "triton", "torchao"}
    assert "--load-format sharded_state --tensor-parallel-size 2" in result.stdout


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"qtensor {importlib.metadata.version('torch-qtensor')}\n"
