"""CRC-32 checksums of files, tensors and JSON, and the manifests that carry their own."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .folders import DAMAGE_HINT, file_in, read_json, write_json

CHECKSUM = "checksum"

FileRecords = dict[str, dict[str, Any]]  # by file name: its "size" and "crc32", which is a list with a "block_size"

_CHUNK_BYTES = 2**20


class LaterVersionError(ValueError):
    """A file is not known to be damaged, but has a format version that this qtensor does not read."""


def file_checksum(path: Path, start: int = 0, stop: int | None = None) -> str:
    checksum, stop = 0, path.stat().st_size if stop is None else stop
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(min(_CHUNK_BYTES, stop - file.tell())):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def json_checksum(content: Any) -> str:
    """A checksum of the values, so that indentation, key order and line endings may change."""
    return f"{zlib.crc32(json.dumps(content, sort_keys=True, separators=(',', ':')).encode()):08x}"


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    """A checksum of dense tensors' names, dtypes, shapes and values."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def with_checksum(manifest: dict[str, Any]) -> dict[str, Any]:
    return manifest | {CHECKSUM: json_checksum(manifest)}


def check_manifest(manifest: dict[str, Any], latest: int, source: object, hint: str = DAMAGE_HINT) -> None:
    """Raise unless a manifest is intact and of a version up to `latest`. Only version 1 has no checksum.

    A checksum is verified whatever the version says, so that no one damaged field turns checking off.
    """
    version = manifest.get("version")
    is_later = type(version) is int and version > latest
    later = f"{source} has format version {version!r}, and this qtensor reads up to version {latest}. Upgrade qtensor."
    if CHECKSUM in manifest:
        is_intact = manifest[CHECKSUM] == json_checksum(_without(manifest, CHECKSUM))
    else:
        is_intact = version == 1 or is_later
    if not is_intact:
        damage = f"{source} is damaged: it does not match its checksum. {hint}"
        raise ValueError(f"{later} Or else {damage}" if is_later else damage)
    if is_later:
        raise LaterVersionError(later)


def read_manifest(folder: Path, name: str, latest: int) -> dict[str, Any]:
    """Read and verify one of qtensor's versioned JSON files."""
    manifest = read_json(folder, name)
    check_manifest(manifest, latest, folder / name)
    return manifest


def write_manifest(path: Path, manifest: dict[str, Any]) -> None:
    write_json(path, with_checksum(manifest))


def file_record(path: Path, block_size: int | None = None) -> dict[str, Any]:
    """Describe a file for a manifest. With a checksum for each block, several processes can share its verification."""
    size = path.stat().st_size
    if block_size is None:
        return {"size": size, "crc32": file_checksum(path)}
    blocks = [file_checksum(path, start, start + block_size) for start in range(0, size, block_size)]
    return {"size": size, "block_size": block_size, "crc32": blocks}


def file_blocks(folder: Path, records: FileRecords) -> list[tuple[Path, int, int, str]]:
    """Check the files' sizes, and list the path, start, stop and expected checksum of each of their blocks."""
    blocks = []
    for name, record in records.items():
        path = file_of_size(folder, name, record)
        size: int = record.get("block_size") or record["size"]
        checksums = record["crc32"] if "block_size" in record else [record["crc32"]]
        blocks += [(path, index * size, (index + 1) * size, checksum) for index, checksum in enumerate(checksums)]
    return blocks


def check_files(folder: Path, records: FileRecords) -> None:
    for path, start, stop, expected in file_blocks(folder, records):
        if file_checksum(path, start, stop) != expected:
            raise checksum_error(path)


def file_of_size(folder: Path, name: str, record: Mapping[str, Any]) -> Path:
    """Return the path of a file that has the `size` in its record."""
    path = file_in(folder, name)
    size = path.stat().st_size
    if size != record["size"]:
        raise ValueError(f"{path} has {size} bytes, and was written with {record['size']}. {DAMAGE_HINT}")
    return path


def checksum_error(path: Path) -> ValueError:
    return ValueError(f"{path} does not match its checksum, so it is damaged. {DAMAGE_HINT}")


def config_checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """The checksums of those of the named JSON files that exist."""
    return {name: json_checksum(read_json(folder, name)) for name in names if (folder / name).exists()}


def check_configs(folder: Path, checksums: Mapping[str, str], if_edited: str, without: str | None = None) -> None:
    """Verify JSON files. The key `without` is left out, since it holds these checksums."""
    for name, checksum in checksums.items():
        if not (folder / name).exists() or json_checksum(_without(read_json(folder, name), without)) != checksum:
            raise ValueError(
                f"{folder / name} does not match its checksum: it is damaged, or was edited or removed. "
                f"{DAMAGE_HINT} If you changed it on purpose, {if_edited}."
            )


def _without(content: Mapping[str, Any], excluded: str | None) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key != excluded}
