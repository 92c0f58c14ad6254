"""The names of the native format, and reading a folder of it."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ...io.checksums import check_configs, read_manifest
from ...io.folders import parsing
from ...io.safetensors_reader import TensorFiles
from .state_tree import StateDecoder

FORMAT, VERSION = "qtensor", 2
STEM = "qtensor_state"  # not "model": other loaders must fail on it, rather than start from random weights
MANIFEST = f"{STEM}.json"


class NativeCheckpoint(NamedTuple):
    kind: str  # "model" or "optimizer"
    state: dict[str, Any]
    buffers: dict[str, Tensor]  # the non-persistent ones, which a model on the meta device needs too
    files: TensorFiles
    version: int


def read(folder: Path, *, copy: bool = True) -> NativeCheckpoint:
    """Verify a folder's checksums and decode it. Without `copy`, the tensors are memory-mapped from the files."""
    manifest = read_manifest(folder, MANIFEST, VERSION)
    with parsing(folder / MANIFEST):
        files = TensorFiles.verified(folder, manifest["files"])
        decode = StateDecoder(files, copy=copy).decode
        state, buffers = {**decode(manifest["state"])}, {**decode(manifest["buffers"])}
        return NativeCheckpoint(manifest["kind"], state, buffers, files, manifest["version"])


def verify_configs(folder: Path) -> None:
    """Verify the files that `from_pretrained` builds the model from. Version 1 has no checksums of them."""
    manifest = read_manifest(folder, MANIFEST, VERSION)
    if_edited = "open the folder with qtensor.from_pretrained(folder, verify_config=False), and save it again"
    with parsing(folder / MANIFEST):
        check_configs(folder, manifest.get("configs", {}), if_edited)


def kind_of(model: object) -> str:
    """The manifest's `kind` for a model or an optimizer."""
    if not isinstance(model, nn.Module | Optimizer):
        raise TypeError(f"Pass a model or an optimizer first, and then the folder: this is a {type(model).__name__}.")
    return "model" if isinstance(model, nn.Module) else "optimizer"
