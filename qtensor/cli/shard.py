"""Write each tensor-parallel rank's own files, for vLLM's sharded_state loader."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..formats.detection import open_model, reader_class
from ..formats.encoder import FORMATS
from ..formats.engines.config_view import DecoderSpec
from ..formats.serving import shard_commands
from ..formats.vllm_shards.partition import check_divisible
from ..formats.vllm_shards.writer import shard
from ..io.atomic import check_output_folder, staging_folder
from ..io.folders import CONFIG, existing_folder, read_json
from ..io.safetensors_writer import MAX_PART_SIZE
from ..quantization.attention_scales import KEY_SCALE
from . import options
from .export import export_folder
from .terminal import print_commands, printable, readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=options.path, metavar="FOLDER", help="a checkpoint, float or int8, in any format")
    add("--tensor-parallel-size", type=options.positive, required=True, metavar="N", help="the number of ranks")
    options.add_output_arguments(parser)
    add("--format", choices=FORMATS, help=f"what a folder in qtensor's format becomes (default: {FORMATS[0]})")
    add("--enable-compress", action="store_true", help="turn W8A8S into W8A8SC, with msmodelslim's compressor")
    add("--compress-process-num", type=options.positive, metavar="N", help="its processes for each rank (default: 1)")


def run(arguments: argparse.Namespace) -> None:
    if arguments.compress_process_num and not arguments.enable_compress:
        raise ValueError("--compress-process-num does nothing on its own. Add --enable-compress, or leave it out.")
    with _servable(arguments) as folder:
        left_out = shard(
            folder,
            arguments.output,
            arguments.tensor_parallel_size,
            dtype=arguments.dtype,
            max_part_size=arguments.max_part_size,
            overwrite=arguments.overwrite,
            compress_processes=(arguments.compress_process_num or 1) if arguments.enable_compress else None,
        )
    if left_out:
        print(f"Left out: {printable(', '.join(left_out))}")
    size = sum(path.stat().st_size for path in arguments.output.glob("*.safetensors"))
    print(f"Wrote {printable(str(arguments.output))}: {readable_size(size)} of weights.")
    print_commands(shard_commands(arguments.output))


@contextlib.contextmanager
def _servable(arguments: argparse.Namespace) -> Iterator[Path]:
    """Yield the folder to shard. One in qtensor's format is exported first, to a temporary folder beside the output."""
    folder = existing_folder(arguments.folder)
    if not reader_class(folder).is_own:
        if arguments.format:
            raise ValueError("--format is for a folder in qtensor's format. Leave it out, or run qtensor export first.")
        yield folder
        return
    if arguments.enable_compress:
        raise ValueError(
            f"--enable-compress needs a W8A8S checkpoint, and {folder} is in qtensor's format. Leave it out."
        )
    check_output_folder(arguments.output, overwrite=arguments.overwrite, inputs=[folder])
    decoder = DecoderSpec(read_json(folder, CONFIG), folder / CONFIG)
    decoder.check_servable()
    check_divisible(decoder.modules(), arguments.tensor_parallel_size, folder)
    if any(KEY_SCALE in name for name in open_model(folder).attention_scales()):
        raise ValueError(
            f"{folder} has scales for an int8 cache, which shards cannot carry. "
            "Serve the result of qtensor export --format ascend unsharded, or quantize without --kv-cache."
        )
    with staging_folder(arguments.output.resolve(), exclusive=False) as scratch:
        exported = scratch / "export"
        options = {"output": exported, "format": arguments.format or FORMATS[0], "trust_remote_code": False}
        export_folder(argparse.Namespace(**vars(arguments) | options | {"max_part_size": MAX_PART_SIZE}))
        yield exported
