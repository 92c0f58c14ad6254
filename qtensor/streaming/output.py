"""Writing a checkpoint a step at a time. Each step writes a piece, and the pieces are then joined into parts."""

import functools
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..formats.encoder import Encoded, Encoder
from ..formats.pretrained.encoder import OwnEncoder
from ..formats.weights import stored_specs, write_weights
from ..io.checksums import FileRecords
from ..io.safetensors_reader import TensorFiles, TensorSpec
from ..io.safetensors_writer import PartWriter, part_name, write_index
from ..models.expert_groups import LazyStack
from ..tensors.int8.packed import joined_spec, pack_joined, unpack_weight
from ..tensors.int8.weight import Int8Weight
from .journal import Journal
from .streamed_model import StreamedModel

Piece = dict[str, Any]  # its tensors' "specs" and the names of their "files", and "labels" and "notes" as in `Encoded`


class OutputWriter:
    """Builds a model folder in a journal's folder, with no more disk to spare than one part and one piece take."""

    def __init__(self, encoder: Encoder | OwnEncoder, journal: Journal, max_part_size: int) -> None:
        self._encoder, self._journal, self._max_part_size = encoder, journal, max_part_size
        journal.output.mkdir(exist_ok=True)

    def write_piece(self, state: Mapping[str, Tensor]) -> Piece:
        """Write some of the model's tensors, as part of the journal's running task."""
        stem = f"piece-{next(iter(state))}"
        lazy = {key: stack for key, stack in state.items() if isinstance(stack, LazyStack)}
        if not lazy:
            return self._write(stem, self._encoder.encode(state))

        def write_group(group: range) -> Piece:
            stacks = {key: stack.read(group) for key, stack in lazy.items()}
            return self._write(f"{stem}-{group.start}", self._encoder.encode({**state, **stacks}, experts=group))

        parts = list(map(write_group, next(iter(lazy.values())).groups))
        piece = {field: _merged(part[field] for part in parts) for field in parts[0]}
        for key in lazy.keys() & piece["specs"].keys():  # the format keeps a stack in one tensor
            piece["files"][key] = names = [name for part in parts for name in part["files"][key]]
            piece["specs"][key] = tuple(joined_spec(self._groups(key, names)))
        return piece

    def _write(self, stem: str, encoded: Encoded) -> Piece:
        records = write_weights(self._journal.folder, stem, encoded.tensors, sys.maxsize)
        self._journal.note(self._journal.folder, records)
        specs = {key: tuple(spec) for key, spec in stored_specs(encoded.tensors).items()}
        files = {key: list(records) for key in specs}
        return {"files": files, "specs": specs, "labels": encoded.labels, "notes": encoded.notes}

    def _groups(self, key: str, names: Sequence[str]) -> Iterator[Int8Weight]:
        return (unpack_weight(TensorFiles(self._journal.folder, [name]).view(key), key) for name in names)

    def finish(self, pieces: Sequence[Piece]) -> None:
        """Lay the tensors and the source's extras out as a writer of the whole model would, and describe them."""
        inventory, folder, stem = self._encoder.inventory, self._journal.output, self._encoder.stem
        homes = _merged(piece["files"] for piece in pieces)
        specs = {key: TensorSpec(*spec) for piece in pieces for key, spec in piece["specs"].items()}
        specs |= inventory.extras
        parts = PartWriter(folder, functools.partial(part_name, stem), specs, self._max_part_size).parts
        last_parts = {home: name for name, keys in parts.items() for key in keys for home in homes.get(key, ())}

        def join(name: str) -> FileRecords:
            used = {home for key in parts[name] for home in homes.get(key, ())}
            files = {home: TensorFiles(self._journal.folder, [home]) for home in used}
            with PartWriter(folder, lambda *_: name, parts[name], sys.maxsize) as writer:
                for key in writer.order:
                    if key not in homes:
                        writer.append(inventory.view_extra(key))
                    elif len(homes[key]) == 1:
                        writer.append(files[homes[key][0]].view(key))
                    else:
                        for data in pack_joined(functools.partial(self._groups, key, homes[key])):
                            writer.append(data)
            self._journal.note(folder, writer.records)
            self._journal.discard(self._journal.folder / home for home in used if last_parts[home] == name)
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
