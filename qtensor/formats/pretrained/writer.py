"""Writing a transformers or diffusers model's folder, for `save`, `save_pretrained` and `qtensor quantize`."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..._compat import non_persistent_buffers
from ...io.checksums import CHECKSUM, FileRecords, config_checksums, json_checksum, with_checksum
from ...io.folders import CONFIG, read_json, write_json
from ...io.safetensors_reader import INDEX_SUFFIX
from ...io.safetensors_writer import size_of
from ...models.diffusion import is_diffusers_model
from ...models.hf.loading import QUANT_METHOD, locate_tensor
from ...models.hf.model import GENERATION_CONFIG, write_configs
from ...models.offloading import stored_value
from ...tensors.int8.weight import Int8Weight
from ..inventory import drafts_behind
from ..weights import VERSION, check_dense, check_materialized, check_scales, memory_of, stored_specs, write_weights
from .schema import (
    BUFFERS_STEM,
    COPIED_KEY,
    COPIED_VERSION,
    DIFFUSERS_STEM,
    GUARD,
    SETTINGS_KEY,
    STEM,
    WeightNames,
    add_guard,
    is_diffusers_config,
)

CONFIGS = (CONFIG, GENERATION_CONFIG)


class PretrainedWriter:
    """Writes a whole model, with its source's draft layers.

    The constructor validates its state dict, or `state`, and sets `size` to the bytes to write.
    """

    def __init__(self, model: Any, state: Mapping[str, Tensor] | None = None) -> None:
        self._model = model
        state = model.state_dict() if state is None else state
        # All names of an offloaded tensor are one parameter of the model, but not one entry of its state dict.
        state = {key: getattr(*locate_tensor(model, key)) if value.is_meta else value for key, value in state.items()}
        for key, tensor in state.items():
            check_materialized(key, self._read_offloaded(key) if tensor.is_meta else tensor)
            check_dense(key, tensor)
        self._tensors, self._ties = split_ties(model, state)
        for key, tensor in self._tensors.items():
            if isinstance(tensor, Int8Weight):
                self._tensors[key] = self._read_offloaded(key) if tensor.is_meta else tensor
                check_scales(key, self._tensors[key])
        self._drafts = {} if is_diffusers_model(model) else drafts_behind(model)
        self._tensors = self._drafts | self._tensors
        self.size = size_of(stored_specs(self._tensors))

    def write(
        self, folder: Path, max_part_size: int, checked: Sequence[str] = CONFIGS, *, variant: str | None = None
    ) -> None:
        """`checked` names the config files that get a checksum."""
        names = weight_names(self._model, variant)
        files = write_named(folder, names, self._tensors, max_part_size, self._read_offloaded)
        write_description(self._model, folder, files, self._ties, checked, extras=self._drafts)

    def _read_offloaded(self, key: str) -> Tensor:
        return stored_value(*locate_tensor(self._model, key))


def weight_names(model: Any, variant: str | None = None) -> WeightNames:
    return WeightNames(DIFFUSERS_STEM if is_diffusers_model(model) else STEM, variant)


def write_named(
    folder: Path, names: WeightNames, tensors: Mapping[str, Tensor], max_part_size: int, read: Callable[[str], Tensor]
) -> FileRecords:
    """Write a model's weights. `read` gives the values of those on the meta device."""
    files = write_weights(folder, names.prefix, tensors, max_part_size, read)
    if names.variant and len(files) > 1:
        (folder / (names.prefix + INDEX_SUFFIX)).rename(folder / names.index_file)
    return files


def split_ties(model: Any, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors to store, and for each further name of a tied one, the name that is read in its place.

    A tie that the config does not declare is stored under both names, since transformers would not restore it.
    """
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        groups[memory_of(tensor)].append(name)
    declared = {} if is_diffusers_model(model) else model.get_expanded_tied_weights_keys(all_submodels=True)
    implied = {name for names in groups.values() for name in names if declared.get(name) in set(names) - {name}}
    ties: dict[str, str] = {}
    for names in groups.values():
        first = next(name for name in names if name not in implied)
        ties |= {name: first for name in names if name != first}
    return {name: tensor for name, tensor in state.items() if name not in implied}, ties


def write_description(
    model: Any,
    folder: Path,
    files: FileRecords,
    ties: Mapping[str, str],
    checked: Sequence[str] = CONFIGS,
    *,
    extras: Collection[str] = (),
    dtypes: Mapping[str, str] | None = None,
) -> None:
    """Complete a folder whose weights are written: the non-persistent buffers, the configs and the manifest."""
    buffers = {
        name: buffer
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if not buffer.is_meta and _is_non_persistent(*locate_tensor(model, name))
    }
    manifest = {
        "quant_method": QUANT_METHOD,
        "version": VERSION,
        "files": files,
        "buffers": write_weights(folder, BUFFERS_STEM, buffers, sys.maxsize) if buffers else {},
        "ties": dict(sorted(ties.items())),
    }
    if extras or dtypes:
        manifest[COPIED_KEY] = {"version": COPIED_VERSION, "extras": sorted(extras), "dtypes": dtypes or {}}
    if is_diffusers_model(model):
        config = json.loads(model.to_json_string())
        write_json(folder / CONFIG, {key: value for key, value in config.items() if key != SETTINGS_KEY})
    else:
        write_configs(model, folder)
    manifest["configs"] = config_checksums(folder, checked)
    write_config(folder, read_json(folder, CONFIG), manifest)


def _is_non_persistent(module: nn.Module, name: str) -> bool:
    return name in non_persistent_buffers(module)


def write_config(folder: Path, config: dict[str, Any], manifest: dict[str, Any]) -> None:
    """Write config.json with the guard and the manifest, whose checksums of that file and of itself are renewed."""
    config.pop(SETTINGS_KEY, None)
    if not is_diffusers_config(config):  # diffusers itself refuses a method that it does not know
        add_guard(config, GUARD)
    manifest.pop(CHECKSUM, None)
    manifest["configs"][CONFIG] = json_checksum(config)
    write_json(folder / CONFIG, config | {SETTINGS_KEY: with_checksum(manifest)})
