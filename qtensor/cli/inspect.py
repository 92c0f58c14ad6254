"""Summarize a checkpoint, and verify it."""

import argparse
import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ..attention.scale_files import load_scales
from ..checkpoint.async_save import manifest as async_manifest
from ..formats.comfy import schema as comfy
from ..formats.comfy.reader import ComfyReader
from ..formats.detection import reader_class
from ..formats.hub import pipeline_index, pipeline_models
from ..formats.pretrained.reader import PretrainedReader
from ..formats.pretrained.schema import is_diffusers_config, own_settings
from ..formats.reader import StoredFolder, named_tensors
from ..formats.weights import check_scales
from ..io import dcp_reader
from ..io.folders import CONFIG, DAMAGE_HINT, existing_folder, read_json
from ..io.safetensors_reader import TensorFiles, dtype_name
from ..quantization.measured import Int8MeasuredConfig
from ..tensors.int8.weight import Int8Weight
from ..tensors.quantized import QuantizedTensor
from . import adapters, options
from .terminal import print_table, readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=options.path, metavar="PATH", help="a checkpoint folder or file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    summary = inspect(arguments.path)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(summary), indent=2))
        return
    rows = {
        "path": summary.path,
        "format": summary.format + (f", version {summary.format_version}" if summary.format_version else ""),
        "architecture": summary.architecture,
        "ranks": summary.tensor_parallel_size,
        "size": f"{readable_size(summary.bytes)} in {summary.files} {'file' if summary.files == 1 else 'files'}",
        "tensors": _format_counts(summary.tensors) + (" on each rank" if summary.tensor_parallel_size else ""),
        "int8 layers": _format_counts(summary.int8_layers),
        "verified": ", ".join(summary.verified),
    }
    print_table({label: value for label, value in rows.items() if value})


def _format_counts(counts: dict[str, int]) -> str:
    return "; ".join(f"{count} {name}" for name, count in counts.items())


@dataclass
class Inspection:
    """The result of `inspect`. Its fields are the keys of `qtensor inspect --json`."""

    path: str
    format: str
    format_version: int | None = None
    architecture: str | None = None
    tensor_parallel_size: int | None = None
    files: int = 0  # of weights
    bytes: int = 0
    tensors: dict[str, int] = field(default_factory=dict)  # counts by dtype or by quantized class
    int8_layers: dict[str, int] = field(default_factory=dict)  # counts by scheme
    verified: list[str] = field(default_factory=list)

    def add_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.files += 1
            self.bytes += path.stat().st_size

    def add_tensors(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Verify and count tensors. A repeated name is another chunk of the same tensor."""
        kinds, schemes = {}, {}
        for name, tensor in tensors:
            check_scales(f"{name} in {self.path}", tensor)
            kinds[name] = tensor._kind if isinstance(tensor, QuantizedTensor) else dtype_name(tensor.dtype)
            if isinstance(tensor, Int8Weight):
                schemes[name] = "static" if tensor.is_static else "dynamic"
        self.tensors, self.int8_layers = _counts(kinds.values()), _counts(schemes.values())


def inspect(path: Path) -> Inspection:
    """Summarize and verify a checkpoint folder or file. Raise at the first error."""
    if path.is_file():
        return _safetensors_file(path) if path.suffix.lower() == ".safetensors" else _torch_file(path)
    folder = existing_folder(path)
    if adapters.is_adapter(folder):
        return _adapter(folder)
    if pipeline_models(folder):
        return _pipeline(folder)
    if (folder / CONFIG).exists() and is_diffusers_config(read_json(folder, CONFIG)):
        return _pipeline_part(folder)
    is_dcp = (folder / dcp_reader.METADATA).exists() or any(folder.glob("*.distcp"))
    summary = _dcp(folder) if is_dcp else _model_folder(reader_class(folder)(folder))
    if (folder / CONFIG).exists() or summary.tensor_parallel_size:
        names = read_json(folder, CONFIG).get("architectures")
        summary.architecture = str(names[0]) if isinstance(names, list) and names else None
    return summary


def _model_folder(stored: StoredFolder) -> Inspection:
    summary = Inspection(str(stored.folder), stored.format, stored.version, verified=stored.verify())
    summary.tensor_parallel_size = stored.world_size
    summary.add_files(stored.weight_paths())
    summary.add_tensors(stored.stored_tensors())
    summary.int8_layers |= sorted(stored.scheme_counts().items())
    return summary


def _pipeline(folder: Path) -> Inspection:
    index = pipeline_index(folder)
    parts = [_pipeline_part(folder / name) for name in pipeline_models(folder)]
    summary = Inspection(str(folder), "diffusers pipeline", architecture=str(index.get("_class_name")))
    summary.files, summary.bytes = sum(part.files for part in parts), sum(part.bytes for part in parts)
    summary.tensors = _counts(kind for part in parts for kind in Counter(part.tensors).elements())
    summary.int8_layers = _counts(scheme for part in parts for scheme in Counter(part.int8_layers).elements())
    summary.verified = [f"{Path(part.path).name} ({', '.join(part.verified)})" for part in parts]
    return summary


def _pipeline_part(folder: Path) -> Inspection:
    config = read_json(folder, CONFIG)
    if own_settings(config):
        summary = _model_folder(PretrainedReader(folder))
    else:
        summary = Inspection(str(folder), "safetensors", verified=["headers"])
        files = [TensorFiles(folder, [path.name]) for path in folder.glob("*.safetensors")]  # variants repeat names
        if not files and not any(folder.glob("*.bin")):  # which the command copies, unread
            raise FileNotFoundError(f"{folder} has no weights. {DAMAGE_HINT}")
        summary.add_files(path for each in files for path in each.paths)
        summary.tensors = _counts(dtype_name(spec.dtype) for each in files for spec in each.specs.values())
    summary.architecture = str(config.get("_class_name"))
    return summary


def _adapter(folder: Path) -> Inspection:
    kind = read_json(folder, adapters.ADAPTER_CONFIG).get("peft_type")
    summary = Inspection(str(folder), f"PEFT adapter ({kind})", verified=["headers"])
    files = adapters.adapter_files(folder)
    summary.add_files(files.paths)
    summary.tensors = _counts(dtype_name(spec.dtype) for spec in files.specs.values())
    return summary


def _dcp(folder: Path) -> Inspection:
    if (folder / async_manifest.MANIFEST).exists():
        async_manifest.verify_folder(folder)
    checkpoint = dcp_reader.DcpFolder(folder)
    summary = Inspection(str(folder), "torch.distributed.checkpoint", verified=["checksums", "shapes", "scales"])
    summary.add_files(checkpoint.paths)
    summary.add_tensors(checkpoint.chunks())
    return summary


def _safetensors_file(path: Path) -> Inspection:
    real = path.resolve()  # the user named this file, so its link may be followed
    summary = Inspection(str(path), "safetensors", verified=["headers"])
    files = TensorFiles(real.parent, [real.name])
    summary.tensors = _counts(dtype_name(spec.dtype) for spec in files.specs.values())
    summary.add_files([path])
    readers: dict[str, Any] = {"qtensor.calibration": Int8MeasuredConfig.load, "qtensor.attention_scales": load_scales}
    for format in readers.keys() & files.metadata.keys():
        readers[format](path)
        summary.format, summary.verified = format, ["headers", "scales"]
    if comfy.VERSION_KEY in files.metadata:
        ComfyReader(path)
        summary.format, summary.format_version, summary.verified = comfy.FORMAT, comfy.VERSION, ["headers", "markers"]
        summary.int8_layers = _counts("dynamic" for key in files.specs if key.endswith(comfy.MARKER))
    return summary


def _torch_file(path: Path) -> Inspection:
    with path.open("rb") as file:
        if not dcp_reader.is_intact_archive(file):
            raise ValueError(f"{path} is damaged, or is neither safetensors nor from torch.save. {DAMAGE_HINT}")
        contents = dcp_reader.load_weights(file, path)
    summary = Inspection(str(path), "torch.save", verified=["checksums", "scales"])
    summary.add_files([path])
    summary.add_tensors(named_tensors(contents))
    if isinstance(contents, dict) and contents and all(re.fullmatch(r"layer_\d+", str(key)) for key in contents):
        load_scales(path)
    return summary


def _counts(names: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items()))
