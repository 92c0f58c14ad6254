"""Hub names, and the options that `qtensor.from_pretrained` passes on."""

import json
import shutil

import pytest
import torch

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig
from qtensor.formats.hub import locate
from tests.formats.helpers import contents
from tests.formats.pretrained.helpers import assert_same, logits, quantized
from tests.tiny_models import family, llama, tokens

WRITERS = {"save": qtensor.save, "export": qtensor.export, "own": lambda model, folder: model.save_pretrained(folder)}

CODE = """
import transformers
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("writer", WRITERS)
def test_a_hub_name_is_downloaded_with_all_that_is_needed(writer, tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    WRITERS[writer](model := quantized(llama(), Int8DynamicConfig(rotate=False)), tmp_path / "hub" / "int8")
    (tmp_path / "hub" / "model.safetensors").write_text("the float model")
    requests = []

    def download(name, allow_patterns, ignore_patterns, **options):
        requests.append((name, options))
        files = [str(path.relative_to(tmp_path / "hub")) for path in (tmp_path / "hub").rglob("*.*")]
        (tmp_path / "cache" / "int8").mkdir(parents=True)
        for file in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            shutil.copy(tmp_path / "hub" / file, tmp_path / "cache" / file)
        return str(tmp_path / "cache")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same(qtensor.from_pretrained("someone/model", revision="v2", subfolder="int8"), model)
    assert requests == [("someone/model", {"revision": "v2"})]
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["int8"]


def test_a_hub_name_brings_the_modules_of_a_sentence_transformers_model(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    modules = json.dumps([{"path": ""}, {"path": "2_Dense"}])
    files = {"modules.json": modules, "2_Dense/pytorch_model.bin": "", "onnx/model.onnx": ""}

    def download(name, **patterns):
        for file in filter_repo_objects(files, **patterns):
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text(files[file])
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert contents(locate("someone/model")).keys() == {"modules.json", "2_Dense/pytorch_model.bin"}


def test_a_name_that_is_nowhere_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="someone/model is not a folder, and cannot be fetched"):
        qtensor.from_pretrained("someone/model", local_files_only=True, cache_dir=tmp_path)


def test_options_reach_the_model_and_unknown_ones_are_refused(tmp_path):
    qtensor.save(quantized(family("mixtral"), Int8DynamicConfig()), tmp_path)
    options = {"attn_implementation": "eager", "experts_implementation": "batched_mm", "use_cache": False}
    model = qtensor.from_pretrained(tmp_path, **options)
    assert model.config._experts_implementation == "batched_mm"
    output = model(tokens()[0], output_attentions=True)
    assert output.attentions[0] is not None and output.past_key_values is None
    with pytest.raises(TypeError, match="atn_implementation= is neither"):
        qtensor.from_pretrained(tmp_path, atn_implementation="eager")
    with pytest.raises(ValueError, match="attn_implementation='fast'"):
        qtensor.from_pretrained(tmp_path, attn_implementation="fast")
    with pytest.raises(ValueError, match=r"dtype=torch\.int8"):
        qtensor.from_pretrained(tmp_path, dtype=torch.int8)


def test_a_dtype_gives_the_model_that_transformers_would(tmp_path):
    (model := quantized(family("glm4_moe"), Int8StaticConfig(tokens(1), kv_cache=True))).save_pretrained(tmp_path)
    ours, theirs = (
        qtensor.from_pretrained(tmp_path, dtype="bfloat16"),
        model.from_pretrained(tmp_path, dtype="bfloat16"),
    )
    assert_same(ours, theirs)
    assert logits(ours).dtype == torch.bfloat16
    assert {buffer.dtype for buffer in ours.buffers()} == {torch.float32}


def test_a_folders_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (model := quantized(llama(), Int8DynamicConfig(rotate=False))).save_pretrained(folder := tmp_path / "own")
    (folder / "own_model.py").write_text(CODE)
    own = {"architectures": ["OwnForCausalLM"], "model_type": "own"}
    own["auto_map"] = {"AutoConfig": "own_model.OwnConfig", "AutoModelForCausalLM": "own_model.OwnForCausalLM"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        qtensor.from_pretrained(folder, verify_config=False)
    assert_same(loaded := qtensor.from_pretrained(folder, trust_remote_code=True, verify_config=False), model)
    assert type(loaded).__name__ == "OwnForCausalLM"
    for name, write in WRITERS.items():
        write(loaded, copy := tmp_path / f"by-{name}")
        assert (copy / "own_model.py").read_text() == CODE
        assert_same(qtensor.from_pretrained(copy, trust_remote_code=True), model)
