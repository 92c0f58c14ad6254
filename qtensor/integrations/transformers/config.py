"""`QTensorConfig`, for transformers and for diffusers. Importing this imports transformers, if it is installed."""

import copy
import enum
from collections.abc import Iterator
from typing import Any, Self

import torch

from ...models.hf.loading import QUANT_METHOD
from ...quantization.config import Int8DynamicConfig, Int8StaticConfig
from ...quantization.measured import Int8MeasuredConfig

try:
    from transformers.utils.quantization_config import QuantizationConfigMixin
except ImportError:  # diffusers runs without it
    QuantizationConfigMixin = object


class QuantMethod(enum.StrEnum):
    """diffusers reads the `value` of a method."""

    QTENSOR = QUANT_METHOD


class QTensorConfig(QuantizationConfigMixin):
    """The `quantization_config` that makes transformers or diffusers quantize a model as it loads.

    The result equals that of `quantize_` on the float model.

    Args:
        config: What `quantize_` takes. Defaults to `Int8DynamicConfig()`, which rotates. Each weight is quantized as it
            is read, unless the config calibrates, on batches or on random tokens: that runs the whole float model.
    """

    def __init__(self, config: Int8StaticConfig | Int8DynamicConfig | Int8MeasuredConfig | None = None) -> None:
        if not isinstance(config, Int8StaticConfig | Int8DynamicConfig | Int8MeasuredConfig | None):
            raise TypeError(
                f"QTensorConfig takes an Int8DynamicConfig, Int8StaticConfig or Int8MeasuredConfig, not {config!r}."
            )
        self.quant_method, self.config = QuantMethod.QTENSOR, config

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Stand for the `quantization_config` of a saved model, which is verified with its weights.

        Args:
            config_dict: What `to_dict` returned.
            return_unused_kwargs: Whether to return `kwargs` too.
            kwargs: Other options of `from_pretrained`, none of which is used.

        Returns:
            The config, or a tuple of it and `kwargs`.
        """
        return (cls(), kwargs) if return_unused_kwargs else cls()

    def to_dict(self) -> dict[str, Any]:
        """Return what config.json holds when it is saved alone: the format's version that has no checksums in it."""
        return {"quant_method": QUANT_METHOD, "version": 1}

    def get(self, key: str, default: Any = None) -> Any:
        """Return an entry of `to_dict`. transformers takes this for a dict when it is given a loaded model's config.

        Args:
            key: The entry's name.
            default: What to return if there is none.
        """
        return self.to_dict().get(key, default)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QTensorConfig) and self.config == other.config

    def __repr__(self) -> str:
        return f"QTensorConfig({'' if self.config is None else repr(self.config)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the inner config. transformers copies this often, and batches may be large, or a generator."""
        return copy.copy(self)


torch.serialization.add_safe_globals(
    [QuantMethod, QTensorConfig, (QTensorConfig, "qtensor.formats.pretrained.config.QTensorConfig")]
)
