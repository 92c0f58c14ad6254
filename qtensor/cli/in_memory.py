"""Quantizing a model that is held in memory as a whole, for what cannot be done block by block."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..formats.exporting import ExportWriter
from ..formats.pretrained.writer import PretrainedWriter
from ..formats.side_files import copy_files, side_files
from ..formats.weights import OWN_FORMAT
from ..io.atomic import check_output_folder
from ..quantization.api import quantize_
from ..quantization.config import Int8Config, Int8DynamicConfig
from ..quantization.selection import LayerSelection
from ..quantization.towers import tower_modules
from ..streaming.footprint import int8_bytes
from ..streaming.quality import HeldOutText, TextBatch
from ..streaming.quantizer import Outcome
from ..streaming.streamed_model import StreamedModel
from .resources import check_memory


def check_fits(source: StreamedModel, selection: LayerSelection, reason: str, arguments: argparse.Namespace) -> None:
    """Raise unless there is memory for the float model beside its int8 weights, and disk for the result."""
    floats = sum(spec.nbytes for spec in source.meta_model.specs.values())
    int8 = sum(int8_bytes(layer.weight.shape) for layer in selection.layers)
    way_out = "Use a larger machine, or options that work block by block, as all do without --calibration."
    check_memory(floats + int8, source.device, f"The model must be held whole, since {reason}. That", way_out)
    size = floats + int8 - sum(layer.weight.nbytes for layer in selection.layers)
    check_output_folder(arguments.output, overwrite=arguments.overwrite, size=size)


def quantize_in_memory(
    source: StreamedModel,
    config: Int8Config,
    held_out: Sequence[TextBatch],
    staged: Path,
    arguments: argparse.Namespace,
) -> Outcome:
    """Quantize the whole model with `quantize_`, write it to `staged`, and measure what was written."""
    model, folder = source.model, source.reader.folder
    logits = staged / "logits.zip"
    text = HeldOutText(held_out, logits, source.device)
    with source.loaded():
        before = text.measure_original(model)
        if config.quantize_vision and config.calibration is not None:  # text does not reach a tower
            towers = tower_modules(model)
            per_token = Int8DynamicConfig(skip=config.skip, rotate=config.rotate, quantize_vision=True)
            quantize_(model, per_token, lambda module, _: module in towers)
        report = quantize_(model, config)
        is_own = arguments.format == OWN_FORMAT
        writer = PretrainedWriter(model) if is_own else ExportWriter(model, arguments.format, None)
        writer.write(staged, arguments.max_part_size)
    written = source.open_written(staged)
    with written.loaded():
        after = text.measure_quantized(written.model)
    logits.unlink(missing_ok=True)
    copy_files(folder, side_files(folder), staged)
    return Outcome(report, (before, after[0]) if before and after else None)
