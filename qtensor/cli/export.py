"""Convert a quantized checkpoint to a serving engine's format."""

import argparse

import torch

from ..formats.compressed_tensors import schema as compressed_tensors
from ..formats.detection import open_model
from ..formats.encoder import FORMATS, Encoder
from ..io.atomic import check_output_folder, replacing_folder
from ..io.folders import existing_folder
from ..models.hf.auto import choose_class, import_quietly
from ..models.hf.model import empty_model
from ..quantization.attention_scales import KEY_SCALE
from ..streaming.converter import BlockConverter
from ..streaming.streamed_model import StreamedModel
from . import options
from .resuming import move_to_staging, resumable
from .terminal import printable, readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=options.path, metavar="FOLDER", help="an int8 checkpoint, in any format")
    parser.add_argument("--format", choices=FORMATS, default=FORMATS[0], help=f"(default: {FORMATS[0]})")
    options.add_output_arguments(parser)
    options.add_remote_code_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    export_folder(arguments)
    size = sum(path.stat().st_size for path in arguments.output.glob("*.safetensors"))
    print(f"Wrote {printable(str(arguments.output))} ({arguments.format}): {readable_size(size)} of weights.")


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
    kind = choose_class(folder, trust_remote_code=arguments.trust_remote_code, must_generate=False)
    source = StreamedModel(empty_model(folder, reader.dtype, kind=kind), reader, torch.device("cpu"))
    converter = BlockConverter(source, Encoder(source.model, arguments.format, arguments.dtype))
    with (
        replacing_folder(arguments.output, overwrite=arguments.overwrite, inputs=[folder]) as staged,
        resumable(arguments, source, converter.footprint(arguments.max_part_size)) as journal,
    ):
        move_to_staging(converter.run(journal, arguments.max_part_size), folder, staged, arguments)
