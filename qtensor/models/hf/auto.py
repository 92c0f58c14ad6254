"""Choosing a folder's class and tokenizer for the commands. Its code is run only with `--trust-remote-code`."""

import logging
import sys
import warnings
from pathlib import Path
from typing import Any

from ...io.folders import CONFIG, read_json
from .model import import_transformers, model_class

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def import_quietly() -> None:
    """Import transformers, and keep its progress bars and the hub's out of a redirected log."""
    for noisy in ("torchao", "torch.utils._pytree"):  # transformers imports torchao, which warns of GPU libraries
        logging.getLogger(noisy).setLevel(logging.ERROR)
    transformers = import_transformers()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def choose_class(folder: Path, *, trust_remote_code: bool) -> Any:
    """The class that the folder names. A language model needs only its name or its type to be known."""
    transformers, config = import_transformers(), read_json(folder, CONFIG)
    model_type, names = str(config.get("model_type")), config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    named: Any = getattr(transformers, name, None)
    is_model = transformers.PreTrainedModel in getattr(named, "__mro__", ())
    has_code = bool(config.get("auto_map"))
    if has_code and trust_remote_code:
        try:
            return model_class(folder, trust_remote_code=True)
        except Exception as error:
            failure = f"The code in {folder} fails under transformers {transformers.__version__} ({error!r})."
            if not is_model:
                way_out = "Install what it needs, or leave out --trust-remote-code if transformers has this model."
                raise ValueError(f"{failure} {way_out}") from error
            # Leaving the flag out is no way out: Kimi-K2's tokenizer needs it, and its model's code is too old.
            warnings.warn(f"{failure} transformers' own {name} is used.", stacklevel=1)

    if model_type not in transformers.CONFIG_MAPPING:
        if is_model and name.endswith(_LANGUAGE_MODELS):  # as engines choose it: Kimi-K2 names DeepSeek-V3's
            return named
        way_out = "Add --trust-remote-code to run the code in it" if has_code else "Upgrade transformers"
        raise ValueError(
            f"{folder} is of type {model_type!r}, which transformers {transformers.__version__} lacks. {way_out}."
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    if is_model and named.config_class is config_class:
        return named
    mappings = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    if not name or name.endswith(_LANGUAGE_MODELS):
        for mapping in mappings:
            if config_class in mapping:
                return mapping[config_class]
    way_out = "Add --trust-remote-code to run the code in it" if has_code else f"Name one in its {CONFIG}"
    raise ValueError(
        f"{folder} names the architectures {names!r}, which is no class that transformers "
        f"{transformers.__version__} has for the type {model_type!r}. {way_out}."
    )


def load_tokenizer(folder: Path, *, trust_remote_code: bool) -> Any:
    try:
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # Given no files, transformers builds one that has only special tokens, or that gives none.
        is_empty = len(tokenizer) <= len(tokenizer.all_special_ids)
        if is_empty or not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise ValueError("it has no vocabulary")
    except Exception as error:  # the tokenizers package raises plain Exception
        raise ValueError(f"The tokenizer in {folder} cannot be loaded: {error}. Save it beside the model.") from error
    return tokenizer
