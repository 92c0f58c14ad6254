"""A family's description, applied to a config: tensor names and shapes, and how engines fuse and shard them."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .families import FAMILIES
from .modules import EngineModule, Kind, LayerSpec, Section, Settings, norms

HEAD = "lm_head"

_VOCABULARY_PADDING = 64  # vLLM's
_ENGINE_WRAPPER = "language_model."  # what holds the decoder in vLLM's vision-language models


class DecoderSpec:
    """The tensors that a config describes, under the names that checkpoints store. `source` names it in errors."""

    def __init__(self, config: Mapping[str, Any], source: str | Path) -> None:
        model_type = family_name(config)
        if model_type is None:
            raise ValueError(
                f"{source} is of type {config.get('model_type')!r} ({config.get('architectures')}). Ascend exports "
                f"and per-rank shards cover the language models of {', '.join(FAMILIES)}. Use the format "
                "compressed-tensors, which engines shard as they load it, or qtensor's own."
            )
        self.model_type, self._config, self._source = model_type, config, source
        self.family = FAMILIES[self.model_type]
        is_nested = self.family.text_prefix and ("text_config" in config or "hidden_size" not in config)
        self.settings = self._nested("text_config") if is_nested else Settings(config, source)
        self.block_count = self.settings.size("num_hidden_layers")
        is_tied = self.settings.get("tie_word_embeddings", self.family.is_tied_by_default)
        self.is_tied = bool(config.get("tie_word_embeddings", is_tied))
        self._prefix = self.family.text_prefix or "model."
        self.embedding = f"{self._prefix}embed_tokens.weight"
        self._wrapper = _ENGINE_WRAPPER if self.family.text_prefix else ""

    def check_servable(self) -> None:
        """Raise unless serving engines have a model with exactly these tensors."""
        unsupported = [setting for setting in self.family.unsupported_settings if self.settings.get(setting)]
        if unsupported:
            raise ValueError(
                f"{self._source} sets {unsupported[0]}, which vLLM's {self.model_type} model does not follow. "
                "Use qtensor's own format."
            )
        text_types, found = self.family.text_types, self.settings.get("model_type")
        if text_types and found not in (*text_types, None):
            raise ValueError(
                f"{self._source} has a decoder of type {found!r}, and the layout of {self.model_type} is known with "
                f"{' or '.join(text_types)}. Use the format compressed-tensors, or qtensor's own."
            )

    def modules(self) -> Iterator[EngineModule]:
        """Yield the engine's modules in order. A tied embedding appears once."""
        family, hidden, engine_prefix = self.family, self.settings.hidden, f"{self._wrapper}model."
        if family.vision_tower:
            tower = family.vision_tower(self._nested("vision_config"))
            yield from (module.within("model.visual.", "visual.") for module in tower)
        rows = self.settings.size("vocab_size")
        padded = math.ceil(rows / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        vocabulary = Section(f"vocabulary rows (padded to a multiple of {_VOCABULARY_PADDING})", padded)
        table = LayerSpec(f"{self._prefix}embed_tokens", (rows, hidden), (vocabulary,))
        owner = self._wrapper + HEAD if self.is_tied and family.has_tied_head else f"{engine_prefix}embed_tokens"
        yield EngineModule(owner, [table], Kind.FLOAT, 0)
        for index in range(self.block_count):
            for module in norms(hidden, *family.norms, kind=family.norm_kind) + family.block(self.settings, index):
                yield module.within(f"{self._prefix}layers.{index}.", f"{engine_prefix}layers.{index}.")
        yield from (norm.within(self._prefix, engine_prefix) for norm in norms(hidden, "norm", kind=family.norm_kind))
        if not self.is_tied:
            yield EngineModule(self._wrapper + HEAD, [table._replace(name=HEAD)], Kind.LINEAR, 0)

    def layers(self) -> Iterator[LayerSpec]:
        """Yield the layers that a checkpoint stores a `.weight` for, in order."""
        return (layer for module in self.modules() if module.kind is not Kind.PARAMETER for layer in module.layers)

    def attention_names(self) -> dict[str, str]:
        """The attention modules that cache keys and values head by head: each stored name, and transformers'."""
        projections = (layer.name for layer in self.layers() if layer.name.endswith((".k_proj", ".qkv_proj")))
        stored = [name.rpartition(".")[0] for name in projections]
        prefix = "model.language_model." if self.family.text_prefix else "model."
        return {name: prefix + name.removeprefix(self._prefix) for name in stored}

    def _nested(self, key: str) -> Settings:
        config = self._config.get(key)
        if not isinstance(config, Mapping):
            raise ValueError(f"{self._source} has no {key}, which a {self.model_type} model needs. Correct it.")
        return Settings(config, self._source)


def family_name(config: Mapping[str, Any]) -> str | None:
    """The key in `FAMILIES` of a model that generates text, or None.

    Engines choose a model by its architecture, so that stands in for an unknown type, such as Kimi-K2's.
    """
    model_type, names = str(config.get("model_type")), config.get("architectures")
    if not names:
        return model_type if model_type in FAMILIES else None
    if not isinstance(names, list):
        return None
    if model_type in FAMILIES:
        return model_type if _task(model_type) in str(names[0]) else None
    by_class = {_plain(name.removesuffix("_text") + _task(name)): name for name in FAMILIES}
    return by_class.get(_plain(str(names[0])))


def is_in_table(config: Mapping[str, Any]) -> bool:
    return family_name(config) is not None


def is_known_decoder(config: Mapping[str, Any]) -> bool:
    """Whether every checkpoint with this config has exactly the tensors of `DecoderSpec.layers`."""
    return is_in_table(config) and config.get("model_type") in ("llama", "mistral", "qwen2", "qwen3")


def _task(model_type: str) -> str:
    return "ForConditionalGeneration" if FAMILIES[model_type].text_prefix else "ForCausalLM"


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
