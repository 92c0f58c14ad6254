"""Reading and verifying a transformers or diffusers model's folder. This needs neither library."""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...io.checksums import LaterVersionError, check_configs, check_manifest, file_blocks, tensors_checksum
from ...io.folders import CONFIG, DAMAGE_HINT, parsing, read_json
from ...io.safetensors_reader import TensorFiles, TensorSpec
from ...models.hf.model import unsaved_tensors
from ...tensors.int8.packed import check_packed, is_packed
from ...tensors.int8.weight import Int8Weight
from ..hf_checkpoint import SERVED_DTYPES
from ..reader import ATTENTION_SCALES, IF_EDITED, FolderReader
from ..weights import OWN_FORMAT, VERSION, read_packed
from .schema import COPIED_KEY, COPIED_VERSION, DIFFUSERS_STEM, SETTINGS_KEY, STEM, WeightNames, own_settings

_V1_FORMAT = "qtensor save_pretrained"
_V1_CHECKSUMS = "qtensor.checksums"  # in each file's metadata, unless another tool has rewritten the file


class PretrainedReader(FolderReader):
    """Safetensors files that hold a model's tensors under its own names.

    Args:
        folder: The folder.
        names: The weights' files, if `from_pretrained` has chosen them. It may then have a config from elsewhere.
    """

    is_own = True
    _stems = (STEM, DIFFUSERS_STEM, f"{STEM}.*", f"{DIFFUSERS_STEM}.*")  # the last two are variants

    def __init__(self, folder: Path, names: Sequence[str] | None = None) -> None:
        super().__init__(folder)
        config = read_json(folder, CONFIG) if (folder / CONFIG).exists() else {}
        self._manifest = own_settings(config) or {"version": 1}
        check_manifest(self._manifest, VERSION, folder / CONFIG)
        self.version = self._manifest["version"]
        self.format = _V1_FORMAT if self.version == 1 else OWN_FORMAT
        self._v1_checksums: dict[str, str | None] = {}
        self._extras, self._run_dtypes = _copied(self._manifest, folder / CONFIG)
        if self.version == 1:
            self._open_v1(names)
            return
        with parsing(folder / CONFIG):
            self.files = TensorFiles.verified(folder, self._manifest["files"])
        strays = set(names or _listed_files(folder, self._manifest["files"])) ^ self._manifest["files"].keys()
        if strays:
            raise ValueError(f"{folder} is incomplete or mixes two saves, as {min(strays)} shows. {DAMAGE_HINT}")

    def stored_names(self, model: nn.Module) -> Collection[str]:
        own = model.state_dict(keep_vars=True)
        available = self.files.specs.keys() | unsaved_tensors(model).keys()
        stored = {id(own[name]) for name in own.keys() & available}
        for name, tensor in own.items():
            if id(tensor) not in stored:
                raise ValueError(f"{self.folder} has no tensor {name}. {DAMAGE_HINT}")
        return self.files.specs

    def read(self, model: nn.Module, names: Collection[str] | None = None) -> dict[str, Any]:
        if names is not None:
            return {name: self._read(name) for name in names}
        ties: dict[str, str] = self._manifest.get("ties", {})
        state = self.read(model, [name for name in self.files.specs if name not in ties and name not in self._extras])
        with parsing(self.folder / CONFIG):
            return unsaved_tensors(model) | state | {name: state[stored] for name, stored in ties.items()}

    def can_read_experts(self, model: nn.Module, name: str) -> bool:
        return name not in self._run_dtypes

    def smoothing_of(self, model: nn.Module, name: str) -> Tensor | None:
        stack = self._view(name)
        return stack.smoothing if isinstance(stack, Int8Weight) else None

    def read_experts(self, model: nn.Module, name: str, experts: range) -> Tensor:
        return self._view(name)[experts.start : experts.stop].clone()

    def extras(self, model: nn.Module) -> dict[str, TensorSpec]:
        return {key: spec for key, spec in self.files.specs.items() if key in self._extras}

    def float_dtypes(self, model: nn.Module) -> dict[str, torch.dtype]:
        return {name: self.files.spec(name).dtype for name in self._run_dtypes}

    def attention_scales(self) -> dict[str, Tensor]:
        return {name: self._view(name).clone() for name in self.files.specs if name.endswith(ATTENTION_SCALES)}

    def buffers(self) -> dict[str, Tensor]:
        with parsing(self.folder / CONFIG):
            files = TensorFiles.verified(self.folder, self._manifest.get("buffers", {}))
        return {name: files.read(name) for name in files.specs}

    def verify_configs(self) -> None:
        with parsing(self.folder / CONFIG):
            check_configs(self.folder, self._manifest.get("configs", {}), IF_EDITED, without=SETTINGS_KEY)

    def verify(self) -> list[str]:
        self.verify_configs()
        self.buffers()
        is_covered = self.version != 1 or self._v1_checksums
        return ["checksums" if is_covered else "checksums of the int8 weights", "scales"]

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((key, self._view(key)) for key in self.files.specs if key not in self._extras)

    def _read(self, key: str) -> Tensor:
        tensor = self._view(key)
        tensor = tensor.clone() if isinstance(tensor, Int8Weight) else self.files.read(key)  # a map's pages count too
        return tensor.to(self._run_dtypes.get(key, tensor.dtype))

    def _view(self, key: str) -> Tensor:
        """Return a verified tensor. It is memory-mapped, and unmapped when dropped."""
        tensor, name = self.files.view(key), f"{key} in {self.folder}"
        if self._v1_checksums:
            checksum = None if is_packed(tensor) else tensors_checksum({key: tensor})
            if self._v1_checksums.get(key, "absent") != checksum:
                raise self.files.error(key, "does not match its checksum")
        if not is_packed(tensor):
            return tensor
        if self.version == 1:
            check_packed(tensor, name)
        return read_packed(tensor, name)

    def _open_v1(self, names: Sequence[str] | None) -> None:
        self.files = TensorFiles(self.folder, names) if names else self.find_files(self.folder)
        try:
            self._v1_checksums = dict(json.loads(self.files.metadata.get(_V1_CHECKSUMS, "{}")))
        except (RecursionError, TypeError, ValueError):
            raise ValueError(f"The checksums in {self.folder} are damaged. {DAMAGE_HINT}") from None


def config_with_manifest(folder: Path) -> dict[str, Any] | None:
    """Return a folder's config if it has an intact manifest, whose weights are there. They are not read."""
    try:
        config = read_json(folder, CONFIG)
        manifest = own_settings(config) or {}
        check_manifest(manifest, VERSION, folder)
        file_blocks(folder, manifest["files"])
    except (KeyError, OSError, ValueError):
        return None
    return config


def _copied(manifest: dict[str, Any], path: Path) -> tuple[set[str], dict[str, torch.dtype]]:
    """The names of the extras, and the dtype to run in for each tensor that is stored in another."""
    if COPIED_KEY not in manifest:
        return set(), {}
    with parsing(path):
        copied = manifest[COPIED_KEY]
        if copied["version"] > COPIED_VERSION:
            raise LaterVersionError(f"{path} has version {copied['version']} of {COPIED_KEY!r}. Upgrade qtensor.")
        return set(copied["extras"]), {name: SERVED_DTYPES[dtype] for name, dtype in copied["dtypes"].items()}


def _listed_files(folder: Path, recorded: Collection[str]) -> set[str]:
    """The files that other loaders would take for the weights: a single one, and the parts in an index."""
    naming = WeightNames.of_file(min(recorded, default=STEM))
    names = {name for name in [f"{naming.prefix}.safetensors"] if (folder / name).exists()}
    index = folder / naming.index_file
    if index.exists():
        with parsing(index):
            names.update(read_json(folder, index.name)["weight_map"].values())
    return names
