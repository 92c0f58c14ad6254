"""Writing a checkpoint a step at a time. Each step writes a piece, and the pieces are then joined into parts."""

import functools
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..formats.encoder import Encoder
from ..formats.pretrained.encoder import OwnEncoder
from ..formats.weights import stored_specs, write_weights
from ..io.checksums import FileRecords
from ..io.safetensors_reader import TensorFiles, TensorSpec
from ..io.safetensors_writer import PartWriter, part_name, write_index
from .journal import Journal
from .streamed_model import StreamedModel

Piece = dict[str, Any]  # its file's "name", its tensors' "specs", and their "labels" and "notes" as in `Encoded`


class OutputWriter:
    """Builds a model folder in a journal's folder, with no more disk to spare than one part and one piece take."""

    def __init__(self, encoder: Encoder | OwnEncoder, journal: Journal, max_part_size: int) -> None:
        self._encoder, self._journal, self._max_part_size = encoder, journal, max_part_size
        journal.output.mkdir(exist_ok=True)

    def write_piece(self, state: Mapping[str, Tensor]) -> Piece:
        """Write some of the model's tensors, as part of the journal's running task."""
        tensors, labels, notes = self._encoder.encode(state)
        records = write_weights(self._journal.folder, f"piece-{next(iter(state))}", tensors, sys.maxsize)
        self._journal.note(self._journal.folder, records)
        specs = {key: tuple(spec) for key, spec in stored_specs(tensors).items()}
        return {"name": next(iter(records)), "specs": specs, "labels": labels, "notes": notes}

    def finish(self, pieces: Sequence[Piece]) -> None:
        """Lay the tensors and the source's extras out as a writer of the whole model would, and describe them."""
        inventory, folder, stem = self._encoder.inventory, self._journal.output, self._encoder.stem
        homes = {key: piece["name"] for piece in pieces for key in piece["specs"]}
        specs = {key: TensorSpec(*spec) for piece in pieces for key, spec in piece["specs"].items()}
        specs |= inventory.extras
        parts = PartWriter(folder, functools.partial(part_name, stem), specs, self._max_part_size).parts
        last_parts = {homes[key]: name for name, keys in parts.items() for key in keys if key in homes}

        def join(name: str) -> FileRecords:
            files = TensorFiles(self._journal.folder, {homes[key] for key in parts[name] if key in homes})
            with PartWriter(folder, lambda *_: name, parts[name], sys.maxsize) as writer:
                for key in writer.order:
                    writer.append(files.view(key) if key in homes else inventory.view_extra(key))
            self._journal.note(folder, writer.records)
            self._journal.discard(path for path in files.paths if last_parts[path.name] == name)
            return writer.records

        def describe() -> None:
            write_index(folder, stem, parts)
            labels, notes = (_merged(piece[field] for piece in pieces) for field in ("labels", "notes"))
            self._encoder.finish(folder, labels, notes, records)

        records = _merged([self._journal.run(f"part-{name}", functools.partial(join, name)) for name in parts])
        self._journal.run("description", describe)


def write_whole(source: StreamedModel, encoder: Encoder | None, folder: Path, max_part_size: int) -> None:
    """Write a model that holds all of its tensors, in the format of `encoder` or else in qtensor's own."""
    chosen = encoder or OwnEncoder(source.model, source.inventory)
    tensors, labels, notes = chosen.encode_whole(source.model.state_dict())
    shutil.rmtree(folder, ignore_errors=True)  # an interrupted run may have left files
    folder.mkdir()
    chosen.finish(folder, labels, notes, write_weights(folder, chosen.stem, tensors, max_part_size))


def _merged(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}
