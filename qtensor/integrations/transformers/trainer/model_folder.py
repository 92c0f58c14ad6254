"""Making a checkpoint a model's folder: its configs are written at once, and its weights by the worker."""

import io
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ...._compat import version_of
from ....checkpoint.async_save.model_files import MODEL_FILES_VERSION, FileTensor, ModelFiles
from ....checkpoint.buffer.model_parts import canonical_name
from ....formats.pretrained.schema import STEM, own_settings
from ....formats.pretrained.writer import split_ties, write_config, write_description
from ....io import checksums
from ....io.dcp_reader import MODEL_FILES
from ....io.folders import CONFIG, read_json
from ....models.hf.conversions import to_checkpoint
from ....models.hf.model import is_pretrained, write_configs
from ....quantization.selection import is_int8
from ..quantizer import QTensorQuantizer
from . import adapters

State = dict[str, Tensor]
Converted = dict[tuple[str, str], Tensor]  # by a file's stem, and a name in that file

_MAX_PART_SIZE = 50 * 10**9  # as in save_pretrained


class ModelFolder:
    """Describes the files that `save_pretrained` would write, as views of the tensors in a snapshot."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._signature: Any = None

    def saves_itself(self) -> bool:
        """Whether the model's class, or another library's quantizer, has its own way to write the files."""
        model = self._model
        if adapters.is_adapted(model) or not is_pretrained(model):
            return False
        is_foreign = not isinstance(getattr(model, "hf_quantizer", None), QTensorQuantizer | None)
        return is_foreign or type(model).save_pretrained is not PreTrainedModel.save_pretrained

    def write_configs(self, folder: Path) -> None:
        model = self._model
        if adapters.is_adapted(model):
            adapters.write_configs(model, folder)
        elif is_pretrained(model) and _has_int8(model):
            write_description(model, folder, {}, split_ties(model, self._state())[1], [CONFIG])
        elif is_pretrained(model):
            write_configs(model, folder)

    @torch.no_grad()
    def describe(self, *, are_shared: bool) -> ModelFiles:
        """Say what the worker is to write. This is a collective if the model is sharded."""
        state = self._state()
        self._trace(state)
        stems: dict[str, dict[str, FileTensor]] = {}
        for (stem, name), view in self._views.items():
            stems.setdefault(stem, {})[name] = view
        computed = {}
        for (stem, name), tensor in self._compute(state).items():
            source = f"{stem}:{name}"
            computed[source] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            stems.setdefault(stem, {})[name] = _view(source, computed[source])
        archive = io.BytesIO()
        torch.save(computed, archive)
        part_size = sys.maxsize if adapters.is_adapted(self._model) else _MAX_PART_SIZE
        return ModelFiles(stems, self._ties, archive.getvalue(), part_size, are_shared)

    @torch.no_grad()
    def sources(self) -> set[str]:
        """The names of the model's tensors that its files hold. This is a collective if the model is sharded."""
        self._trace(self._state())
        return set(self._sources)

    def _state(self) -> State:
        return {key: each for key, each in self._model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}

    def _trace(self, state: State) -> None:
        """Convert meta tensors, to learn which of the files' tensors are views. The others must be computed."""
        model = self._model
        layout = [(key, tensor.shape, tensor.dtype, is_int8(tensor)) for key, tensor in state.items()]
        signature = layout, repr(getattr(model, "peft_config", None))
        if signature == self._signature:
            return
        self._convert = _converter(model, state)
        placeholders = {key: _on_meta(tensor) for key, tensor in state.items()}
        try:
            with _WithoutCopies():
                converted = self._convert(placeholders)
        except (RuntimeError, NotImplementedError):  # the conversion needs values, or a copy
            converted = {}
        keys = {each.untyped_storage(): key for key, each in placeholders.items() if not version_of(each)}
        origins = {at: keys.get(tensor.untyped_storage()) for at, tensor in converted.items()}
        names = {key: f"model.{canonical_name(model, key)}" for key in state}
        packs = not adapters.is_adapted(model)  # an adapter's floats load on any base
        self._views = {
            at: _view(names[key], converted[at], packs and is_int8(state[key])) for at, key in origins.items() if key
        }
        self._sources = set(filter(None, origins.values()))
        self._needs_computing = not converted or None in origins.values()
        by_id = {id(state[key]): names[key] for key in sorted(self._sources)}
        tied = (key for key, tensor in state.items() if id(tensor) in by_id and key not in self._sources)
        self._ties = {names[key]: by_id[id(state[key])] for key in tied}
        self._signature = signature

    def _compute(self, state: State) -> Converted:
        if not self._needs_computing:
            return {}
        inputs = {key: _on_meta(tensor) if key in self._sources else tensor for key, tensor in state.items()}
        return {at: _whole(tensor) for at, tensor in self._convert(inputs).items() if at not in self._views}


def complete_manifest(folder: Path) -> None:
    """Give an int8 model's config.json the checksums of the files that the worker has written."""
    if not ((folder / MODEL_FILES).exists() and (folder / CONFIG).exists()):
        return
    config = read_json(folder, CONFIG)
    if manifest := own_settings(config):
        files = checksums.read_manifest(folder, MODEL_FILES, MODEL_FILES_VERSION)["files"]
        write_config(folder, config, manifest | {"files": files})


class _WithoutCopies(TorchFunctionMode):
    """Leaves a meta tensor's copy a view of it, so that a conversion shows where its values come from."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.contiguous, Tensor.clone, torch.clone) and args and args[0].is_meta:
            return args[0]
        return function(*args, **(kwargs or {}))


def _converter(model: Any, state: State) -> Callable[[State], Converted]:
    """Return the function from the model's state dict to its files' tensors."""
    if adapters.is_adapted(model):
        return lambda given: adapters.file_tensors(model, given)
    if not is_pretrained(model):
        return _in_model_file
    kept = split_ties(model, state)[0].keys()
    if _has_int8(model):  # whose files have the model's own names
        return lambda given: _in_model_file({key: given[key] for key in kept})
    saved = [key for key in kept if key not in (model._keys_to_ignore_on_save or ())]
    return lambda given: _in_model_file(to_checkpoint(model, {key: _whole(given[key]) for key in saved}))


def _in_model_file(state: Mapping[str, Tensor]) -> Converted:
    return {(STEM, name): tensor for name, tensor in state.items()}


def _view(source: str, tensor: Tensor, is_packed: bool = False) -> FileTensor:
    offset = int(tensor.storage_offset())
    return FileTensor(source, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, is_packed)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _has_int8(model: Any) -> bool:
    return any(map(is_int8, model.parameters()))
