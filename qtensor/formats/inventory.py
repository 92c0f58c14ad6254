"""Accounting for every tensor of a source folder, for all writers.

A tensor either has a place in the model, or is an *extra*, such as a draft layer or a value head. The reader has
refused those that cannot be interpreted. Extras are copied, and so is each float tensor that the work left unchanged.
"""

import contextlib
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ..io.folders import CONFIG, read_json
from ..io.safetensors_reader import TensorSpec
from ..io.safetensors_writer import size_of
from ..models.hf.model import empty_model, source_folder
from ..models.meta_model import MetaModel
from ..tensors.int8.weight import Int8Weight
from .detection import open_reader, reader_class
from .drafts import block_count, draft_count, draft_module
from .foreign_codes import ForeignCodesError
from .hf_checkpoint import SERVED_DTYPES
from .reader import FolderReader
from .side_files import MODULES, copy_files, side_files

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".ckpt", ".onnx", ".npy", ".npz")


class Inventory:
    """What an output must take from a folder, beyond the state of the model that was read from it.

    Args:
        model: The model. Its values are not read.
        reader: Its folder, or None if it has none.
        is_cast: Whether the model was given a dtype on request, or for an engine.

    Attributes:
        extras: The dtype and shape of each extra, by its stored name.
    """

    def __init__(self, model: Any, reader: FolderReader | None, *, is_cast: bool = False) -> None:
        self._model, self._reader, self.is_cast = model, reader, is_cast
        self._config = read_json(reader.folder, CONFIG) if reader else {}
        self.extras: dict[str, TensorSpec] = reader.extras(model) if reader else {}

    @classmethod
    def behind(cls, model: Any) -> Self:
        """The inventory of the folder that a live model was loaded from, as far as it still belongs to the model."""
        folder = source_folder(model.config)
        try:
            if folder is not None:
                return cls._of_live_model(model, open_reader(folder))
        except ForeignCodesError:  # transformers has taken them for weights
            raise
        except (OSError, ValueError):  # it loads more than we read: pickles, and other schemes that it dequantizes
            pass
        if model.config.name_or_path and draft_count(model.config.to_dict()):
            warnings.warn(
                f"The draft layers of {model.config.name_or_path} are left out, since its weights cannot be read "
                "as floats in safetensors files on this machine. An export will announce no draft.",
                stacklevel=1,
            )
        return cls(model, None)

    @classmethod
    def _of_live_model(cls, model: Any, reader: FolderReader) -> Self:
        source = read_json(reader.folder, CONFIG)
        inventory = cls(model, reader, is_cast=model.dtype != (reader.dtype or _stated_dtype(source)))
        # Whoever loaded another class, or removed some blocks, chose to do without the rest.
        kept = {key for key in inventory.extras if inventory.draft_module(key)}
        if inventory.extras.keys() - kept and source.get("architectures") == [type(model).__name__]:
            kept |= reader.extras(empty_model(reader.folder, model.dtype, kind=type(model))).keys()
        if not model.can_generate() or block_count(source) != block_count(model.config.to_dict()):
            kept = {key for key in kept if not inventory.draft_module(key)}
        inventory.extras = {key: spec for key, spec in inventory.extras.items() if key in kept}
        return inventory

    @property
    def nbytes(self) -> int:
        """The size of the extras, and of the files that a command copies."""
        if self._reader is None:
            return 0
        folder = self._reader.folder
        return size_of(self.extras) + sum((folder / name).stat().st_size for name in side_files(folder))

    @property
    def companions(self) -> list[str]:
        """The files of what runs beside the model: a second model, or sentence-transformers' modules."""
        with contextlib.suppress(OSError, ValueError):
            names = set(side_files(self._reader.folder) if self._reader else ()) - {"training_args.bin"}
            return sorted(name for name in names if name == MODULES or name.endswith(_WEIGHT_SUFFIXES))
        return []

    def copy_files(self, destination: Path) -> None:
        assert self._reader is not None
        copy_files(self._reader.folder, side_files(self._reader.folder), destination)

    @property
    def is_embedder(self) -> bool:
        """Whether the source is a sentence-transformers folder."""
        return self._reader is not None and (self._reader.folder / MODULES).exists()

    @property
    def may_have_draft(self) -> bool:
        """Whether an output may hold a draft: among the extras, under whatever name, or in the model itself."""
        config = self._model.config.to_dict()
        return bool(self.extras) or any(draft_module(key, config) for key in self._model.state_dict(keep_vars=True))

    def draft_module(self, key: str) -> str | None:
        return draft_module(key, self._config)

    def view_extra(self, key: str) -> Tensor:
        assert self._reader is not None
        return self._reader.view_extra(key)

    def view_extras(self) -> dict[str, Tensor]:
        return {key: self.view_extra(key) for key in self.extras}

    def as_stored(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return those float tensors of `state` whose stored dtype is known, in that dtype.

        One that was cast when it was read gets the source's bits back. It is left out if it has changed since.
        """
        found = {}
        for name, tensor in state.items():
            if name not in self._stored or type(tensor.detach()) is not Tensor:
                continue
            stored_name, dtype = self._stored[name]
            if tensor.dtype == dtype:
                found[name] = tensor
                continue
            assert self._reader is not None
            original = self._reader.read_uncast(self._model, stored_name)
            if torch.equal(original.to(tensor.dtype), tensor.cpu()):
                found[name] = original
        return found

    def unquantized(self, name: str, weight: Int8Weight) -> Tensor:
        """Return an int8 weight as floats: those of the source if it is still their quantization."""
        if self._reader is not None and name in self._stored:
            original = self._reader.read_uncast(self._model, self._stored[name][0]).to(weight.device, weight.dtype)
            if original.shape == weight.shape:
                settings: Any = {field: getattr(weight, field) for field in ("smoothing", "rotation", "transposed")}
                again = Int8Weight.from_float(original, **settings)
                if torch.equal(again.codes, weight.codes) and torch.equal(again.scale, weight.scale):
                    return original
        return weight.dequantize()

    @functools.cached_property
    def _stored(self) -> dict[str, tuple[str, torch.dtype]]:
        """The name that each float tensor is read by, and its stored dtype. Tied names may share one."""
        dtypes = self._reader.float_dtypes(self._model) if self._reader else {}
        stored: dict[str, tuple[str, torch.dtype]] = {}
        for names in MetaModel(self._model).names.values():
            for name in filter(dtypes.__contains__, names):
                stored |= dict.fromkeys(names, (name, dtypes[name]))
        return stored


def drafts_behind(model: Any) -> dict[str, Tensor]:
    """View the draft layers in the folder that a live model was loaded from. No fault of that folder stops a save."""
    folder = source_folder(model.config)
    if folder is not None:
        with contextlib.suppress(OSError, ValueError):  # by the headers, since opening it may verify all its bytes
            config = read_json(folder, CONFIG)
            if not any(draft_module(key, config) for key in reader_class(folder).find_files(folder).specs):
                return {}
    try:
        inventory = Inventory.behind(model)
        return {key: inventory.view_extra(key) for key in inventory.extras if inventory.draft_module(key)}
    except (OSError, ValueError) as error:
        warnings.warn(f"Any draft layers of {folder} are left out. {error}", stacklevel=1)
        return {}


def _stated_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    return SERVED_DTYPES.get(str(config.get("dtype")))
