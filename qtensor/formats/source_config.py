"""An export's config.json, which must mean the same to transformers 4 as to the version that wrote it.

transformers 5 renames some keys when it reads a config, and transformers 4 silently takes a default for a key that it
does not find. So the source's own keys are written beside the new ones.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any

from ..models.hf.conversions import quiet
from ..models.hf.model import SCHEME_KEYS, source_config
from .pretrained.schema import GUARD_KEY

_ROPE_SPELLINGS = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}
_REPLACED = (*SCHEME_KEYS, "torch_dtype", "_name_or_path", GUARD_KEY)


def config_with_source_keys(config: Any) -> dict[str, Any]:
    """Return a config's JSON, with each older key that leaves its meaning to this version of transformers unchanged."""
    content = json.loads(config.to_json_string())

    def parse() -> Any:
        try:
            with quiet():
                return type(config).from_dict(copy.deepcopy(content)).to_dict()
        except Exception:  # each config checks its keys in its own way
            return None

    expected = parse()
    if expected is not None:
        for section, key, value in _older_keys(config, content, source_config(config)):
            if key not in section:
                section[key] = value
                if parse() != expected:
                    del section[key]
    return content


def _older_keys(
    config: Any, section: dict[str, Any], source: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield candidates in order of preference. The live settings come first, since the user may have changed them."""
    for key, nested in list(section.items()):
        if isinstance(nested, dict) and "model_type" in nested:
            own = source.get(key)
            yield from _older_keys(getattr(config, key, None), nested, own if isinstance(own, dict) else {})
    if "dtype" in section:
        yield section, "torch_dtype", section["dtype"]
    aliases = getattr(config, "attribute_map", {})
    yield from ((section, alias, section[key]) for alias, key in aliases.items() if key in section)
    rope = section.get("rope_parameters") or {}
    if isinstance(rope.get("sliding_attention"), dict):
        yield section, "rope_local_base_freq", rope["sliding_attention"].get("rope_theta")
    rope = rope.get("full_attention") or rope
    for name in filter(rope.__contains__, _ROPE_SPELLINGS):
        yield from ((section, key, rope[name]) for key in _ROPE_SPELLINGS[name])
    scaling = {key: value for key, value in rope.items() if key not in _ROPE_SPELLINGS}
    if "rope_type" in scaling and scaling != {"rope_type": "default"}:
        yield from ((section, "rope_scaling", value) for value in (source.get("rope_scaling"), scaling) if value)
    yield from ((section, key, value) for key, value in source.items() if key not in _REPLACED)
