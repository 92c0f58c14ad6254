import sys

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from qtensor.cli import main
from tests.cli.helpers import TOKENS
from tests.tiny_models import VOCABULARY, llama


@pytest.fixture(scope="session")
def tokenizer():
    """The word `wN` is token N. Each text begins with token 1."""
    words = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="session")
def model_folder(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    llama().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def succeeds(capsys):
    """Run the command, and return what it printed."""

    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


@pytest.fixture
def fails(capsys):
    """Run the command, and return its one-line error."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        assert status in (1, 2)
        [line] = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def flags(tmp_path):
    """They calibrate on the first four of `SEQUENCES`, and hold out the fifth."""
    (tmp_path / "text.txt").write_text(" ".join(f"w{token}" for token in TOKENS))
    return ["--calibration", tmp_path / "text.txt", "--samples", 4, "--sequence-length", 32, "-o", tmp_path / "out"]


@pytest.fixture
def own_module_cache(tmp_path, monkeypatch):
    """transformers copies a folder's code to a cache, and imports it from there."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
