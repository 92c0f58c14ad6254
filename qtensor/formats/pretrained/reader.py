"""Reading and verifying what `save_pretrained` wrote. This does not need transformers."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors
from torch import Tensor

from ...io.checksums import tensors_checksum
from ...io.folders import CONFIG, DAMAGE_HINT, read_json
from ...io.safetensors_reader import TensorFiles
from ...models.hf.loading import QUANT_METHOD
from ...tensors.int8.packed import check_packed, is_packed, unpack_weight
from ..native.state_tree import check_scales
from .schema import CHECKSUMS, check_version


def is_packed_folder(folder: Path) -> bool:
    settings = read_json(folder, CONFIG).get("quantization_config") if (folder / CONFIG).exists() else None
    return isinstance(settings, dict) and settings.get("quant_method") == QUANT_METHOD


class PackedCheckpoint:
    """Safetensors files that hold a model's tensors under its own names, with each int8 weight packed."""

    def __init__(self, files: TensorFiles) -> None:
        self.files = files
        self._checksums: dict[str, str | None] = {}
        for path in files.paths:
            self._checksums |= _read_checksums(path)

    @classmethod
    def open(cls, folder: Path) -> "PackedCheckpoint":
        check_version(read_json(folder, CONFIG)["quantization_config"])
        return cls(TensorFiles.find(folder, ("model",)))

    def views(self, keys: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield verified tensors, by default all. They are memory-mapped, and unmapped when dropped."""
        for key in self.files.specs if keys is None else keys:
            tensor, name = self.files.view(key), f"{key} in {self.files.folder}"
            checksum = None if is_packed(tensor) else tensors_checksum({key: tensor})
            if self._checksums and self._checksums.get(key, "absent") != checksum:
                raise self.files.error(key, "does not match its checksum")
            if checksum is None:
                check_packed(tensor, name)
                check_scales(name, tensor := unpack_weight(tensor, name))
            yield key, tensor

    def state_dict(self, keys: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Read tensors into memory, by default all. A tied weight is stored under only one of its names."""
        return {key: tensor.clone() for key, tensor in self.views(keys)}


def _read_checksums(path: Path) -> dict[str, str | None]:
    """There are none if another tool has rewritten the file. The int8 weights then still have their own."""
    with safetensors.safe_open(path, "pt") as file:
        try:
            return dict(json.loads((file.metadata() or {}).get(CHECKSUMS, "{}")))
        except (RecursionError, TypeError, ValueError):
            raise ValueError(f"The checksums in {path} are damaged. {DAMAGE_HINT}") from None
