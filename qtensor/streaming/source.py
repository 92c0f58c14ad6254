"""Opening the float, FP8 or MXFP4 model that `qtensor quantize` is given."""

import torch

from ..formats.dequantized import DequantizedCheckpoint
from ..formats.detection import open_reader
from ..formats.encoder import served_dtype
from ..formats.hf_checkpoint import HFCheckpoint
from ..formats.hub import locate
from ..formats.side_files import side_files
from ..io.folders import existing_folder
from ..models.hf.auto import choose_class
from ..models.hf.model import empty_model
from .streamed_model import StreamedModel


def open_source(
    name: str, *, format: str, dtype: torch.dtype | None, device: torch.device, trust_remote_code: bool
) -> StreamedModel:
    """Check all files of a folder or hub repository, and build its model on the meta device, in the dtype to write."""
    folder = existing_folder(locate(name))
    checkpoint = open_reader(folder)
    if type(checkpoint) is not HFCheckpoint and not isinstance(checkpoint, DequantizedCheckpoint):
        raise ValueError(
            f"{name} is quantized already, or in qtensor's format. Give the original float model, "
            "or convert this one with qtensor export."
        )
    if "adapter_config.json" in side_files(folder):  # which also refuses a link out of the folder, before any work
        raise ValueError(
            f"{folder} also holds a PEFT adapter, which would be left out. Merge it into the model, or move it away."
        )
    stated = checkpoint.dtype
    checkpoint.dtype = served_dtype(format, dtype, stated)
    model = empty_model(folder, checkpoint.dtype, kind=choose_class(folder, trust_remote_code=trust_remote_code))
    return StreamedModel(model, checkpoint, device, is_cast=dtype is not None or checkpoint.dtype != stated)
