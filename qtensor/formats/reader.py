"""The interface through which a folder of any format is read."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..io.safetensors_reader import TensorFiles, TensorSpec
from ..quantization.attention_scales import SCALE_NAMES
from ..tensors.int8.weight import Int8Weight

ATTENTION_SCALES = tuple(f".{name}" for name in SCALE_NAMES)  # how the keys of an int8 cache's scales end
IF_EDITED = "open the folder with qtensor.from_pretrained(folder, verify_config=False), and save it again"


class StoredFolder(ABC):
    """An open folder of any format. Opening it verifies the headers of `files`, and any checksums of them."""

    format: str
    files: TensorFiles
    version: int | None = None  # of one of qtensor's formats
    is_own = False  # whether it holds int8 weights as qtensor runs them, and not as an engine does
    world_size: int | None = None  # of per-rank shards
    _stems: tuple[str, ...] = ("model",)  # what the names of those files may begin with

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def find_files(cls, folder: Path) -> TensorFiles:
        """Open the files of a whole model's weights by their names, with no check of their contents."""
        return TensorFiles.find(folder, cls._stems)

    @abstractmethod
    def verify(self) -> list[str]:
        """Verify all that reading `stored_tensors` does not, and name the checks that the two make."""

    def verify_configs(self) -> None:  # noqa: B027
        """Raise if a file that the model is built from has changed since the save."""

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor, memory-mapped."""
        return ((key, self.files.view(key)) for key in self.files.specs)

    def weight_paths(self) -> list[Path]:
        return self.files.paths

    def scheme_counts(self) -> Mapping[str, int]:
        """Count by scheme the int8 layers that `stored_tensors` yields as plain tensors."""
        return {}


class FolderReader(StoredFolder):
    """A folder that holds a whole model or optimizer. Names are those of the model, which may be on the meta device."""

    kind = "model"  # or "optimizer"
    dtype: torch.dtype | None = None  # to build the model in. None stands for its config's.

    @functools.cached_property
    def is_quantized(self) -> bool:
        return bool(self.scheme_counts()) or any(isinstance(tensor, Int8Weight) for _, tensor in self.stored_tensors())

    @abstractmethod
    def stored_names(self, model: nn.Module) -> Collection[str]:
        """Return the names that have a tensor of their own. Raise if one of the model's is stored under none."""

    @abstractmethod
    def read(self, model: Any, names: Collection[str] | None = None) -> dict[str, Any]:
        """Read these tensors, or by default the whole state dict. Of a tied weight's names, one may stand for all."""

    def can_read_experts(self, model: nn.Module, name: str) -> bool:
        """Whether `read_experts` can read part of this stack of experts without the rest."""
        return False

    def smoothing_of(self, model: nn.Module, name: str) -> Tensor | None:
        """The smoothing of a stack that `read_experts` gives as int8, or None if it gives floats."""
        raise NotImplementedError

    def read_experts(self, model: nn.Module, name: str, experts: range) -> Tensor:
        """Read some experts of a stack, as `read` would give them."""
        raise NotImplementedError

    def extras(self, model: nn.Module) -> dict[str, TensorSpec]:
        """The tensors that the model has no place for, by their stored names."""
        return {}

    def view_extra(self, key: str) -> Tensor:
        return self.files.view(key)

    def float_dtypes(self, model: nn.Module) -> dict[str, torch.dtype]:
        """The stored dtype of each float tensor that `read` may cast."""
        return {}

    def read_uncast(self, model: nn.Module, name: str) -> Tensor:
        return self.files.read(name)

    def check_convertible(self) -> None:
        """Raise if the folder has something that no output would carry."""

    def attention_scales(self) -> dict[str, Tensor]:
        """Read the scales of an int8 KV cache, which are buffers that a new model does not have."""
        return {}

    def buffers(self) -> dict[str, Tensor]:
        """Read the non-persistent buffers, which a model on the meta device needs too."""
        return {}


def named_tensors(tree: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors of a nested container. Each object is visited once, since a pickle may hold cycles."""
    stack, seen = [("", tree)], set()
    while stack:
        name, node = stack.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Tensor):
            yield name.removeprefix("."), node
        elif isinstance(node, Mapping | list | tuple):
            items = node.items() if isinstance(node, Mapping) else enumerate(node)
            stack += [(f"{name}.{key}", child) for key, child in items]
