"""Write each tensor-parallel rank's own files, for vLLM's sharded_state loader."""

import argparse

from ..formats.vllm_shards.writer import shard
from . import options
from .terminal import printable, readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=options.path, metavar="FOLDER", help="a float, compressed-tensors or Ascend checkpoint")
    add("--tensor-parallel-size", type=options.positive, required=True, metavar="N", help="the number of ranks")
    options.add_output_arguments(parser)
    add("--enable-compress", action="store_true", help="turn W8A8S into W8A8SC, with msmodelslim's compressor")
    add("--compress-process-num", type=options.positive, metavar="N", help="its processes for each rank (default: 1)")


def run(arguments: argparse.Namespace) -> None:
    if arguments.compress_process_num and not arguments.enable_compress:
        raise ValueError("--compress-process-num does nothing on its own. Add --enable-compress, or leave it out.")
    ranks = arguments.tensor_parallel_size
    shard(
        arguments.folder,
        arguments.output,
        ranks,
        dtype=arguments.dtype,
        max_part_size=arguments.max_part_size,
        overwrite=arguments.overwrite,
        compress_processes=(arguments.compress_process_num or 1) if arguments.enable_compress else None,
    )
    size = sum(path.stat().st_size for path in arguments.output.glob("*.safetensors"))
    print(f"Wrote {printable(str(arguments.output))}: {readable_size(size)} of weights.")
    print(f"Serve it with --load-format sharded_state --tensor-parallel-size {ranks}.")
