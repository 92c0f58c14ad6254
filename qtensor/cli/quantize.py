"""Quantize a transformers or diffusers model to int8, a block or a tensor at a time."""

import argparse
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..formats.comfy import schema as comfy
from ..formats.encoder import FORMATS, Encoder
from ..formats.serving import export_commands
from ..formats.weights import OWN_FORMAT
from ..io.atomic import check_output_folder
from ..io.safetensors_writer import size_of
from ..models.hf.auto import import_quietly, load_tokenizer
from ..quantization.api import quantize_
from ..quantization.config import Int8Config, Int8DynamicConfig, Int8StaticConfig
from ..quantization.selection import LayerSelection
from ..quantization.towers import tower_modules
from ..streaming.footprint import int8_bytes, whole_model_memory
from ..streaming.output import write_whole
from ..streaming.quality import HeldOutText, TextBatch, predicted_ids, runs_on_text, text_batch
from ..streaming.quantizer import BlockQuantizer
from ..streaming.source import open_source
from ..streaming.streamed_model import StreamedModel
from ..streaming.units import NotStreamableError
from . import adapters, diffusion, options, recipe
from .documents import Document
from .drawing import draw_evenly
from .half_precision import fast_matmuls
from .resources import check_memory, check_steps_fit
from .resuming import resumable
from .samples import make_samples, preview, sequences_needed
from .terminal import in_flags, print_commands, print_table, printable, readable_size
from .text_files import read_documents

_SEQUENCE_LENGTH = 256  # random sequences are shorter

_Result = tuple[str, tuple[float, float] | None]  # the report, and the perplexities before and after


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    add("--base", metavar="MODEL", help="if MODEL is an adapter, the model to merge it into")
    add("--calibration", type=options.path, metavar="FILE", help="a file, a folder, or a data set on the hub")
    add("--format", choices=(OWN_FORMAT, *FORMATS, comfy.FORMAT), default=OWN_FORMAT, help="(default: qtensor)")
    options.add_output_arguments(parser)
    add("--device", type=_device, default="cpu", help="where to run each block (default: cpu)")
    add("--in-memory", action="store_true", help="hold the whole model, which lets the report explain a bad result")
    options.add_remote_code_argument(parser)

    add = parser.add_argument_group("calibration text").add_argument
    add("--samples", type=options.positive, default=32, metavar="N", help="sequences to calibrate on (default: 32)")
    add(
        "--sequence-length",
        type=options.positive,
        default=_SEQUENCE_LENGTH,
        metavar="N",
        help="tokens in each (default: %(default)s)",
    )
    add("--text-column", default="text", metavar="NAME", help="the column or JSON key (default: text)")
    recipe.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    import_quietly()
    diffusers_folder = diffusion.find_folder(arguments)
    if diffusers_folder:
        diffusion.quantize(diffusers_folder, arguments)
        return
    recipe.make_config(arguments, [])  # validates the options before any long work
    output, inputs = arguments.output, filter(None, [arguments.calibration, Path(os.path.expanduser(arguments.model))])
    check_output_folder(output, overwrite=arguments.overwrite, inputs=inputs)
    documents = _draw_documents(arguments) if arguments.calibration else None
    with adapters.float_model(arguments) as name:
        _run_on(name, documents, arguments)


def _run_on(name: str, documents: list[Document] | None, arguments: argparse.Namespace) -> None:
    output = arguments.output
    source = open_source(
        name,
        format=arguments.format,
        dtype=arguments.dtype,
        device=arguments.device,
        trust_remote_code=arguments.trust_remote_code,
    )
    selection, files = recipe.select_layers(source.model, arguments), source.reader.files
    encoder = None
    if arguments.format != OWN_FORMAT:
        encoder = Encoder(source.model, arguments.format, None, inventory=source.inventory)
        encoder.check_selection({key for layer in selection.layers for key in layer.keys})
    calibration, held_out = ([], []) if documents is None else _batches(documents, source, arguments)
    with fast_matmuls(source.model.dtype, arguments.device):
        report, perplexities = _quantize(source, selection, encoder, calibration, held_out, arguments)

    print(in_flags(recipe.without_refused_advice(report, arguments.format)))
    sizes = [sum(path.stat().st_size for path in paths) for paths in (files.paths, output.glob("*.safetensors"))]
    rows = {"Wrote": f"{output} ({arguments.format})", "Size": " -> ".join(map(readable_size, sizes))}
    if perplexities:
        tokens = sum(len(predicted_ids(batch)) for batch in held_out)
        rows["Perplexity"] = "{:.2f} -> {:.2f} on {:,} held-out tokens".format(*perplexities, tokens)
    elif not held_out:
        rows["Accuracy"] = "not measured. --calibration FILE measures it"
    print_table(rows)
    if encoder:
        print_commands(export_commands(output))


def _quantize(
    source: StreamedModel,
    selection: LayerSelection,
    encoder: Encoder | None,
    calibration: Sequence[TextBatch],
    held_out: Sequence[TextBatch],
    arguments: argparse.Namespace,
) -> _Result:
    config = recipe.make_config(arguments, calibration)
    try:
        if arguments.in_memory:
            raise NotStreamableError("--in-memory asks for it")
        quantizer = BlockQuantizer(source, selection, config, held_out, encoder)
    except NotStreamableError as error:
        reason = str(error)
    else:
        return _quantize_by_block(source, quantizer, arguments)
    try:
        _check_whole_model_fits(source, selection, config, held_out, reason)
    except MemoryError:
        if arguments.calibration or arguments.in_memory or arguments.smooth is not None:
            raise
        note = f"Not smoothed, so less accurate: that needs the whole model in memory, since {reason}. It does not fit."
        warnings.warn(note, stacklevel=1)
        unsmoothed = argparse.Namespace(**vars(arguments) | {"smooth": False})
        report, _ = _quantize(source, selection, encoder, [], [], unsmoothed)
        return f"{report}\n{printable(note)}", None
    return _quantize_in_memory(source, selection, encoder, config, calibration, held_out, reason, arguments)


def _check_whole_model_fits(
    source: StreamedModel, selection: LayerSelection, config: Int8Config, held_out: Sequence[TextBatch], reason: str
) -> None:
    int8 = [source.meta_model.keys[layer.keys[0]] for layer in selection.layers]
    tokens = _SEQUENCE_LENGTH if config._is_random else max(map(len, map(predicted_ids, held_out)), default=0)
    way_out = "Use a larger machine, or options that work block by block, as --smooth false does without --calibration."
    needed = whole_model_memory(source, int8, tokens)
    check_memory(needed, source.device, f"The model must be held whole, since {reason}. That", way_out)


def _quantize_by_block(source: StreamedModel, quantizer: BlockQuantizer, arguments: argparse.Namespace) -> _Result:
    footprint = quantizer.footprint(arguments.max_part_size)
    check_steps_fit(footprint, source.device, has_text=bool(arguments.calibration), smooths=bool(quantizer.batches))
    with resumable(arguments, source, footprint.disk, _tokens(quantizer.batches)) as journal:
        outcome = quantizer.run(journal, arguments.max_part_size)
    if outcome.report._held_out.is_bad:
        kl, error = outcome.report.kl, outcome.report.output_error
        distance = f"An output error of {error:.0%}" if kl is None else f"KL {kl:.2g}"
        warnings.warn(
            f"{distance} is a large loss of accuracy. The report lists the layers with the largest "
            "errors. --in-memory finds those that cost most, and tries remedies.",
            stacklevel=1,
        )
    return str(outcome.report), outcome.perplexities


def _quantize_in_memory(
    source: StreamedModel,
    selection: LayerSelection,
    encoder: Encoder | None,
    config: Int8Config,
    calibration: Sequence[TextBatch],
    held_out: Sequence[TextBatch],
    reason: str,
    arguments: argparse.Namespace,
) -> _Result:
    """Call `quantize_`, as a script would, and measure what is written."""
    model = source.model

    def work() -> _Result:
        print(f"The model is quantized in memory, not block by block, since {printable(in_flags(reason))}.", flush=True)
        text = HeldOutText(held_out, journal.folder / "logits.zip", source.device)
        with source.loaded():
            before = text.measure_original(model)
            if config.quantize_vision and held_out and config.calibration is not None:  # text does not reach a tower
                towers = tower_modules(model)
                per_token = Int8DynamicConfig(skip=config.skip, rotate=config._rotation, quantize_vision=True)
                quantize_(model, per_token, lambda module, _: module in towers)
            report = quantize_(model, config)
            write_whole(source, encoder, journal.output, arguments.max_part_size)
        if not before:
            return str(report), None
        written = source.open_written(journal.output)
        with written.loaded():
            after = text.measure_quantized(written.model)
        return str(report), (before, after[0]) if after and after[0] else None

    saved = sum(layer.weight.nbytes - int8_bytes(layer.weight.shape) for layer in selection.layers)
    disk = size_of(source.meta_model.specs) - saved
    with resumable(arguments, source, disk, _tokens([*calibration, *held_out])) as journal:
        return journal.run("in-memory", work)


def _tokens(batches: Sequence[TextBatch]) -> list:
    return [[value.tolist() for value in batch.values() if torch.is_tensor(value)] for batch in batches]


def _draw_documents(arguments: argparse.Namespace) -> list[Document]:
    documents = read_documents(arguments.calibration, arguments.text_column)
    return draw_evenly(documents, sequences_needed(arguments.samples), arguments.sequence_length)


def _batches(
    documents: list[Document], source: StreamedModel, arguments: argparse.Namespace
) -> tuple[list[TextBatch], list[TextBatch]]:
    """The batches to calibrate on, and those that are held out."""
    model, folder = source.model, source.reader.folder
    if not runs_on_text(model):
        needs = "more than text" if model.main_input_name == "input_ids" else f"{model.main_input_name} and no text"
        raise ValueError(f"{folder} takes {needs}, so it cannot be calibrated. Leave out --calibration.")
    length = _sequence_length(arguments.sequence_length, model.config.get_text_config())
    are_ids = all(isinstance(document, list) for document in documents)
    tokenizer = None
    if not are_ids or any(folder.glob("tokenizer*")):
        tokenizer = load_tokenizer(folder, trust_remote_code=arguments.trust_remote_code)
    samples = make_samples(documents, tokenizer, arguments.samples, length, arguments.calibration)
    largest = int(torch.cat(samples.calibration + samples.held_out).max())
    rows = len(model.get_input_embeddings().weight)
    if largest >= rows:
        origin = arguments.calibration if are_ids else f"The tokenizer in {folder}"
        raise ValueError(
            f"{origin} gives token {largest}, and the model has {rows} embeddings. "
            "Use the model's own tokenizer, or resize the embeddings."
        )
    print(f"The first sample begins: {preview(samples, tokenizer)}", flush=True)
    if len(samples.calibration) < arguments.samples and isinstance(recipe.make_config(arguments, []), Int8StaticConfig):
        message = f"{arguments.calibration} gives only {len(samples.calibration)} of {arguments.samples} samples."
        warnings.warn(f"{message} More text gives safer scales.", stacklevel=1)
    calibration, held_out = ([text_batch(model, sequence) for sequence in sequences] for sequences in samples)
    return calibration, held_out


def _sequence_length(asked: int, config: Any) -> int:
    if asked < 2:
        raise ValueError("--sequence-length 1 leaves no token to predict. Use 2 or more.")
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "n_positions"))
    return min([asked, *(limit for limit in limits if isinstance(limit, int) and limit > 1)])


def _device(text: str) -> torch.device:
    try:
        device = torch.empty(0, device=text).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not available ({error})") from None
    if device.type == "meta":
        raise argparse.ArgumentTypeError("'meta' holds no values")
    return device
