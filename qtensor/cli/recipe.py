"""The flags that say how to quantize, and the config that they make."""

import argparse
import shlex
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..formats.ascend import schema as ascend
from ..formats.compressed_tensors import schema as compressed_tensors
from ..formats.weights import OWN_FORMAT
from ..quantization.config import RANDOM, Int8Config, Int8DynamicConfig, Int8StaticConfig
from ..quantization.selection import LayerSelection, select
from . import options

_OPTIONS = ("skip", "quantize_head", "quantize_vision", "rotate", "smooth", "kv_cache")
_STATIC_OPTIONS = ("symmetric", "dynamic_fraction")
_BOOLEANS = {"true": True, "false": False}
_REFUSED = {  # by each format
    OWN_FORMAT: (),
    compressed_tensors.FORMAT: ("rotate", "kv_cache"),
    ascend.FORMAT: ("rotate",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("recipe").add_argument
    add("--skip", action="append", default=[], metavar="GLOB", help="keep these modules float; may be repeated")
    add("--quantize-head", action="store_true", help="include the output head")
    add("--quantize-vision", action="store_true", help="include vision and audio towers, with per-token scales")
    add("--rotate", type=_rotate, nargs="?", const=True, metavar="N", help="rotate inputs, in blocks of N or 128")
    add("--no-rotate", dest="rotate", action="store_const", const=False, help="do not, as for engines and --static")
    add("--static", action="store_const", const=True, help="calibrate one scale for each input, as for ascend")
    add("--dynamic", action="store_true", help="scale inputs per token, the default except for a calibrated ascend")
    add("--smooth", type=_smooth, help="true (the default), false, or SmoothQuant's strength from 0 to 1")
    add("--symmetric", action="store_const", const=True, help="--static, with no zero points")
    add("--dynamic-fraction", type=float, metavar="F", help="--static, but for this share of the layers")
    add("--kv-cache", action="store_const", const=True, help="also measure scales for an int8 cache")


def make_config(arguments: argparse.Namespace, batches: Sequence[Any]) -> Int8Config:
    """Raise for flags that exclude each other, or that the format cannot store."""
    refused = [name for name in _REFUSED[arguments.format] if getattr(arguments, name)]
    if refused:
        raise ValueError(
            f"The {arguments.format} format cannot carry {flag(refused[0])}. Leave it out, or use --format qtensor."
        )
    static = _given(arguments, "static", *_STATIC_OPTIONS)
    if static and arguments.dynamic:
        raise ValueError(f"{flag(min(static))} is for static scales, which --dynamic does without. Leave out one.")
    needs_text = static | _given(arguments, "kv_cache")
    if needs_text and not arguments.calibration:
        raise ValueError(
            f"{flag(min(needs_text))} needs text to calibrate on. Add --calibration FILE, or leave it out."
        )

    chosen = _given(arguments, *_OPTIONS, *_STATIC_OPTIONS) | {"exportable": arguments.format != OWN_FORMAT}
    if static or (arguments.calibration and arguments.format == ascend.FORMAT and not arguments.dynamic):
        return Int8StaticConfig(batches, **chosen)
    if arguments.smooth is False and not arguments.kv_cache:
        return Int8DynamicConfig(**chosen)
    return Int8DynamicConfig(calibration=batches if arguments.calibration else RANDOM, **chosen)


def select_layers(model: nn.Module, arguments: argparse.Namespace) -> LayerSelection:
    """Refuse to write a model with no quantized layer, unless it is in qtensor's format and has KV cache scales."""

    def selection(skip: Sequence[str]) -> LayerSelection:
        return select(
            model,
            skip,
            arguments.quantize_head,
            None,
            quantize_vision=arguments.quantize_vision,
            exportable=arguments.format != OWN_FORMAT,
        )

    layers, skipped = selected = selection(arguments.skip)
    if layers or (arguments.kv_cache and arguments.format == OWN_FORMAT):
        return selected
    if arguments.skip and selection(()).layers:
        flags = " ".join(f"--skip {shlex.quote(glob)}" for glob in arguments.skip)
        raise ValueError(f"{flags} leaves no layer to quantize. Skip fewer modules.")
    example = next((f" ({name}: {reason})" for name, reason in skipped.items()), "")
    raise ValueError(f"{arguments.model} has no layer to quantize{example}. Give a model with linear layers.")


def without_refused_advice(report: str, format: str) -> str:
    """Drop the lines of a report that suggest an option which the format cannot store."""
    return "\n".join(line for line in report.splitlines() if not any(f"{name}=" in line for name in _REFUSED[format]))


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _rotate(text: str) -> bool | int:
    return _BOOLEANS[text.lower()] if text.lower() in _BOOLEANS else options.positive(text)


def _smooth(text: str) -> bool | float:
    try:
        return _BOOLEANS[text.lower()] if text.isalpha() else float(text)
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not true, false or a number") from None
