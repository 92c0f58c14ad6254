"""Reading a checkpoint's safetensors files, one tensor at a time."""

import contextlib
import ctypes
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors
import torch
from torch import Tensor

from .checksums import FileRecords, check_files
from .folders import DAMAGE_HINT, file_in, parsing, read_json

INDEX_SUFFIX = ".safetensors.index.json"
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class TensorFiles:
    """A set of safetensors files, read lazily. The constructor reads and validates only their headers."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder = folder
        self.paths = [file_in(folder, name) for name in names]
        self.specs: dict[str, TensorSpec] = {}
        self.metadata: dict[str, str] = {}
        self._path_by_key: dict[str, Path] = {}
        self._offsets: dict[str, int] = {}
        for path in self.paths:
            self._add_file(path)

    @classmethod
    def find(cls, folder: Path, patterns: Sequence[str]) -> Self:
        """Open the files of the first stem in `patterns` that matches: the parts in its index, or a single file."""
        for pattern in patterns:
            indexes = sorted(folder.glob(pattern + INDEX_SUFFIX))
            names = sorted(path.name for path in folder.glob(f"{pattern}.safetensors"))
            single = folder / f"{pattern}.safetensors"
            if indexes and single.exists():
                return cls._beside_index(single, indexes[0])
            if indexes:
                return cls.from_index(indexes[0])
            if names:
                return cls(folder, names)
        raise FileNotFoundError(
            f"{folder} has neither {patterns[0]}.safetensors nor an index of its parts. "
            "Give a folder with all of a model's weights, as safetensors."
        )

    @classmethod
    def verified(cls, folder: Path, records: FileRecords) -> Self:
        """Open the files in `records`, after checking their sizes and checksums."""
        check_files(folder, records)
        return cls(folder, records)

    def include(self, name: str) -> None:
        """Add a file, unless its tensors are here already."""
        if self.specs.keys().isdisjoint(TensorFiles(self.folder, [name]).specs):
            self.paths.append(self.folder / name)
            self._add_file(self.folder / name)

    def rename(self, key: str, new: str) -> None:
        """Read a tensor by another name from now on."""
        tables: list[dict[str, Any]] = [self.specs, self._path_by_key, self._offsets]
        for table in tables:
            table[new] = table.pop(key)

    def view(self, key: str) -> Tensor:
        """Memory-map a tensor. It is unmapped when dropped, so a pass over all tensors holds one at a time."""
        spec, path, start = self.spec(key), self._path_by_key[key], self._offsets[key]
        if not spec.nbytes or start % spec.dtype.itemsize:
            return self.read(key)
        storage = torch.UntypedStorage.from_file(str(path), False, start + spec.nbytes)[start:]
        return torch.empty(0, dtype=spec.dtype, device="cpu").set_(storage).view(spec.shape)

    def read(self, key: str) -> Tensor:
        """Copy a tensor into memory that outlives the file."""
        spec = self.spec(key)
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        # Not through NumPy, which would make the storage unresizable.
        memory = (ctypes.c_char * spec.nbytes).from_address(tensor.data_ptr())
        with self._path_by_key[key].open("rb") as file:
            file.seek(self._offsets[key])
            if file.readinto(memory) != spec.nbytes:
                raise self.error(key, "is cut short")
        return tensor

    def spec(self, key: str) -> TensorSpec:
        if key not in self.specs:
            raise ValueError(f"{self.folder} has no tensor {key}. {DAMAGE_HINT}")
        return self.specs[key]

    def expect(self, key: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> None:
        """Raise unless the tensor has one of `dtypes` and one of `shapes`."""
        spec = self.spec(key)
        if spec.dtype not in dtypes or spec.shape not in map(tuple, shapes):
            expected = f"{' or '.join(map(dtype_name, dtypes))} {list(shapes[0])}"
            raise self.error(key, f"is {spec}, and must be {expected}")

    def error(self, key: str, problem: str) -> ValueError:
        """Build an error that names a tensor and its file."""
        return ValueError(f"{key} in {self._path_by_key[key]} {problem}. {DAMAGE_HINT}")

    @classmethod
    def from_index(cls, index: Path) -> Self:
        weight_map = read_weight_map(index)
        files = cls(index.parent, sorted(set(weight_map.values())))
        missing = weight_map.keys() - files.specs.keys()
        if missing:
            key = min(missing)
            raise ValueError(f"{index} lists {key}, but {weight_map[key]} does not hold it. {DAMAGE_HINT}")
        return files

    @classmethod
    def _beside_index(cls, single: Path, index: Path) -> Self:
        """Open a single file, as transformers does. Its index may be left from a save whose parts are gone."""
        listed = set(read_weight_map(index).values())
        present = {name for name in listed if (index.parent / name).exists()}
        if single.name in listed:
            return cls(index.parent, sorted(present))
        if listed and present == listed:  # transformers would read the one, and vLLM the parts
            raise ValueError(
                f"{index.parent} has two sets of weights: {single.name}, and the parts in {index.name}. "
                "Remove the older one."
            )
        return cls(index.parent, [single.name])

    def _add_file(self, path: Path) -> None:
        with _open(path) as file:
            self.metadata |= file.metadata() or {}
            for key in file.keys():  # noqa: SIM118
                self._add(key, file.get_slice(key), path)
        self._offsets |= _data_offsets(path)

    def _add(self, key: str, header: Any, path: Path) -> None:
        if key in self._path_by_key:
            raise self.error(key, f"is in {path.name} as well")
        self._path_by_key[key] = path
        if header.get_dtype() not in DTYPES:
            raise self.error(key, f"has the dtype {header.get_dtype()}, which qtensor does not read")
        self.specs[key] = TensorSpec(DTYPES[header.get_dtype()], tuple(header.get_shape()))


def read_weight_map(index: Path) -> dict[str, str]:
    """The file of each tensor, by an index."""
    with parsing(index):
        return {key: os.fspath(name) for key, name in read_json(index.parent, index.name)["weight_map"].items()}


def are_scales(values: Tensor) -> bool:
    """Whether all values are positive and finite."""
    return bool(((values > 0) & values.isfinite()).all())


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a safetensors file ({error}). {DAMAGE_HINT}") from None


def _data_offsets(path: Path) -> dict[str, int]:
    """Where each tensor of a valid file starts.

    The library does not tell. Its handle keeps every page that was read mapped, and a new one parses the header again.
    """
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {key: start + entry["data_offsets"][0] for key, entry in header.items() if key != "__metadata__"}
