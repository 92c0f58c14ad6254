"""Writing any state dict, as safetensors files and a manifest with its tree."""

from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from ...io.checksums import config_checksums, write_manifest
from ...io.folders import CONFIG
from ...io.safetensors_writer import size_of
from ...models.hf.model import GENERATION_CONFIG, is_pretrained, write_configs
from ..weights import OWN_FORMAT, VERSION, stored_specs, write_weights
from .reader import MANIFEST, STEM
from .state_tree import StateEncoder


class NativeWriter:
    """The constructor validates the state, and sets `size` to its bytes."""

    def __init__(self, model: nn.Module | Optimizer) -> None:
        self._model = model
        encoder = StateEncoder()
        state = model.state_dict()
        buffers = model.named_buffers(remove_duplicate=False) if isinstance(model, nn.Module) else ()
        self._contents = {
            "kind": "model" if isinstance(model, nn.Module) else "optimizer",
            "state": encoder.encode(state),
            "buffers": encoder.encode({name: buffer for name, buffer in buffers if name not in state}),
        }
        self._tensors = encoder.tensors
        self.size = size_of(stored_specs(self._tensors))

    def write(self, folder: Path, max_part_size: int) -> None:
        files = write_weights(folder, STEM, self._tensors, max_part_size)
        if is_pretrained(self._model):
            write_configs(self._model, folder)
        checksums = {"files": files, "configs": config_checksums(folder, (CONFIG, GENERATION_CONFIG))}
        write_manifest(folder / MANIFEST, {"format": OWN_FORMAT, "version": VERSION} | checksums | self._contents)
