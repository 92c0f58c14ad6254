"""Summarizing a checkpoint of any format, while verifying all of it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from ..attention.scale_files import load_scales
from ..checkpoint.async_save import manifest as async_manifest
from ..formats.engines.config_view import is_known_decoder
from ..formats.loading import open_checkpoint
from ..formats.native import reader as native
from ..formats.native.state_tree import check_scales
from ..formats.pretrained import schema as pretrained
from ..formats.pretrained.reader import PackedCheckpoint, is_packed_folder
from ..formats.vllm_shards import shard_folder
from ..io import dcp_reader
from ..io.folders import CONFIG, DAMAGE_HINT, existing_folder, read_json
from ..io.safetensors_reader import TensorFiles, dtype_name
from ..ops import FLOAT_DTYPES
from ..quantization.measured import Int8MeasuredConfig
from ..tensors.int8.weight import Int8Weight
from ..tensors.quantized import QuantizedTensor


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
    if (folder / native.MANIFEST).exists():
        summary = _native(folder)
    elif (folder / shard_folder.MANIFEST).exists():
        summary = _shards(folder)
    elif (folder / dcp_reader.METADATA).exists() or any(folder.glob("*.distcp")):
        summary = _dcp(folder)
    elif is_packed_folder(folder):
        summary = _packed(folder)
    else:
        summary = _served(folder)
    if (folder / CONFIG).exists() or summary.tensor_parallel_size:
        names = read_json(folder, CONFIG).get("architectures")
        summary.architecture = str(names[0]) if isinstance(names, list) and names else None
    return summary


def _native(folder: Path) -> Inspection:
    native.verify_configs(folder)
    saved = native.read(folder, copy=False)
    summary = Inspection(str(folder), native.FORMAT, saved.version, verified=["checksums", "scales"])
    summary.add_files(saved.files.paths)
    summary.add_tensors(_leaves(saved.state))
    return summary


def _packed(folder: Path) -> Inspection:
    checkpoint = PackedCheckpoint.open(folder)
    summary = Inspection(str(folder), pretrained.FORMAT, pretrained.VERSION, verified=["checksums", "scales"])
    summary.add_files(checkpoint.files.paths)
    summary.add_tensors(checkpoint.views())
    return summary


def _shards(folder: Path) -> Inspection:
    shards = shard_folder.ShardFolder(folder)
    shards.verify_configs()
    summary = Inspection(str(folder), f"{shards.source} shards", shards.version, verified=["checksums"])
    summary.tensor_parallel_size, summary.int8_layers = shards.world_size, shards.schemes
    for rank in range(shards.world_size):
        files = shards.files_of(rank)
        summary.add_files(files.paths)
        summary.tensors = _dtypes(files)
    return summary


def _dcp(folder: Path) -> Inspection:
    if (folder / async_manifest.MANIFEST).exists():
        async_manifest.verify_folder(folder)
    checkpoint = dcp_reader.DcpFolder(folder)
    summary = Inspection(str(folder), "torch.distributed.checkpoint", verified=["checksums", "shapes", "scales"])
    summary.add_files(checkpoint.paths)
    summary.add_tensors(checkpoint.chunks())
    return summary


def _served(folder: Path) -> Inspection:
    checkpoint = open_checkpoint(folder)
    summary = Inspection(str(folder), checkpoint.format, verified=["headers", "no NaN"])
    summary.verified += ["shapes"] * is_known_decoder(checkpoint.config) + ["scales"] * bool(checkpoint.schemes)
    files = checkpoint.files
    for name in checkpoint.schemes:
        checkpoint.read_layer(name, files.view(f"{name}.weight"))
    checkpoint.cache_scales()
    for key, spec in files.specs.items():
        if spec.dtype in FLOAT_DTYPES and spec.nbytes and files.view(key).max().isnan():
            raise files.error(key, "holds NaN")
    summary.add_files(files.paths)
    summary.tensors, summary.int8_layers = _dtypes(files), _counts(checkpoint.schemes.values())
    return summary


def _safetensors_file(path: Path) -> Inspection:
    real = path.resolve()  # the user named this file, so its link may be followed
    summary = Inspection(str(path), "safetensors", verified=["headers"])
    summary.tensors = _dtypes(TensorFiles(real.parent, [real.name]))
    summary.add_files([path])
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    readers: dict[str, Any] = {"qtensor.calibration": Int8MeasuredConfig.load, "qtensor.attention_scales": load_scales}
    for format in readers.keys() & metadata.keys():
        readers[format](path)
        summary.format, summary.verified = format, ["headers", "scales"]
    return summary


def _torch_file(path: Path) -> Inspection:
    with path.open("rb") as file:
        if not dcp_reader.is_intact_archive(file):
            raise ValueError(f"{path} is damaged, or is neither safetensors nor from torch.save. {DAMAGE_HINT}")
        contents = dcp_reader.load_weights(file, path)
    summary = Inspection(str(path), "torch.save", verified=["checksums", "scales"])
    summary.add_files([path])
    summary.add_tensors(_leaves(contents))
    if isinstance(contents, dict) and contents and all(re.fullmatch(r"layer_\d+", str(key)) for key in contents):
        load_scales(path)
    return summary


def _leaves(tree: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors of a nested container. Each object is visited once, since a pickle may hold cycles."""
    stack, seen = [("", tree)], set()
    while stack:
        name, node = stack.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Tensor):
            yield name.removeprefix("."), node
        elif isinstance(node, Mapping | list | tuple):
            items = node.items() if isinstance(node, Mapping) else enumerate(node)
            stack += [(f"{name}.{key}", child) for key, child in items]


def _dtypes(files: TensorFiles) -> dict[str, int]:
    return _counts(dtype_name(spec.dtype) for spec in files.specs.values())


def _counts(names: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items()))
