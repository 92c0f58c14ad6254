"""Reading a folder whose manifest holds a state dict's tree. Up to version 2, transformers models were saved so too."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...io.checksums import check_configs, read_manifest
from ...io.folders import CONFIG, DAMAGE_HINT, parsing
from ...io.safetensors_reader import TensorFiles
from ..reader import ATTENTION_SCALES, IF_EDITED, FolderReader, named_tensors
from ..weights import OWN_FORMAT, VERSION
from .state_tree import StateDecoder

STEM = "qtensor_state"  # not "model": other loaders must fail on it, rather than start from random weights
MANIFEST = f"{STEM}.json"


class NativeReader(FolderReader):
    format = OWN_FORMAT
    is_own = True
    _stems = (STEM,)

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        manifest = read_manifest(folder, MANIFEST, VERSION)
        with parsing(folder / MANIFEST):
            self.version = manifest["version"]
            self.kind = manifest["kind"]
            self.files = TensorFiles.verified(folder, manifest["files"])
            self._nodes: dict[str, Any] = {**manifest["state"]["dict"]}
            self._buffers: dict[str, Any] = {**manifest["buffers"]["dict"]}
            self._configs: dict[str, str] = {**manifest.get("configs", {})}  # version 1 has none

    def stored_names(self, model: nn.Module) -> Collection[str]:
        stored = {name for name in self._nodes if not name.endswith(ATTENTION_SCALES)}
        differences = stored ^ model.state_dict().keys()
        if differences:
            raise ValueError(f"{self.folder} differs from its {CONFIG} at {min(differences)}. {DAMAGE_HINT}")
        return {repr(node): name for name, node in reversed(self._nodes.items())}.values()

    def read(self, model: Any, names: Collection[str] | None = None) -> dict[str, Any]:
        return self._decode(self._nodes if names is None else {name: self._nodes[name] for name in names})

    def attention_scales(self) -> dict[str, Tensor]:
        return self._decode({name: node for name, node in self._nodes.items() if name.endswith(ATTENTION_SCALES)})

    def buffers(self) -> dict[str, Tensor]:
        return self._decode(self._buffers)

    def verify_configs(self) -> None:
        check_configs(self.folder, self._configs, IF_EDITED)

    def verify(self) -> list[str]:
        self.verify_configs()
        self.buffers()
        return ["checksums", "scales"]

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return named_tensors(self._decode(self._nodes, copy=False))

    def _decode(self, nodes: dict[str, Any], *, copy: bool = True) -> dict[str, Any]:
        with parsing(self.folder / MANIFEST):
            return StateDecoder(self.files, copy=copy).decode({"dict": nodes})
