"""Writing a checkpoint a step at a time. Each step writes a piece, and the pieces are then joined into parts."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..formats.encoder import Encoder
from ..formats.pretrained.schema import STEM
from ..formats.pretrained.writer import split_ties, write_description
from ..formats.weights import stored_specs, write_weights
from ..io.checksums import FileRecords
from ..io.safetensors_reader import TensorFiles, TensorSpec
from ..io.safetensors_writer import PartWriter, part_name, write_index
from .journal import Journal

Piece = dict[str, Any]  # its file's "name", its tensors' "specs", and their "labels" and "notes" as in `Encoded`


class OutputWriter:
    """Builds a checkpoint in a journal's folder, with no more disk to spare than one part and one piece take.

    The format is that of `encoder`, or else qtensor's own.
    """

    def __init__(self, model: Any, encoder: Encoder | None, journal: Journal, max_part_size: int) -> None:
        self._model, self._encoder, self._journal, self._max_part_size = model, encoder, journal, max_part_size
        journal.output.mkdir(exist_ok=True)

    def write_piece(self, state: Mapping[str, Tensor]) -> Piece:
        """Write some of the model's tensors, as part of the journal's running task."""
        tensors, labels, notes = self._encoder.encode(state) if self._encoder else (*split_ties(self._model, state), {})
        records = write_weights(self._journal.folder, f"piece-{next(iter(state))}", tensors, sys.maxsize)
        self._journal.note(self._journal.folder, records)
        specs = {key: tuple(spec) for key, spec in stored_specs(tensors).items()}
        return {"name": next(iter(records)), "specs": specs, "labels": labels, "notes": notes}

    def finish(self, pieces: Sequence[Piece]) -> None:
        """Lay the tensors out as a writer of the whole model would, and describe them."""
        homes = {key: piece["name"] for piece in pieces for key in piece["specs"]}
        specs = {key: TensorSpec(*spec) for piece in pieces for key, spec in piece["specs"].items()}
        folder, stem = self._journal.output, self._encoder.stem if self._encoder else STEM
        parts = PartWriter(folder, functools.partial(part_name, stem), specs, self._max_part_size).parts
        last_parts = {homes[key]: name for name, keys in parts.items() for key in keys}

        def join(name: str) -> FileRecords:
            files = TensorFiles(self._journal.folder, {homes[key] for key in parts[name]})
            with PartWriter(folder, lambda *_: name, parts[name], sys.maxsize) as writer:
                for key in writer.order:
                    writer.append(files.view(key))
            self._journal.note(folder, writer.records)
            self._journal.discard(path for path in files.paths if last_parts[path.name] == name)
            return writer.records

        def describe() -> None:
            write_index(folder, stem, parts)
            labels = _merged(piece["labels"] for piece in pieces)
            if self._encoder:
                self._encoder.finish(folder, labels, _merged(piece["notes"] for piece in pieces))
            else:
                write_description(self._model, folder, records, ties=labels)

        records = _merged([self._journal.run(f"part-{name}", functools.partial(join, name)) for name in parts])
        self._journal.run("description", describe)


def _merged(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}
