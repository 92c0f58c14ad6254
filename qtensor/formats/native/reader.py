"""The names of the native format, and reading a folder of it."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ...io.folders import parsing, read_manifest
from ...io.safetensors_reader import TensorFiles
from .state_tree import StateDecoder

FORMAT, VERSION = "qtensor", 1
STEM = "qtensor_state"  # not "model": other loaders must fail on it, rather than start from random weights
MANIFEST = f"{STEM}.json"


class NativeCheckpoint(NamedTuple):
    kind: str  # "model" or "optimizer"
    state: dict[str, Any]
    buffers: dict[str, Tensor]  # the non-persistent ones, which a model on the meta device needs too
    files: TensorFiles


def read(folder: Path, *, copy: bool = True) -> NativeCheckpoint:
    """Verify a folder's checksums and decode it. Without `copy`, the tensors are memory-mapped from the files."""
    manifest = read_manifest(folder, MANIFEST, VERSION)
    with parsing(folder / MANIFEST):
        files = TensorFiles.verified(folder, manifest["files"])
        decode = StateDecoder(files, copy=copy).decode
        return NativeCheckpoint(manifest["kind"], {**decode(manifest["state"])}, {**decode(manifest["buffers"])}, files)


def kind_of(model: object) -> str:
    """The manifest's `kind` for a model or an optimizer."""
    if not isinstance(model, nn.Module | Optimizer):
        raise TypeError(f"Pass a model or an optimizer first, and then the folder: this is a {type(model).__name__}.")
    return "model" if isinstance(model, nn.Module) else "optimizer"
