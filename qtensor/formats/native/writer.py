"""`save`, which writes the native format."""

import os
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...io.atomic import write_folder
from ...io.checksums import config_checksums, write_manifest
from ...io.folders import CONFIG
from ...io.safetensors_reader import FileRecords
from ...io.safetensors_writer import MAX_PART_SIZE, size_of, write_tensors
from ...models.hf.model import GENERATION_CONFIG, copy_remote_code, is_pretrained, write_configs
from ...models.module_view import unwrap
from .reader import FORMAT, MANIFEST, STEM, VERSION, kind_of
from .state_tree import StateEncoder


def save(
    model: nn.Module | Optimizer,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    max_part_size: int = MAX_PART_SIZE,
) -> None:
    """Save a model or an optimizer's state in qtensor's own format. The folder is written atomically.

    Args:
        model: A model, quantized or not, or an optimizer.
        folder: The folder to create.
        overwrite: Whether to replace a folder that is not empty, with all that is in it.
        max_part_size: The most bytes in one file, unless a single tensor is larger.
    """
    writer = NativeWriter(model)
    write_folder(
        Path(folder), lambda staged: writer.write(staged, max_part_size), overwrite=overwrite, size=writer.size
    )


class NativeWriter:
    """Writes the native format. The constructor validates the state, and sets `size` to its bytes."""

    def __init__(self, model: nn.Module | Optimizer) -> None:
        kind = kind_of(model)
        self._model = model = unwrap(model) if isinstance(model, nn.Module) else model
        encoder, state = StateEncoder(), model.state_dict()
        buffers = model.named_buffers(remove_duplicate=False) if isinstance(model, nn.Module) else ()
        self._contents = {
            "kind": kind,
            "state": encoder.encode(state),
            "buffers": encoder.encode({name: buffer for name, buffer in buffers if name not in state}),
        }
        self._tensors = encoder.tensors
        self.size = size_of(self._tensors)

    def write(self, folder: Path, max_part_size: int) -> None:
        files = write_tensors(folder, STEM, self._tensors, max_part_size)
        if is_pretrained(self._model):
            copy_remote_code(self._model, folder)
        write_description(self._model, folder, files, self._contents)


def write_description(model: nn.Module | Optimizer, folder: Path, files: FileRecords, contents: dict[str, Any]) -> None:
    """Complete a folder whose tensors are written, with any config files and the manifest."""
    if is_pretrained(model):
        write_configs(model, folder)
    checksums = {"files": files, "configs": config_checksums(folder, (CONFIG, GENERATION_CONFIG))}
    write_manifest(folder / MANIFEST, {"format": FORMAT, "version": VERSION} | checksums | contents)
