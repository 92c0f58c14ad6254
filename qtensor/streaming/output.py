"""Writing a checkpoint a step at a time. Each step writes a piece, and the pieces are then joined into parts."""

import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from ..formats.encoder import Encoder
from ..formats.pretrained.schema import STEM
from ..formats.pretrained.writer import split_ties, write_description
from ..formats.weights import stored_specs, write_weights
from ..io.checksums import FileRecords
from ..io.safetensors_reader import TensorFiles, TensorSpec
from ..io.safetensors_writer import PartWriter, part_name, write_index
from .journal import Journal

Piece = dict[str, Any]  # its file's "name", its tensors' "specs", and the format's "notes" on them


class OutputFormat(Protocol):
    stem: str

    def encode(self, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        """Return the tensors to store for some of the model's, and notes on them in plain containers."""

    def finish(self, folder: Path, files: FileRecords, notes: Sequence[Any]) -> None:
        """Write all that is no tensor."""


class PretrainedOutput:
    stem = STEM

    def __init__(self, model: Any) -> None:
        self._model = model

    def encode(self, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        return split_ties(self._model, state)

    def finish(self, folder: Path, files: FileRecords, notes: Sequence[Any]) -> None:
        write_description(self._model, folder, files, _merged(notes))


class ServingOutput:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.stem = encoder, encoder.stem

    def encode(self, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        tensors, *notes = self._encoder.encode(state)
        return tensors, notes

    def finish(self, folder: Path, files: FileRecords, notes: Sequence[Any]) -> None:
        self._encoder.finish(folder, *map(_merged, zip(*notes, strict=True)))


class OutputWriter:
    """Builds a checkpoint in a journal's folder, with no more disk to spare than one part and one piece take.

    Attributes:
        folder: Where the checkpoint is once `finish` has returned.
    """

    def __init__(self, format: OutputFormat, journal: Journal, max_part_size: int) -> None:
        self._format, self._journal, self._max_part_size = format, journal, max_part_size
        self.folder = journal.folder / "output"
        self.folder.mkdir(exist_ok=True)

    def write_piece(self, state: Mapping[str, Tensor]) -> Piece:
        """Write some of the model's tensors, as part of the journal's running task."""
        tensors, notes = self._format.encode(state)
        records = write_weights(self._journal.folder, f"piece-{next(iter(state))}", tensors, sys.maxsize)
        self._journal.note(self._journal.folder, records)
        specs = {key: tuple(spec) for key, spec in stored_specs(tensors).items()}
        return {"name": next(iter(records)), "specs": specs, "notes": notes}

    def finish(self, pieces: Sequence[Piece]) -> None:
        """Lay the tensors out as a writer of the whole model would, and describe them."""
        homes = {key: piece["name"] for piece in pieces for key in piece["specs"]}
        specs = {key: TensorSpec(*spec) for piece in pieces for key, spec in piece["specs"].items()}
        name_part = functools.partial(part_name, self._format.stem)
        parts = PartWriter(self.folder, name_part, specs, self._max_part_size).parts
        last_parts = {homes[key]: name for name, keys in parts.items() for key in keys}

        def join(name: str) -> FileRecords:
            files = TensorFiles(self._journal.folder, {homes[key] for key in parts[name]})
            with PartWriter(self.folder, lambda *_: name, parts[name], sys.maxsize) as writer:
                for key in writer.order:
                    writer.append(files.view(key))
            self._journal.note(self.folder, writer.records)
            self._journal.discard(path for path in files.paths if last_parts[path.name] == name)
            return writer.records

        def describe() -> None:
            write_index(self.folder, self._format.stem, parts)
            self._format.finish(self.folder, records, [piece["notes"] for piece in pieces])

        records = _merged([self._journal.run(f"part-{name}", functools.partial(join, name)) for name in parts])
        self._journal.run("description", describe)


def _merged(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}
