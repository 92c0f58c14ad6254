"""The names in a transformers or diffusers model's folder, and its manifest: the `quantization_config` in config.json.

The manifest is there because both download only that file and the weights. Version 1 has no checksums in it.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from ...models.hf.loading import QUANT_METHOD

SETTINGS_KEY = "quantization_config"
STEM = "model"
DIFFUSERS_STEM = "diffusion_pytorch_model"
BUFFERS_STEM = "qtensor_buffers"  # a file of their own, since transformers would report them as unexpected

# An optional entry of the manifest, for what was copied from the source: the `extras`, which are no part of the
# model, and the `dtypes` in which the model runs the tensors that kept another.
COPIED_KEY, COPIED_VERSION = "copied", 1

# Without qtensor, transformers skips the unknown method, and `ignore_mismatched_sizes=True` would then give random
# layers. It takes this entry for the name of the weights' file instead, and raises an error that quotes it.
GUARD_KEY = "transformers_weights"
GUARD = "This model has qtensor's int8 weights. Run `import qtensor` before from_pretrained"


class WeightNames(NamedTuple):
    """How the files of one set of weights are named."""

    stem: str = STEM
    variant: str | None = None

    @classmethod
    def of_file(cls, name: str) -> Self:
        stem, _, variant = re.sub(r"((\.safetensors)?-\d{5}-of-\d{5})?\.safetensors$", "", name).partition(".")
        return cls(stem, variant or None)

    @property
    def prefix(self) -> str:
        return f"{self.stem}{self._infix}"

    @property
    def index_file(self) -> str:
        return f"{self.stem}.safetensors.index{self._infix}.json"

    @property
    def patterns(self) -> tuple[str, ...]:
        return f"{self.prefix}.safetensors", f"{self.prefix}-?????-of-?????.safetensors", self.index_file

    @property
    def _infix(self) -> str:
        return f".{self.variant}" if self.variant else ""


def add_guard(config: dict[str, Any], message: str) -> None:
    """Make transformers refuse the folder of this config. Engines ignore the entry."""
    config[GUARD_KEY] = message
    if isinstance(config.get("text_config"), dict):  # AutoModelForCausalLM may take this section alone
        config["text_config"][GUARD_KEY] = message


def is_diffusers_config(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config and "transformers_version" not in config


def own_settings(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a config's `quantization_config` if it is qtensor's."""
    settings = config.get(SETTINGS_KEY)
    return settings if isinstance(settings, dict) and settings.get("quant_method") == QUANT_METHOD else None
