"""Reading a compressed-tensors checkpoint, for loading and for sharding."""

import re
import warnings
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ...io.folders import CONFIG, parsing
from ...ops import FLOAT_DTYPES
from ...tensors.int8.weight import Int8Weight
from ..hf_checkpoint import HFCheckpoint
from .schema import ASYMMETRIC, DYNAMIC, EXPERTS_FOR_TRANSFORMERS, FORMAT, INPUTS, INT8, WEIGHTS


class CompressedTensorsCheckpoint(HFCheckpoint):
    """A compressed-tensors W8A8 checkpoint."""

    format = FORMAT
    _layer_tensors = ("weight_scale", "weight_zero_point", "input_scale", "input_zero_point")
    _cache_suffixes = tuple(f".{x}_{y}" for x in "qkv" for y in ("scale", "zero_point"))

    def read_layer(self, name: str, codes: Tensor) -> tuple[Int8Weight, Tensor | None]:
        tensors, rows = self.engine_tensors(name, self.dtype), self._out_features(name)
        weight = Int8Weight.from_codes(
            codes.T.contiguous() if self.is_transposed(name) else codes,
            tensors["weight_scale"].flatten().expand(rows).contiguous(),
            input_scale=tensors.get("input_scale"),
            zero_point=tensors.get("input_zero_point", 0),
            transposed=self.is_transposed(name),
            dtype=self.dtype,
        )
        has_bias = f"{name}.bias" in self.files.specs
        return weight, self._read_vector(f"{name}.bias", FLOAT_DTYPES, (rows,), codes.shape[1:]) if has_bias else None

    def is_transposed(self, name: str) -> bool:
        (rows, columns), scale = self.files.specs[f"{name}.weight"].shape, self.files.specs.get(f"{name}.weight_scale")
        shapes = [(1, columns)] if rows == columns else [(1, columns), (columns, 1)]
        return scale is not None and columns > 1 and scale.shape in shapes

    def engine_tensors(self, name: str, dtype: torch.dtype) -> dict[str, Tensor]:
        self._check_symmetric(f"{name}.weight_zero_point")
        rows = self._out_features(name)
        shapes: list[Any] = [(rows, 1), (1, rows)] if self._strategies[name] == "channel" else [(1,), ()]
        tensors = {"weight_scale": self._read_scales(f"{name}.weight_scale", *shapes).view(shapes[0])}
        if self.schemes[name] != DYNAMIC:
            tensors["input_scale"] = self._read_scales(f"{name}.input_scale", (1,), ())
        if self.schemes[name] == ASYMMETRIC:
            tensors["input_zero_point"] = self._read_zero_point(f"{name}.input_zero_point")
        return tensors

    def engine_attention(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Add the FP8 cache's parameters, which vLLM creates whether or not the checkpoint has any."""
        scales = {f"{name}_scale": torch.ones(1) for name in "qkv"}
        zero_points = {f"{name}_zero_point": torch.zeros(1, dtype=dtype) for name in "qkv"}
        return super().engine_attention(dtype) | scales | zero_points

    def attention_scales(self) -> dict[str, Tensor]:
        if self._settings.get("kv_cache_scheme"):
            warnings.warn(f"The kv_cache_scheme of {self.folder} is not used: the cache stays float.", stacklevel=2)
        return {}

    def check_shardable(self, dtype: torch.dtype) -> None:
        if self._settings.get("kv_cache_scheme"):
            raise ValueError(f"{self.folder} has a kv_cache_scheme, which shards do not carry. Serve it unsharded.")

    def _find_schemes(self) -> dict[str, str]:
        specs, schemes = self.files.specs, {}
        layers = [key.removesuffix(".weight") for key in specs if key.endswith(".weight")]
        self._settings = self.config.get("quantization_config") or self.config["compression_config"]
        self._strategies: dict[str, str] = {}  # of the weights
        with parsing(self.folder / CONFIG):
            by_target = self._read_groups()
            patterns = [target for target in by_target if target.startswith("re:")]
            for name in layers:
                if specs[f"{name}.weight"].dtype == torch.int8 or f"{name}.weight_scale" in specs:
                    self._strategies[name], schemes[name] = by_target[self._target_of(name, by_target, patterns)]
        return schemes

    def _read_groups(self) -> dict[str, tuple[str, str]]:
        """Return the weight strategy and the input scheme of each target."""
        settings = self._settings
        if settings.get("quant_method") != FORMAT:
            raise self._unsupported(f"the quant_method {settings.get('quant_method')!r}")
        if settings.get("transform_config"):
            raise self._unsupported("a transform_config")
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise self._unsupported("a sparsity_config")
        by_target: dict[str, tuple[str, str]] = {}
        for name, group in settings["config_groups"].items():
            if group == EXPERTS_FOR_TRANSFORMERS:
                continue
            strategy = _match_scheme(group["weights"], WEIGHTS)
            scheme = _match_scheme(group.get("input_activations"), INPUTS)
            if strategy is None or scheme is None or group.get("output_activations"):
                raise self._unsupported(f"a {name} with other {'weights' if strategy is None else 'activations'}")
            packing = group.get("format") or settings["format"]
            if packing not in ("int-quantized", "naive-quantized"):
                raise self._unsupported(f"the format {packing!r}")
            by_target |= dict.fromkeys(group["targets"], (strategy, scheme))
        return by_target

    def _target_of(self, name: str, targets: Container[str], patterns: list[str]) -> str:
        """The target that applies to a layer: its name, else a pattern that matches it, else its class."""
        try:
            matches = [pattern for pattern in patterns if re.match(pattern[3:], name)]
        except re.error as error:
            raise self._unsupported(f"the target {error.pattern!r}, which is not a regular expression") from None
        for target in (name, *matches, "Linear"):
            if target in targets:
                return target
        raise self.files.error(f"{name}.weight", f"is quantized, but no group in {CONFIG} targets it")

    def _unsupported(self, what: str) -> ValueError:
        return ValueError(
            f"{self.folder / CONFIG} has {what}. qtensor reads compressed-tensors W8A8: symmetric int8 weights per "
            "channel or tensor, and int8 inputs that are static per tensor, or dynamic and symmetric per token."
        )


def _match_scheme(arguments: dict[str, Any] | None, table: dict[str, dict[str, Any]]) -> str | None:
    """The name of the entry in `table` that these quantization arguments satisfy."""
    filled = INT8 | (arguments or {})
    return next((name for name, known in table.items() if known.items() <= filled.items()), None)
