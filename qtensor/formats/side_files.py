"""Accounting for every file of a source folder: it is converted, copied, or left out by name."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from ..io.folders import CONFIG, file_in, parsing, read_json, read_json_value
from ..io.safetensors_reader import INDEX_SUFFIX, TensorFiles, read_weight_map
from ..io.safetensors_writer import write_index
from .ascend.schema import description_name
from .detection import reader_class
from .hf_checkpoint import HFCheckpoint
from .native.reader import MANIFEST
from .pretrained.schema import BUFFERS_STEM, STEM

# Files at the top of the folder that hold the same weights in another format, or the state of a training run.
OTHER_FILES = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model.ot", "openvino_*", "consolidated*"),
    *("model.*.safetensors", "model.bin", "model.pt", "model.pth", "model.ckpt*"),
    *("model*.onnx*", "??coder*model*.onnx*", "*.gguf", "*.tflite", "*.nemo", "*.distcp"),
    *("optimizer.pt", "optimizer.bin", "scheduler.pt", "scheduler.bin", "scaler.pt", "rng_state*.pth"),
    *("qtensor_trainer.json", "qtensor_weights.json"),
)
OTHER_FOLDERS = (
    *("original", "onnx", "openvino", "coreml", "metal", "*.mlpackage"),
    *("checkpoint-*", "global_step*", "snapshot"),
)

# These names would be taken for the output's weights.
_STALE_FILES = ("model.safetensors*", "model-*-of-*.safetensors", "quant_model_weight*", "qtensor_state*")
MODULES = "modules.json"  # sentence-transformers lists its pooling and dense layers there
_IDENTIFYING = ("model_type", "num_hidden_layers", "hidden_size")


def side_files(folder: Path) -> list[str]:
    """List the files to copy, such as a tokenizer or a second model. A link out of the folder raises an error."""
    return _sort_files(folder)[0]


def left_out(folder: Path) -> list[str]:
    """List what is neither converted nor copied: other copies of the weights, training state, and hidden files."""
    return _sort_files(folder)[1]


def module_folders(folder: Path) -> list[str]:
    """The subfolders that hold a sentence-transformers model's other modules."""
    if not (folder / MODULES).exists():
        return []
    with parsing(folder / MODULES):
        names = [module["path"] for module in read_json_value(folder, MODULES) if Path(module["path"]).parts]
    for name in names:
        if Path(name).is_absolute() or folder.resolve() not in (folder / name).resolve().parents:
            raise ValueError(f"{name!r} in {folder / MODULES} is not a subfolder. Put the module in the folder.")
    return names


def has_pooling(folder: Path) -> bool:
    """Whether it is a sentence-transformers model that pools its tokens into an embedding."""
    if not (folder / MODULES).exists():
        return False
    with parsing(folder / MODULES):
        return any(str(module.get("type")).endswith("Pooling") for module in read_json_value(folder, MODULES))


def copy_files(source: Path, names: Iterable[str], destination: Path) -> None:
    """Copy those of the files that `destination` lacks."""
    for name in names:
        if not (destination / name).exists():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file_in(source, name), destination / name)
    _index_single_file(destination)


def _index_single_file(folder: Path) -> None:
    """Without an index, engines take every safetensors file of a folder for the model's."""
    single = f"{STEM}.safetensors"
    others = {path.name for path in folder.glob("*.safetensors")} - {single, f"{BUFFERS_STEM}.safetensors"}
    if others and (folder / single).exists():
        write_index(folder, STEM, {single: TensorFiles(folder, [single]).specs}, always=True)


def _sort_files(folder: Path) -> tuple[list[str], list[str]]:
    weights = reader_class(folder).find_files(folder)
    descriptions = (CONFIG, MANIFEST, description_name(folder), f"{BUFFERS_STEM}.safetensors")
    indexes = (path for path in folder.glob(f"*{INDEX_SUFFIX}") if _lists_any(path, weights.paths))
    converted = {*weights.paths, *indexes, *(folder / name for name in descriptions if name)}
    modules = [folder / name for name in module_folders(folder)]

    def is_left_out(path: Path) -> bool:
        if path.name.startswith("."):
            return True
        if any(path.is_relative_to(module) or module.is_relative_to(path) for module in modules):
            return False
        if path.is_dir():
            return _matches(path, OTHER_FOLDERS) or _is_earlier_output(path, folder)
        if path.parent != folder:
            return False
        return _matches(path, OTHER_FILES + _STALE_FILES) or _shares_tensors(path, weights.specs)

    copied, left = [], []
    for parent, subfolders, files in os.walk(folder):
        for path in {Path(parent, name) for name in (*subfolders, *files)} - converted:
            name = path.relative_to(folder).as_posix()
            if is_left_out(path):
                left.append(name)
                if path.is_dir():
                    subfolders.remove(path.name)
            elif not path.is_dir():
                file_in(folder, name)
                copied.append(name)
            elif path.is_symlink():
                raise ValueError(f"{path} is a link to a folder, which is not followed. Put the folder itself there.")
    return sorted(copied), sorted(left)


def _matches(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def _lists_any(index: Path, paths: Collection[Path]) -> bool:
    with contextlib.suppress(ValueError):
        return any(index.parent / name in paths for name in set(read_weight_map(index).values()))
    return False


def _is_earlier_output(subfolder: Path, folder: Path) -> bool:
    """Whether it holds this model, converted. A float one of the same shape may be another, such as a reward model."""
    with contextlib.suppress(OSError, ValueError):
        ours, theirs = read_json(folder, CONFIG), read_json(subfolder, CONFIG)
        is_alike = all(ours.get(key) == theirs.get(key) for key in _IDENTIFYING)
        return is_alike and reader_class(subfolder) is not HFCheckpoint
    return False


def _shares_tensors(path: Path, keys: Collection[str]) -> bool:
    """Engines read every safetensors file of a folder, so such a file would overwrite the output's tensors."""
    if path.suffix != ".safetensors":
        return False
    with contextlib.suppress(ValueError):
        return not TensorFiles(path.parent, [path.name]).specs.keys().isdisjoint(keys)
    return False
