"""Reading a few of a model's tensors at a time, from a folder in any format."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..formats.hf_checkpoint import HFCheckpoint
from ..formats.loading import open_checkpoint
from ..formats.native import reader as native
from ..formats.native.state_tree import StateDecoder
from ..formats.pretrained.reader import PackedCheckpoint, is_packed_folder
from ..io.checksums import read_manifest
from ..io.folders import CONFIG, DAMAGE_HINT, parsing
from ..io.safetensors_reader import TensorFiles
from ..models.hf.model import unsaved_tensors
from ..models.meta_model import MetaModel
from ..quantization.attention_scales import SCALE_NAMES

_ATTENTION_SCALES = tuple(f".{name}" for name in SCALE_NAMES)


class WeightReader(Protocol):
    """A checkpoint whose files have been found whole. Names are those of the model, which may be on the meta device."""

    files: TensorFiles
    dtype: torch.dtype | None  # to build the model in. None stands for its config's.
    is_quantized: bool

    def stored_names(self, model: nn.Module) -> Collection[str]:
        """The names that have a tensor of their own. Raise if one of the model's tensors is stored under none."""

    def read(self, model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
        """Read those of these tensors that are stored. Of a tied weight's names, one may stand for all."""

    def attention_scales(self) -> dict[str, Tensor]:
        """Read the scales of an int8 KV cache, which are buffers that the model does not have yet."""


def is_own_format(folder: Path) -> bool:
    """Whether `qtensor.save` wrote the folder, or `save_pretrained` did with a `QTensorConfig`."""
    return (folder / native.MANIFEST).exists() or is_packed_folder(folder)


def open_reader(folder: Path) -> WeightReader:
    if (folder / native.MANIFEST).exists():
        return NativeReader(folder)
    return PackedReader(folder) if is_packed_folder(folder) else HFReader(open_checkpoint(folder))


class HFReader:
    """Reads a float, compressed-tensors or Ascend checkpoint."""

    def __init__(self, checkpoint: HFCheckpoint) -> None:
        self._checkpoint, self.files, self.is_quantized = checkpoint, checkpoint.files, bool(checkpoint.schemes)
        self.dtype: torch.dtype | None = checkpoint.dtype

    def stored_names(self, model: nn.Module) -> Collection[str]:
        self._checkpoint.check_complete(model)
        return self._checkpoint.sources_of(model)

    def read(self, model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
        return self._checkpoint.state_dict(model, names)

    def attention_scales(self) -> dict[str, Tensor]:
        return self._checkpoint.cache_scales()


class NativeReader:
    """Reads qtensor's own format. The constructor verifies all checksums."""

    def __init__(self, folder: Path) -> None:
        manifest, self._path = read_manifest(folder, native.MANIFEST, native.VERSION), folder / native.MANIFEST
        with parsing(self._path):
            if manifest["kind"] != "model" or not (folder / CONFIG).exists():
                raise ValueError(f"{folder} has no {CONFIG}, so it is not a transformers model. Give one that is.")
            native.verify_configs(folder)
            self.files = TensorFiles.verified(folder, manifest["files"])
            self._nodes: dict[str, Any] = manifest["state"]["dict"]
            self.is_quantized = any("quantized" in node for node in self._nodes.values())
        self.dtype: torch.dtype | None = None

    def stored_names(self, model: nn.Module) -> Collection[str]:
        stored = {name for name in self._nodes if not name.endswith(_ATTENTION_SCALES)}
        if differences := stored ^ model.state_dict().keys():
            raise ValueError(f"{self.files.folder} differs from its {CONFIG} at {min(differences)}. {DAMAGE_HINT}")
        return {repr(node): name for name, node in reversed(self._nodes.items())}.values()

    def read(self, model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
        return self._decode(names)

    def attention_scales(self) -> dict[str, Tensor]:
        return self._decode([name for name in self._nodes if name.endswith(_ATTENTION_SCALES)])

    def _decode(self, names: Collection[str]) -> dict[str, Tensor]:
        with parsing(self._path):
            return StateDecoder(self.files).decode({"dict": {name: self._nodes[name] for name in names}})


class PackedReader:
    """Reads what `save_pretrained` wrote. Each tensor is verified when it is read."""

    def __init__(self, folder: Path) -> None:
        self._checkpoint = PackedCheckpoint.open(folder)
        self.files = self._checkpoint.files
        self.is_quantized = any(spec.dtype == torch.uint8 for spec in self.files.specs.values())
        self.dtype: torch.dtype | None = None

    def stored_names(self, model: nn.Module) -> Collection[str]:
        available = self.files.specs.keys() | unsaved_tensors(model).keys()
        for key, names in MetaModel(model).names.items():
            if available.isdisjoint(names):
                raise ValueError(f"{self.files.folder} has no tensor {key}. {DAMAGE_HINT}")
        return self.files.specs

    def read(self, model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
        return self._checkpoint.state_dict(names)

    def attention_scales(self) -> dict[str, Tensor]:
        return self._checkpoint.state_dict(name for name in self.files.specs if name.endswith(_ATTENTION_SCALES))
