"""Files of `layer_{i}` attention scales, each `[KV heads, head size]`, as `torch.save` or safetensors."""

import os
import pickle
import re
import zipfile
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..io.atomic import replacing
from ..io.checksums import tensors_checksum
from ..io.dcp_reader import is_intact_archive
from ..io.safetensors_reader import are_scales

_FORMAT, _VERSION = "qtensor.attention_scales", "2"
_CHECKSUM = "qtensor.checksum"
_KEY = re.compile(r"(?:layer_)?([0-9]{1,9})")


def heads_of_rank(heads: int, rank: int, world_size: int) -> slice:
    """The heads that a tensor-parallel rank holds. With fewer heads than ranks, neighbouring ranks share one."""
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} is not one of {world_size} ranks. Use 0 to world_size − 1.")
    if heads % world_size and world_size % heads:
        raise ValueError(f"{heads} KV heads cannot be split over {world_size} ranks. Use a divisor or a multiple.")
    first = rank * heads // world_size
    return slice(first, first + max(1, heads // world_size))


def write_scales(path: Path, scales: dict[int, Tensor]) -> None:
    named = {f"layer_{layer}": scale.contiguous() for layer, scale in scales.items()}
    with replacing(path) as staged:
        if path.suffix.lower() == ".safetensors":
            safetensors.torch.save_file(named, staged, {_FORMAT: _VERSION, _CHECKSUM: tensors_checksum(named)})
        else:
            torch.save(named, staged)  # no version key: this format's readers take every key for a layer


def load_scales(
    path: str | os.PathLike[str], rank: int = 0, world_size: int = 1, *, kv_heads: int | None = None
) -> dict[str, Tensor]:
    """Read one tensor-parallel rank's attention scales, whatever world size they were recorded at.

    Args:
        path: A file that `ScaleRecorder` or a serving engine wrote.
        rank: The tensor-parallel rank.
        world_size: The number of ranks, a divisor or a multiple of the number of KV heads.
        kv_heads: The model's number of KV heads. Pass it if the writer repeated a head for each rank that shared it.

    Returns:
        This rank's fp32 `[heads, head size]` scales, by `layer_{i}`.
    """
    scales = {}
    for key, scale in _read(Path(path)).items():
        is_matrix = isinstance(scale, Tensor) and scale.ndim == 2 and scale.numel() and scale.is_floating_point()
        if not is_matrix or not are_scales(scale):
            raise ValueError(f"{key!r} in {path} is not a matrix of finite positive scales. Record the file again.")
        if kv_heads is not None:
            if kv_heads < 1 or len(scale) % kv_heads:
                raise ValueError(f"{key!r} in {path} has {len(scale)} heads, not {kv_heads}. Record it for this model.")
            scale = scale.unflatten(0, (kv_heads, -1)).amax(dim=1)
        match = _KEY.fullmatch(str(key))
        name = f"layer_{int(match[1])}" if match else str(key)
        scales[name] = scale[heads_of_rank(len(scale), rank, world_size)].to(torch.float32, copy=True)
    return scales


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    """Version 1 and other tools' files have no checksum. One that is there is verified, whatever the version says."""
    with safetensors.safe_open(path, "pt") as stored:
        metadata = stored.metadata() or {}
    version = metadata.get(_FORMAT, "1")
    if version not in ("1", _VERSION):
        raise ValueError(f"{path} has format version {version}, not {_VERSION}. Upgrade qtensor.")
    scales = safetensors.torch.load_file(path)
    if (version != "1" or _CHECKSUM in metadata) and metadata.get(_CHECKSUM) != tensors_checksum(scales):
        raise _checksum_error(path)
    return scales


def _checksum_error(path: Path) -> ValueError:
    return ValueError(f"{path} does not match its checksum, so it is damaged. Copy it again, or record again.")


def _read(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
        if not is_safetensors and zipfile.is_zipfile(file) and not is_intact_archive(file):
            raise _checksum_error(path)
    try:
        scales = _read_safetensors(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise ValueError(f"{path} is truncated, or is not a file of scales. Delete it and record again.") from error
    if not isinstance(scales, dict) or not scales:
        raise ValueError(f"{path} does not hold a dictionary of scales by layer. Delete it and record again.")
    return scales
