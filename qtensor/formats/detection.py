"""Telling a folder's format."""

from pathlib import Path

from ..io.folders import CONFIG, read_json
from .ascend.reader import AscendCheckpoint
from .ascend.schema import description_name
from .compressed_tensors.reader import CompressedTensorsCheckpoint
from .dequantized import DequantizedCheckpoint
from .float_codes import has_int8_weights, quantization_settings
from .hf_checkpoint import HFCheckpoint
from .native.reader import MANIFEST, NativeReader
from .pretrained.reader import PretrainedReader
from .pretrained.schema import is_diffusers_config, own_settings
from .reader import FolderReader, StoredFolder
from .vllm_shards.shard_folder import ShardFolder, has_shards


def reader_class(folder: Path) -> type[StoredFolder]:
    """Return the reader of a folder's format. No weights are read."""
    config = read_json(folder, CONFIG) if (folder / CONFIG).exists() else None
    if config and own_settings(config):
        return PretrainedReader
    if (folder / MANIFEST).exists():
        return NativeReader
    if has_shards(folder):
        return ShardFolder
    if config is None:
        raise FileNotFoundError(
            f"{folder} is not a complete checkpoint: it has neither {CONFIG} nor {MANIFEST}. Check the path."
        )
    if description_name(folder):
        return AscendCheckpoint
    if has_int8_weights(config.get("quantization_config") or config.get("compression_config")):
        return CompressedTensorsCheckpoint
    return DequantizedCheckpoint if quantization_settings(config) else HFCheckpoint


def open_reader(folder: Path) -> FolderReader:
    """Open a folder that holds a whole model, or an optimizer's state."""
    reader = reader_class(folder)
    if not issubclass(reader, FolderReader):
        raise ShardFolder.not_whole_error(folder)
    return reader(folder)


def open_model(folder: Path, *, verify_config: bool = True) -> FolderReader:
    """Open a folder from which a transformers model is to be built."""
    reader = open_reader(folder)
    if reader.kind != "model" or not (folder / CONFIG).exists():
        raise ValueError(
            f"{folder} has no {CONFIG}, so it is not a transformers model. Build it, and pass it to qtensor.load."
        )
    if is_diffusers_config(read_json(folder, CONFIG)):
        raise ValueError(
            f"{folder} holds a diffusers model. After `import qtensor`, open it with its own class's from_pretrained."
        )
    if verify_config:
        reader.verify_configs()
    return reader
