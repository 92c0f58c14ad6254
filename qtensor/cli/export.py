"""Convert a quantized checkpoint to a serving engine's format."""

import argparse
import warnings

import torch

from ..formats.compressed_tensors import schema as compressed_tensors
from ..formats.detection import open_model
from ..formats.encoder import FORMATS, Encoder
from ..formats.serving import export_commands
from ..io.atomic import check_output_folder
from ..io.folders import existing_folder
from ..io.safetensors_writer import size_of
from ..models.hf.auto import choose_class, import_quietly
from ..models.hf.model import empty_model
from ..quantization.attention_scales import KEY_SCALE
from ..quantization.calibration.apply import apply
from ..quantization.calibration.random_tokens import random_ids
from ..quantization.selection import LayerSelection
from ..quantization.unrotating import ENGINE_CONFIG, describe_cost, is_rotated, rotated_layers, unrotated_scales
from ..streaming.footprint import estimate_footprint, whole_model_memory
from ..streaming.large_experts import divisible_stacks, with_groups
from ..streaming.output import OutputWriter, Piece, write_whole
from ..streaming.quality import runs_on_text, text_batch
from ..streaming.quantizer import BlockQuantizer
from ..streaming.schedule import Step, make_schedule
from ..streaming.streamed_model import StreamedModel
from ..streaming.units import NotStreamableError, find_units
from . import options
from .resources import check_memory, check_steps_fit
from .resuming import resumable
from .terminal import print_commands, printable, readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=options.path, metavar="FOLDER", help="an int8 checkpoint, in any format")
    parser.add_argument("--format", choices=FORMATS, default=FORMATS[0], help=f"(default: {FORMATS[0]})")
    options.add_output_arguments(parser)
    options.add_remote_code_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    export_folder(arguments)
    size = sum(path.stat().st_size for path in arguments.output.glob("*.safetensors"))
    print(f"Wrote {printable(str(arguments.output))} ({arguments.format}): {readable_size(size)} of weights.")
    print_commands(export_commands(arguments.output))


def export_folder(arguments: argparse.Namespace) -> None:
    import_quietly()
    folder = existing_folder(arguments.folder)
    check_output_folder(arguments.output, overwrite=arguments.overwrite, inputs=[folder])
    reader = open_model(folder)
    if not reader.is_quantized:
        raise ValueError(f"{folder} has no int8 layers. Use qtensor quantize with --format {arguments.format}.")
    if arguments.format == compressed_tensors.FORMAT and any(KEY_SCALE in name for name in reader.attention_scales()):
        raise ValueError(
            f"{folder} has scales for an int8 cache, which {arguments.format} cannot carry. "
            "Use --format ascend, or quantize without --kv-cache."
        )
    kind = choose_class(folder, trust_remote_code=arguments.trust_remote_code)
    source = StreamedModel(empty_model(folder, reader.dtype, kind=kind), reader, torch.device("cpu"))
    encoder = Encoder(source.model, arguments.format, arguments.dtype, inventory=source.inventory)
    rotated = {key for key, tensor in reader.stored_tensors() if is_rotated(tensor)}
    selection = rotated_layers(source.model, rotated)
    if selection.layers:
        kl = _quantize_again(source, selection, encoder, arguments)
        warnings.warn(describe_cost(len(selection.layers), kl), stacklevel=1)
    else:
        _convert(source, encoder, arguments)


def _quantize_again(
    source: StreamedModel, selection: LayerSelection, encoder: Encoder, arguments: argparse.Namespace
) -> float | None:
    """Write what `qtensor.export` would of a rotated model, and return the KL divergence from that."""
    model = source.model
    held_out = [text_batch(model, random_ids(model, seed=1)[0])] if runs_on_text(model) else []
    try:
        quantizer = BlockQuantizer(source, selection, ENGINE_CONFIG, held_out, encoder)
    except NotStreamableError as error:
        size = size_of(source.reader.files.specs)
        keys = [source.meta_model.keys[layer.keys[0]] for layer in selection.layers]
        needed = whole_model_memory(source, keys, sum(batch["input_ids"].numel() for batch in held_out))
        check_memory(needed, source.device, f"The model must be held whole, since {error}. That", "Free some.")
        with resumable(arguments, source, size) as journal, source.loaded():
            scales, kl = unrotated_scales(source.model, selection.layers)
            with apply(selection.layers, scales):
                write_whole(source, encoder, journal.output, arguments.max_part_size)
        return kl
    footprint = quantizer.footprint(arguments.max_part_size)
    check_steps_fit(footprint, source.device, has_text=False)
    with resumable(arguments, source, footprint.disk) as journal:
        return quantizer.run(journal, arguments.max_part_size).report.kl


def _convert(source: StreamedModel, encoder: Encoder, arguments: argparse.Namespace) -> None:
    """Write what `qtensor.export` would, block by block."""
    together = ([fold.producer, *fold.readers] for fold in encoder.folds)
    schedule = make_schedule(source.meta_model, list(find_units(source.model)), None, {}, together)
    stacks = divisible_stacks(source.model, source.reader, encoder.folds)
    schedule = with_groups(schedule, stacks, source.model, source.reader, encoder.folds)
    # An int8 weight counts with its float size in memory, which leaves room for one copy of its codes.
    ratio = size_of(source.reader.files.specs) / size_of(source.meta_model.specs)
    footprint = estimate_footprint(source, schedule, (), (), int(arguments.max_part_size / ratio))
    check_steps_fit(footprint, source.device, has_text=False)

    def convert(step: Step) -> Piece:
        return writer.write_piece(source.state(step.writes))

    with resumable(arguments, source, int(footprint.disk * ratio)) as journal:
        writer = OutputWriter(encoder, journal, arguments.max_part_size)
        writer.finish(source.for_each_step(schedule, journal, "exporting", convert))
