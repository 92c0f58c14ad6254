"""The files that go with a model's weights, such as its tokenizer, and that the commands copy."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..io.folders import CONFIG, file_in, parsing, read_json_value
from .ascend.schema import description_name
from .native.reader import MANIFEST

_MODULES = "modules.json"  # sentence-transformers lists its pooling and dense layers there
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf", ".onnx", ".distcp")


def side_files(folder: Path) -> list[str]:
    """List all but the model's weights and what describes them, hidden files, and subfolders with other weights.

    The modules of a sentence-transformers model are listed whole. A link that leads out of the folder raises an error.
    """
    modules = [folder / name for name in module_folders(folder)]
    names = []
    for parent, subfolders, files in os.walk(folder):
        is_module = any(Path(parent).is_relative_to(module) for module in modules)
        if Path(parent) != folder and not is_module and any(map(_is_weights, files)):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        kept = (name for name in files if not name.startswith(".") and (is_module or not _is_weights(name)))
        names += [str(Path(parent, name).relative_to(folder)) for name in kept]
    for name in names:
        file_in(folder, name)
    return sorted(set(names) - {CONFIG, MANIFEST, description_name(folder)})


def module_folders(folder: Path) -> list[str]:
    """The subfolders that hold a sentence-transformers model's other modules."""
    if not (folder / _MODULES).exists():
        return []
    with parsing(folder / _MODULES):
        names = [module["path"] for module in read_json_value(folder, _MODULES) if Path(module["path"]).parts]
    for name in names:
        if Path(name).is_absolute() or folder.resolve() not in (folder / name).resolve().parents:
            raise ValueError(f"{name!r} in {folder / _MODULES} is not a subfolder. Put the module in the folder.")
    return names


def copy_files(source: Path, names: Iterable[str], destination: Path) -> None:
    """Copy those of the files that `destination` lacks."""
    for name in names:
        if not (destination / name).exists():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file_in(source, name), destination / name)


def _is_weights(name: str) -> bool:
    return name.lower().removesuffix(".index.json").endswith(_WEIGHT_SUFFIXES)
