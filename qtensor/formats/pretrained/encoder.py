"""qtensor's own format for the commands, which write it as they do a serving format: a few modules at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...io.checksums import FileRecords
from ...io.safetensors_reader import dtype_name
from ..encoder import Encoded
from ..inventory import Inventory
from ..stored_layout import int8_stacks
from ..weights import check_scales
from .schema import STEM
from .writer import split_ties, write_description


class OwnEncoder:
    """An `Encoder` that changes no value. Its labels are the manifest's `ties` and `dtypes`, by tensor."""

    stem = STEM

    def __init__(self, model: Any, inventory: Inventory) -> None:
        self._model, self.inventory = model, inventory

    def encode(self, state: Mapping[str, Tensor], *, experts: range | None = None) -> Encoded:
        """Each group of `experts` comes out under its stack's name, for the writer to join."""
        tensors, ties = split_ties(self._model, int8_stacks(state) if experts and experts.start else state)
        for name, tensor in tensors.items():
            check_scales(name, tensor)
        stored = {} if self.inventory.is_cast else self.inventory.as_stored(tensors)
        labels = {name: {"tie": first} for name, first in ties.items()}
        for name, tensor in stored.items():
            if tensor.dtype != tensors[name].dtype:
                labels.setdefault(name, {})["dtype"] = dtype_name(tensors[name].dtype)
        return Encoded(tensors | stored, labels, {})

    def encode_whole(self, state: Mapping[str, Tensor]) -> Encoded:
        encoded = self.encode(state)
        encoded.tensors.update(self.inventory.view_extras())
        return encoded

    def finish(self, folder: Path, labels: Mapping[str, Any], notes: Mapping[str, Any], files: FileRecords) -> None:
        ties = {name: label["tie"] for name, label in labels.items() if "tie" in label}
        dtypes = {name: label["dtype"] for name, label in sorted(labels.items()) if "dtype" in label}
        write_description(self._model, folder, files, ties, extras=self.inventory.extras, dtypes=dtypes)
