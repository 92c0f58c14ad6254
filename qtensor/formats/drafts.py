"""Draft layers for speculative decoding, which a folder stores and its config announces, but the model lacks."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

DRAFT_FILE = "mtp.safetensors"  # some repositories leave it out of their index

_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
_SWITCH = "use_mtp"
_NAMED = re.compile(r"(.*\.)?mtp\w*(?=\.)")  # as in Qwen3.5
_NUMBERED = re.compile(r"(.*\.)?layers\.(?P<index>\d+)(?=\.)")  # after the last block, as in DeepSeek and GLM


def draft_module(key: str, config: Mapping[str, Any]) -> str | None:
    """The name of the draft's module that holds a stored tensor, such as `mtp` or `model.layers.61`, or None."""
    named = _NAMED.match(key)
    if named:
        return named[0]
    numbered, blocks = _NUMBERED.match(key), block_count(config)
    if numbered and blocks is not None and blocks <= int(numbered["index"]) < blocks + draft_count(config):
        return numbered[0]
    return None


def block_count(config: Mapping[str, Any]) -> int | None:
    return next(_integers(config, ["num_hidden_layers"]), None)


def draft_count(config: Mapping[str, Any]) -> int:
    """The number of draft layers that a config announces."""
    return max(_integers(config, _COUNTS), default=0)


def without_drafts(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config that announces no draft. An engine would run a missing one with random weights."""
    config = copy.deepcopy(config)
    for section in _sections(config):
        section |= {key: 0 for key in _COUNTS if section.get(key)}
        if section.get(_SWITCH):
            section[_SWITCH] = False
    return config


def _sections(config: Any) -> list[Any]:
    return [section for section in (config.get("text_config"), config) if isinstance(section, Mapping)]


def _integers(config: Mapping[str, Any], keys: Sequence[str]) -> Iterator[int]:
    values = (section.get(key) for section in _sections(config) for key in keys)
    return (value for value in values if isinstance(value, int))
