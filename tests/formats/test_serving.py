"""The command that an export prints for each engine."""

import json
import shlex
from pathlib import Path

import pytest
import torch

import qtensor
from qtensor.cli import main
from qtensor.formats.serving import ASCEND, BLACKWELL, SGLANG, VLLM, export_commands
from tests.formats.helpers import quantized, task
from tests.tiny_models import family

pytestmark = pytest.mark.filterwarnings("ignore:.* of the exported weights")

SGLANG_OUT = "python -m sglang.launch_server --model-path out"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def per_token(model, **options):
    qtensor.quantize_(model, qtensor.Int8DynamicConfig(exportable=True, smooth=False, **options))
    return model


def commands(model, *arguments):
    qtensor.export(model, "out", *arguments)
    return export_commands(Path("out"))


def test_dense_per_token_export_needs_a_flag_only_on_blackwell():
    assert commands(per_token(family("llama"))) == {
        VLLM: "vllm serve out",
        BLACKWELL: "vllm serve out --linear-backend triton",
        SGLANG: SGLANG_OUT,
        ASCEND: "vllm serve out",
    }


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: per_token(family("qwen3_moe")), f"{SGLANG_OUT} --quantization w8a8_int8"),
        (lambda: per_token(family("qwen3_moe"), skip="*.experts"), SGLANG_OUT),
        (lambda: per_token(family("qwen3_moe"), skip="*.0.*.experts"), "cannot serve float experts"),
        (lambda: per_token(family("qwen3_moe"), quantize_head=True), "cannot serve an int8 head"),
        (lambda: quantized(family("llama"), smooth=False), f"{SGLANG_OUT} --quantization w8a8_int8"),
        (lambda: quantized(family("qwen3"), smooth=False), "is not known to load this family's static scales"),
    ],
)
def test_sglang_gets_its_per_token_method_or_the_reason_that_it_has_none(make, expected):
    found = commands(make())[SGLANG]
    assert found == expected if expected.startswith(SGLANG_OUT) else found.startswith(expected)


@pytest.mark.parametrize("symmetric", [False, True])
def test_ascend_takes_static_compressed_tensors_only_without_zero_points(symmetric):
    found = commands(quantized(smooth=False, symmetric=symmetric))[ASCEND]
    assert (found == "vllm serve out") if symmetric else found.startswith("cannot serve zero points")


def test_ascend_export_names_its_dtype():
    found = commands(per_token(family("llama")), "ascend", torch.float16)
    assert found[ASCEND] == "vllm serve out --quantization ascend --dtype float16" and VLLM not in found


@pytest.mark.parametrize("head", ["", "ForSequenceClassification"])
def test_model_that_does_not_generate_gets_a_pooling_runner(head):
    found = commands(per_token(task("bert", head)))
    assert (found[VLLM], found[SGLANG]) == ("vllm serve out --runner pooling", f"{SGLANG_OUT} --is-embedding")


def test_every_export_ends_with_commands_that_a_shell_reads_back(capsys, caplog):
    def last_commands(text):
        return [shlex.split(line[line.index("vllm serve") :]) for line in text.splitlines() if "vllm serve" in line]

    name = "-it's $HOME; (x)"
    family("llama").save_pretrained("float")
    qtensor.save(model := per_token(family("llama")), "own")
    qtensor.export(model, name)
    assert last_commands(caplog.text)[0] == ["vllm", "serve", f"./{name}"] and "its tokenizer" in caplog.text
    for arguments in (["quantize", "float", "--format=compressed-tensors", "--smooth=false"], ["export", "own"]):
        assert main([*arguments, f"--output={name}", "--overwrite"]) == 0
        assert last_commands(capsys.readouterr().out)[0] == ["vllm", "serve", f"./{name}"]
    assert main(["shard", "own", "--tensor-parallel-size=2", "-o", "two ranks"]) == 0
    plain = ["vllm", "serve", "two ranks", "--load-format", "sharded_state", "--tensor-parallel-size", "2"]
    assert last_commands(capsys.readouterr().out) == [plain, [*plain, "--linear-backend", "triton"]]


def test_language_model_that_sentence_transformers_pools_gets_a_pooling_runner():
    qtensor.export(per_token(family("qwen3")), "out")
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    Path("out/modules.json").write_text(json.dumps(modules))
    assert export_commands(Path("out"))[VLLM] == "vllm serve out --runner pooling"
