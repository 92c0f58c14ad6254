"""The examples of the README and the task pages run as printed."""

import functools
import re
from pathlib import Path

import pytest
import torch

import qtensor
from qtensor.attention.kv_cache import cache_keyword
from tests import tiny_diffusers
from tests.tiny_models import VOCABULARY, llama, tokens

transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parents[1]
NAME = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the task pages assume. A tiny model has the hub model's name, which transformers looks for on disk first."""
    from tokenizers import Tokenizer, models

    monkeypatch.chdir(tmp_path)
    characters = Tokenizer(models.BPE({chr(number): number for number in range(VOCABULARY)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters)
    tokenizer.save_pretrained(NAME)
    model = llama()
    model.save_pretrained(NAME)
    modules = {"qtensor": qtensor, "torch": torch}
    return modules | {"name": NAME, "model": model, "tokenizer": tokenizer, "batches": tokens()}


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def is_int8(model):
    return isinstance(model.model.layers[0].mlp.up_proj.weight, qtensor.Int8Weight)


@pytest.mark.usefixtures("names")
def test_the_readme_trains_quantizes_and_reloads():
    results = {}
    exec("\n".join(examples("README.md")), results)
    assert results["optimizer"].state
    assert is_int8(results["model"])


def test_the_training_page_checkpoints_resumes_and_merges(names):
    pytest.importorskip("peft")
    optimizer, in_backward, checkpoints, trainer, lora = examples("docs/training.md")
    names["save_every"] = 2
    names["data"] = [{"input_ids": row, "labels": row} for row in names["batches"][0]]
    exec(optimizer + in_backward + checkpoints, names)
    assert qtensor.latest_checkpoint("run").name == "step-4"

    names["model"] = llama()
    exec(optimizer + checkpoints, names)
    assert names["done"] == 4

    names["model"] = llama()
    exec(trainer + lora, names)
    assert not is_int8(qtensor.from_pretrained("final"))
    assert is_int8(qtensor.from_pretrained("merged"))


def test_the_quantizing_page_saves_and_loads(names):
    exec("\n".join(examples("docs/quantizing.md")), names)
    assert is_int8(names["model"])
    assert is_int8(qtensor.from_pretrained("model-int8"))


def test_the_serving_page_exports_and_decodes(names):
    """The compiled example takes minutes, and is left to benchmarks/decoding.py."""
    names["ids"] = names["batches"][0]
    code = "\n".join(code for code in examples("docs/serving.md") if "compile_generate_" not in code)
    exec(
        code.replace(" cache=", f" {cache_keyword(names['model'])}="), names
    )  # as the page says for older transformers
    assert is_int8(qtensor.from_pretrained("for-vllm"))
    assert is_int8(qtensor.from_pretrained("for-310p"))


@pytest.mark.filterwarnings("ignore:.*Comfy")
def test_the_diffusion_page_loads_calibrates_and_exports(names, monkeypatch):
    pytest.importorskip("diffusers")
    loading, calibrating, exporting = examples("docs/diffusion.md")
    (floats := tiny_diffusers.pipeline()).save_pretrained("floats")
    names |= {"name": "floats", "prompts": ["a red fox", "a hen"]}
    exec(loading + exporting, names)
    assert any(isinstance(each, qtensor.Int8Weight) for each in names["pipe"].transformer.parameters())

    small = {"height": 8, "width": 8, "max_sequence_length": 16, "num_inference_steps": 2}
    monkeypatch.setattr(type(floats), "__call__", functools.partialmethod(type(floats).__call__, **small))
    exec(calibrating, names | {"pipe": floats})
    assert any(isinstance(each, qtensor.Int8Weight) for each in floats.transformer.parameters())
