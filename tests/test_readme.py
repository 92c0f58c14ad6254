import re
from pathlib import Path

import pytest

import qtensor
from tests.tiny_models import VOCABULARY, llama

transformers = pytest.importorskip("transformers")


def test_the_snippets_run_as_printed(tmp_path, monkeypatch):
    """They run on a tiny model under the hub model's name, which transformers looks for on disk first."""
    from tokenizers import Tokenizer, models

    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.S))
    name = re.search(r'name = "(.*)"', code)[1]
    characters = Tokenizer(models.BPE({chr(number): number for number in range(VOCABULARY)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(name)
    llama().save_pretrained(name)
    exec(code, {})
    assert qtensor.latest_checkpoint("run").name == "step-2"
    assert isinstance(qtensor.from_pretrained("model-int8").model.layers[0].mlp.up_proj.weight, qtensor.Int8Weight)
