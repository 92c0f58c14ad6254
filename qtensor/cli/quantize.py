"""Quantize a transformers language model to int8, and compare it with the original."""

import argparse
import logging
import math
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from .._compat import PYTREE_LOGGER
from ..formats import exporting
from ..formats.ascend import schema as ascend
from ..formats.compressed_tensors import schema as compressed_tensors
from ..formats.hf_checkpoint import HFCheckpoint
from ..formats.loading import from_pretrained
from ..formats.native import reader as native
from ..formats.native.writer import NativeWriter
from ..integrations.transformers import import_transformers
from ..io.atomic import check_output_folder, replacing_folder
from ..io.folders import CONFIG, auxiliary_files, copy_files
from ..models.config_view import DecoderSpec
from ..quantization.api import quantize_
from ..quantization.config import Int8DynamicConfig, Int8StaticConfig
from ..quantization.selection import select
from . import options
from .half_precision import fast_matmuls
from .models import load_model, load_tokenizer, open_model
from .samples import Samples, make_samples, perplexity, preview
from .terminal import print_table, readable_size
from .text_files import read_documents

_STATIC_OPTIONS = ("smooth", "symmetric", "dynamic_fraction", "kv_cache")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    add("--calibration", type=options.path, required=True, metavar="FILE", help="text, JSON, CSV or Parquet")
    add("--format", choices=(native.FORMAT, *exporting.FORMATS), default=native.FORMAT, help="(default: qtensor)")
    options.add_output_arguments(parser)
    add("--device", type=_device, default="cpu", help="where to run the model (default: cpu)")

    add = parser.add_argument_group("calibration text").add_argument
    add("--samples", type=options.positive, default=32, metavar="N", help="sequences to calibrate on (default: 32)")
    add("--sequence-length", type=options.positive, default=256, metavar="N", help="tokens in each (default: 256)")
    add("--text-column", default="text", metavar="NAME", help="the column or JSON key (default: text)")

    add = parser.add_argument_group("recipe").add_argument
    add("--skip", action="append", default=[], metavar="GLOB", help="keep these modules float; may be repeated")
    add("--quantize-head", action="store_true", help="include the output head")
    add("--rotate", type=options.positive, nargs="?", const=True, default=False, metavar="N", help="not exportable")
    add("--dynamic", action="store_true", help="use per-token input scales; the text is only for the perplexity")
    add("--smooth", type=_smooth, help="true (the default), false, or SmoothQuant's strength from 0 to 1")
    add("--symmetric", action="store_const", const=True, help="no zero points, as some loaders need")
    add("--dynamic-fraction", type=float, metavar="F", help="the share of layers that may get per-token scales")
    add("--kv-cache", action="store_const", const=True, help="also measure scales for an int8 cache")


def run(arguments: argparse.Namespace) -> None:
    for noisy in ("torchao", PYTREE_LOGGER):  # transformers imports torchao, which warns of GPU libraries
        logging.getLogger(noisy).setLevel(logging.ERROR)
    import_transformers()
    _config(arguments, [])  # validates the options before any long work
    _check_exportable(arguments)
    output, inputs = arguments.output, [arguments.calibration, Path(os.path.expanduser(arguments.model))]
    check_output_folder(output, overwrite=arguments.overwrite, inputs=inputs)
    documents = read_documents(arguments.calibration, arguments.text_column)
    source = open_model(arguments.model)
    dtype = arguments.dtype or source.dtype
    if arguments.format != native.FORMAT:
        DecoderSpec(source.config, source.folder / CONFIG).check_servable()
        dtype = exporting.served_dtype(arguments.format, arguments.dtype, source.dtype)
    copied = auxiliary_files(source.folder)
    min_size = sum(spec.nbytes // spec.dtype.itemsize for spec in source.files.specs.values())  # one byte per element

    with replacing_folder(output, overwrite=arguments.overwrite, size=min_size, inputs=[source.folder]) as staged:
        length = _sequence_length(arguments.sequence_length, source)
        tokenizer = load_tokenizer(source.folder)
        samples = make_samples(documents, tokenizer, arguments.samples, length, arguments.calibration)
        print(f"The first sample begins: {preview(samples, tokenizer)}", flush=True)
        if len(samples.calibration) < arguments.samples and not arguments.dynamic:
            message = f"{arguments.calibration} gives only {len(samples.calibration)} of {arguments.samples} samples."
            warnings.warn(f"{message} More text gives safer scales.", stacklevel=1)
        copy_files(source.folder, [name for name in copied if name != CONFIG], staged)
        model = load_model(source.folder, dtype, arguments.device)
        _check_selection(model, arguments)
        with fast_matmuls(dtype, arguments.device):
            before = _original_perplexity(model, samples, source.folder)
            print(quantize_(model, _config(arguments, samples.calibration)))
        _write(model, staged, arguments)
        del model  # evaluate the written files, so that their rounding counts
        written = from_pretrained(staged, device=arguments.device)
        with fast_matmuls(dtype, arguments.device):
            after = perplexity(written, samples.held_out, "Measuring the result")
        if not math.isfinite(after):
            raise ValueError("The quantized model gives inf or NaN, so it was not kept. Try --dtype bfloat16.")

    size_before = sum(path.stat().st_size for path in source.files.paths)
    size_after = sum(path.stat().st_size for path in output.glob("*.safetensors"))
    held_out = sum(sequence.numel() for sequence in samples.held_out)
    rows = {
        "Wrote": f"{output} ({arguments.format})",
        "Size": f"{readable_size(size_before)} -> {readable_size(size_after)}",
        "Perplexity": f"{before:.2f} -> {after:.2f} on {held_out:,} held-out tokens",
    }
    print_table(rows)


def _config(arguments: argparse.Namespace, batches: list[torch.Tensor]) -> Int8StaticConfig | Int8DynamicConfig:
    common = {name: getattr(arguments, name) for name in ("skip", "quantize_head", "rotate")}
    static = {name: value for name in _STATIC_OPTIONS if (value := getattr(arguments, name)) is not None}
    if arguments.dynamic and static:
        flag = "--" + next(iter(static)).replace("_", "-")
        raise ValueError(f"{flag} is for calibrated scales, which --dynamic does without. Leave out one of them.")
    return Int8DynamicConfig(**common) if arguments.dynamic else Int8StaticConfig(batches, **common, **static)


def _check_exportable(arguments: argparse.Namespace) -> None:
    """Refuse flags that the format cannot store. `export` would too, but only after calibration."""
    refused = {
        "--rotate": arguments.rotate and arguments.format != native.FORMAT,
        "--kv-cache": arguments.kv_cache and arguments.format == compressed_tensors.FORMAT,
        "--quantize-head": arguments.quantize_head and arguments.format == ascend.FORMAT,
    }
    for flag in filter(refused.get, refused):
        raise ValueError(f"The {arguments.format} format cannot carry {flag}. Leave it out, or use --format qtensor.")


def _check_selection(model: Any, arguments: argparse.Namespace) -> None:
    """Refuse to write a model with no quantized layer, unless it is in qtensor's format and has KV cache scales."""
    layers, skipped = select(model, arguments.skip, arguments.quantize_head, None)
    if layers or (arguments.kv_cache and arguments.format == native.FORMAT):
        return
    if arguments.skip and select(model, (), arguments.quantize_head, None).layers:
        flags = " ".join(f"--skip {glob!r}" for glob in arguments.skip)
        raise ValueError(f"{flags} leaves no layer to quantize. Skip fewer modules.")
    example = next((f" ({name}: {reason})" for name, reason in skipped.items()), "")
    raise ValueError(f"{arguments.model} has no layer to quantize{example}. Give a model with linear layers.")


def _sequence_length(asked: int, source: HFCheckpoint) -> int:
    if asked < 2:
        raise ValueError("--sequence-length 1 leaves no token to predict. Use 2 or more.")
    limits = (source.config.get(key) for key in ("max_position_embeddings", "n_positions"))
    return min([asked, *(limit for limit in limits if isinstance(limit, int) and limit > 1)])


def _original_perplexity(model: Any, samples: Samples, folder: Path) -> float:
    """Measure the float model, reporting its own defects so that quantization is not blamed for them."""
    largest = int(torch.cat(samples.calibration + samples.held_out).max())
    if largest >= (rows := len(model.get_input_embeddings().weight)):
        raise ValueError(
            f"The tokenizer in {folder} gives token {largest}, and the model has {rows} embeddings. "
            "Use the model's own tokenizer, or resize the embeddings."
        )
    if not math.isfinite(result := perplexity(model, samples.held_out, "Measuring the original")):
        raise ValueError(
            f"{folder} gives inf or NaN before it is quantized. Check it with qtensor inspect, or try --dtype bfloat16."
        )
    return result


def _write(model: Any, folder: Path, arguments: argparse.Namespace) -> None:
    is_native = arguments.format == native.FORMAT
    writer = NativeWriter(model) if is_native else exporting.ExportWriter(model, arguments.format, None)
    check_output_folder(arguments.output, overwrite=arguments.overwrite, size=writer.size)
    writer.write(folder, arguments.max_part_size)


def _smooth(text: str) -> bool | float:
    try:
        return {"true": True, "false": False}[text.lower()] if text.isalpha() else float(text)
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not true, false or a number") from None


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not available ({error})") from None
