"""Our own format: any model or optimizer, exactly, as safetensors and a JSON manifest."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ...integrations.transformers import is_pretrained, unwrapped, write_configs
from ...io.atomic import replacing_folder
from ...io.folders import interpreting, read_manifest, write_json
from ...io.safetensors_reader import TensorFiles
from ...io.safetensors_writer import MAX_PART_SIZE, size_of, write_tensors
from .state_tree import Flattener, Unflattener

FORMAT, VERSION = "qtensor", 1
_STEM = "qtensor_state"  # not "model": other loaders must fail on it, rather than start from random weights
MANIFEST = f"{_STEM}.json"


class Saved(NamedTuple):
    kind: str  # "model" or "optimizer"
    state: dict[str, Any]
    buffers: dict[str, Tensor]  # those that are in no state dict, which a model on the meta device needs too
    files: TensorFiles


def save(
    model: nn.Module | Optimizer,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    max_part_size: int = MAX_PART_SIZE,
) -> None:
    """Write a model, quantized or not, or an optimizer's state. The folder appears whole or not at all.

    Args:
        overwrite: replace a folder that is not empty, and all that is in it.
        max_part_size: the most bytes in one file, unless a single tensor is larger.
    """
    writer = Writer(model)
    with replacing_folder(Path(folder), overwrite=overwrite, size=writer.size) as aside:
        writer.write(aside, max_part_size)


class Writer:
    """Making one checks that all can be written."""

    def __init__(self, model: nn.Module | Optimizer) -> None:
        kind = kind_of(model)
        self._model = model = unwrapped(model) if isinstance(model, nn.Module) else model
        flattener, state = Flattener(), model.state_dict()
        buffers = model.named_buffers(remove_duplicate=False) if isinstance(model, nn.Module) else ()
        self._contents = {
            "kind": kind,
            "state": flattener.encode(state),
            "buffers": flattener.encode({name: buffer for name, buffer in buffers if name not in state}),
        }
        self._tensors = flattener.tensors
        self.size = size_of(self._tensors)

    def write(self, folder: Path, max_part_size: int) -> None:
        records = write_tensors(folder, _STEM, self._tensors, max_part_size)
        if is_pretrained(self._model):
            write_configs(self._model, folder)
        write_json(folder / MANIFEST, {"format": FORMAT, "version": VERSION, "files": records} | self._contents)


def read(folder: Path, *, copy: bool = True) -> Saved:
    """Without `copy`, the tensors are mapped from the files."""
    manifest = read_manifest(folder, MANIFEST, VERSION)
    with interpreting(folder / MANIFEST):
        files = TensorFiles.verified(folder, manifest["files"])
        decode = Unflattener(files, copy=copy).decode
        return Saved(manifest["kind"], {**decode(manifest["state"])}, {**decode(manifest["buffers"])}, files)


def kind_of(model: object) -> str:
    if not isinstance(model, nn.Module | Optimizer):
        raise TypeError(f"Pass a model or an optimizer first, and then the folder: this is a {type(model).__name__}.")
    return "model" if isinstance(model, nn.Module) else "optimizer"
