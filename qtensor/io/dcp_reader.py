"""Reading an untrusted `torch.distributed.checkpoint` folder, whose `.metadata` is unpickled by allow-list."""

import contextlib
import io
import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from .folders import DAMAGE_HINT, file_in, parsing

METADATA = ".metadata"
MODEL_FILES = "qtensor_weights.json"  # marks a model folder whose files hold tensors of the DCP folder inside it

_MAX_METADATA_BYTES = 2**30
_ENTRY_CLASSES = ("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata", "TensorProperties")
_INDEX_CLASSES = ("Metadata", "MetadataIndex", "StorageMeta")
_ALLOWED_GLOBALS = {("torch.distributed.checkpoint.metadata", name) for name in _ENTRY_CLASSES + _INDEX_CLASSES}
_ALLOWED_GLOBALS |= {
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
    ("collections", "OrderedDict"),
}
_PATHLIB_MODULES = ("pathlib", "pathlib._local")  # CPython 3.13 pickles paths under the second


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _PATHLIB_MODULES and name in ("PosixPath", "WindowsPath"):
            return PurePath
        if (module, name) in _ALLOWED_GLOBALS or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a checkpoint's metadata")


class DcpFolder:
    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, file_in(folder, METADATA)
        if path.stat().st_size > _MAX_METADATA_BYTES:
            raise ValueError(f"{path} is over the limit of {_MAX_METADATA_BYTES >> 30} GiB. {DAMAGE_HINT}")
        try:
            self.metadata = _MetadataUnpickler(io.BytesIO(path.read_bytes())).load()
        except Exception as error:  # a damaged pickle can raise anything
            raise ValueError(f"{path} cannot be read: {error}. {DAMAGE_HINT}") from None
        with parsing(path):
            infos = self.metadata.storage_data
            is_inside = (folder.parent / MODEL_FILES).exists()
            self.shared = {at: info for at, info in infos.items() if is_inside and info.relative_path[:3] == "../"}
            for name in {info.relative_path for info in self.shared.values()}:
                with contextlib.suppress(FileNotFoundError):  # the other tensors can still be read
                    file_in(folder.parent, name.removeprefix("../"))
            names = {info.relative_path for at, info in infos.items() if at not in self.shared}
            self.infos = {(at.fqn, tuple(at.offset or ())): info for at, info in infos.items()}
            self.shared_names = {at.fqn for at in self.shared}
            self.paths = [file_in(folder, name) for name in sorted(names)]

    def chunks(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each verified chunk in the folder itself. Other values are verified too, but never unpickled."""
        with parsing(self.folder / METADATA):
            self._check_complete()
            for name, entry in self.metadata.state_dict_metadata.items():
                if name in self.shared_names:
                    continue
                if hasattr(entry, "chunks"):
                    yield from ((name, self.chunk(name, chunk)) for chunk in entry.chunks)
                else:
                    self.archive(name)

    def chunk(self, name: str, chunk: Any) -> Tensor:
        """Read and verify a chunk of a tensor."""
        info = self.infos[name, tuple(chunk.offsets)]
        source = f"{name} in {self.folder / info.relative_path}"
        tensor = load_weights(self._read(name, info), source)
        if not isinstance(tensor, Tensor) or tensor.shape != chunk.sizes:
            raise ValueError(f"{source} is not a tensor of shape {list(chunk.sizes)}. {DAMAGE_HINT}")
        return tensor

    def archive(self, name: str) -> bytes:
        """Read and verify what `torch.save` wrote for a value that is not a tensor."""
        return self._read(name, self.infos[name, ()]).getvalue()

    def verify(self, share: slice) -> None:
        """Check that no value is missing or cut short, and verify a share against their archives' own checksums."""
        with parsing(self.folder / METADATA):
            self._check_complete()
            own = [(name, info) for (name, _), info in self.infos.items() if name not in self.shared_names]
            for name, info in own:
                self._file_of(name, info)
            for name, info in own[share]:
                self._read(name, info)

    def _check_complete(self) -> None:
        for name, entry in self.metadata.state_dict_metadata.items():
            if hasattr(entry, "chunks") and sum(math.prod(each.sizes) for each in entry.chunks) < math.prod(entry.size):
                raise ValueError(f"{self.folder} lacks some ranks' chunks of {name}. {DAMAGE_HINT}")

    def _file_of(self, name: str, info: Any) -> Path:
        path = self.folder / info.relative_path
        if info.transform_descriptors:
            raise ValueError(f"{name} in {path} is stored through {info.transform_descriptors}, which is not read.")
        if not 0 <= info.offset <= info.offset + info.length <= path.stat().st_size:
            raise ValueError(f"{path} is cut short: {name} lies past its end. {DAMAGE_HINT}")
        return path

    def _read(self, name: str, info: Any) -> io.BytesIO:
        path = self._file_of(name, info)
        with path.open("rb") as file:
            file.seek(info.offset)
            content = io.BytesIO(file.read(info.length))
        if not is_intact_archive(content):
            raise ValueError(f"{name} in {path} does not match its checksum, so it is damaged. {DAMAGE_HINT}")
        return content


def is_intact_archive(file: Any) -> bool:
    """Whether a `torch.save` archive matches its checksums, which `torch.load` does not verify."""
    try:
        with zipfile.ZipFile(file) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())  # they can be turned off
            return not has_checksums or archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, RuntimeError, ValueError):
        return False
    finally:
        file.seek(0)


def load_weights(file: Any, source: str | Path) -> Any:
    """Call `torch.load` with `weights_only=True`, and name `source` in any error."""
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{source} holds objects other than tensors, so it is not unpickled.") from None
    except (RuntimeError, EOFError, LookupError, ValueError) as error:
        raise ValueError(f"{source} cannot be read: {error}") from None
