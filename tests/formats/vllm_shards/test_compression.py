import shutil
import sys
from pathlib import Path

import pytest
import torch

import qtensor
from qtensor.cli import main
from qtensor.formats.vllm_shards.writer import shard
from tests.formats.helpers import contents, edit_json, make_sparse, read_json

DESCRIPTION, LAYER = "quant_model_description.json", "model.layers.1.mlp.gate_up_proj"


@pytest.fixture
def vendor(tmp_path_factory, monkeypatch):
    """The mock's folder, importable under the vendor's name here and in the workers."""
    root = tmp_path_factory.mktemp("vendor")
    package = root / "msmodelslim" / "pytorch" / "weight_compression"
    package.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("compressor_mock.py"), package / "__init__.py")
    monkeypatch.syspath_prepend(root)
    yield package
    for name in [name for name in sys.modules if name.startswith("msmodelslim")]:
        del sys.modules[name]


@pytest.fixture
def sparse(copy_of):
    make_sparse(folder := copy_of("ascend"))
    return folder


def test_each_ranks_fused_weights_are_compressed_and_relabelled(vendor, sparse, tmp_path):
    shard(sparse, tmp_path / "plain", 2)
    flags = "--tensor-parallel-size 2 --enable-compress --compress-process-num 3 --max-part-size 20kB"
    assert main(["shard", str(sparse), "-o", str(tmp_path / "out"), *flags.split()]) == 0
    for rank in range(2):
        plain, own = (qtensor.load_shard(tmp_path / name, rank, 2) for name in ("plain", "out"))
        assert torch.equal(own[f"{LAYER}.weight"], plain[f"{LAYER}.weight"][0])
        assert own[f"{LAYER}.info"].tolist() == [8, 8, 96, 160, 1]
        assert own[f"{LAYER}.index"].tolist() == [3] * 16
        assert all(torch.equal(own[key], value) for key, value in plain.items() if not key.endswith("proj.weight"))
    description = read_json(tmp_path / "out" / DESCRIPTION)
    assert description["model_quant_type"] == description["model.layers.1.mlp.up_proj.weight"] == "W8A8SC"
    assert description["model.norm.weight"] == "FLOAT"
    others = {name for name in contents(tmp_path / "out") if not name.startswith("model-rank-")}
    assert others == {"config.json", "generation_config.json", "qtensor_shards.json", DESCRIPTION}


@pytest.mark.parametrize(
    ("failure", "message"),
    [("raises", "Error from compress function"), ("dies", "exit code 9"), ("does nothing", "not a compressed form")],
)
def test_failed_worker_fails_the_command_and_changes_nothing(failure, message, vendor, sparse, tmp_path, monkeypatch):
    shard(sparse, tmp_path / "out", 2)
    before = contents(tmp_path)
    monkeypatch.setenv("COMPRESSOR_FAILURE", failure)
    with pytest.raises(RuntimeError, match=f"rank 1 failed .*{message}"):
        shard(sparse, tmp_path / "out", 2, overwrite=True, compress_processes=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["W16A16S", "W8A8"])
def test_other_types_are_refused_before_any_work(kind, vendor, sparse, tmp_path):
    edit_json(sparse / DESCRIPTION, lambda description: description.update(model_quant_type=kind))
    with pytest.raises(ValueError, match=f"Only W8A8S can be compressed, and .* is {kind}"):
        shard(sparse, tmp_path / "out", 2, compress_processes=1)


def test_missing_toolkit_is_reported_before_any_work(sparse, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "msmodelslim", None)
    with pytest.raises(ImportError, match="needs msmodelslim and the CANN toolkit"):
        shard(sparse, tmp_path / "new" / "out", 2, compress_processes=1)
    assert not (tmp_path / "new").exists()


def test_codec_that_was_never_built_is_reported(vendor, sparse, tmp_path):
    (vendor / "compress_graph").mkdir()
    with pytest.raises(ImportError, match="compressor is not built"):
        shard(sparse, tmp_path / "out", 2, compress_processes=1)


def test_sparse_checkpoint_is_refused_in_bf16(sparse, tmp_path):
    with pytest.raises(ValueError, match="310P, which has no bfloat16"):
        shard(sparse, tmp_path / "out", 2, dtype=torch.bfloat16)
