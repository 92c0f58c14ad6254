"""A Hugging Face folder of FP8 or MXFP4 weights, read as the float folder that it stands for."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..io.safetensors_reader import TensorFiles, TensorSpec
from .float_codes import CodeScheme, quantization_settings
from .hf_checkpoint import HFCheckpoint, stated_dtype


class DequantizedFiles(TensorFiles):
    """Files in which each weight's codes and scales appear as one float tensor, computed whenever it is read."""

    def __init__(self, stored: TensorFiles, scheme: CodeScheme, dtype: torch.dtype) -> None:
        vars(self).update(vars(stored))
        self.stored = stored
        self.weights, replaced = scheme.find(stored.specs, stored.folder)
        others = {key: spec for key, spec in stored.specs.items() if key not in replaced}
        floats = {key: TensorSpec(dtype, weight.float_shape) for key, weight in self.weights.items()}
        self.specs = dict(sorted((others | floats).items()))

    def view(self, key: str) -> Tensor:
        return self.read(key) if key in self.weights else self.stored.view(key)

    def read(self, key: str) -> Tensor:
        if key not in self.weights:
            return self.stored.read(key)
        return self.weights[key].dequantize(self.stored.view, self.specs[key].dtype)

    def error(self, key: str, problem: str) -> ValueError:
        return self.stored.error(self.weights[key].codes if key in self.weights else key, problem)


class DequantizedCheckpoint(HFCheckpoint):
    """The constructor raises for any other quantization scheme. No scale of the folder is among its tensors."""

    files: DequantizedFiles
    is_quantized = False  # it gives no int8 weights

    def _open_files(self, folder: Path) -> TensorFiles:
        scheme = CodeScheme.parse(quantization_settings(self.config), folder)
        self.format = f"{scheme.method} (read as floats)"
        return DequantizedFiles(self.find_files(folder), scheme, self._find_dtype())

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((key, self.files.stored.view(key)) for key in self.files.stored.specs)

    def check_shardable(self, dtype: torch.dtype) -> None:
        raise ValueError(
            f"{self.folder} has FP8 or FP4 weights, which shards do not carry. Convert it with qtensor quantize first."
        )

    def _read(self, key: str) -> tuple[Tensor, Tensor | None]:
        if key not in self.files.weights:
            return super()._read(key)
        return self.files.weights[key].dequantize(self.files.stored.view, self.dtype), None  # rounded only once

    def _read_part(self, key: str, experts: slice) -> Tensor:
        if key not in self.files.weights:
            return super()._read_part(key, experts)
        return self.files.weights[key].dequantize(self.files.stored.view, self.dtype, experts)

    def _find_dtype(self) -> torch.dtype:
        return stated_dtype(self.config) or torch.bfloat16  # GPT-OSS states none
