"""The flags that say how to quantize, and the config that they make."""

import argparse
import shlex
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..formats.ascend import schema as ascend
from ..formats.compressed_tensors import schema as compressed_tensors
from ..formats.weights import OWN_FORMAT
from ..quantization.config import Int8Config, Int8DynamicConfig, Int8StaticConfig
from ..quantization.selection import LayerSelection, select
from . import options

_STATIC_OPTIONS = ("symmetric", "dynamic_fraction")
_CALIBRATED_OPTIONS = ("smooth", "kv_cache", *_STATIC_OPTIONS)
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
    add("--rotate", type=options.positive, nargs="?", const=True, default=False, metavar="N", help="not exportable")
    add("--dynamic", action="store_true", help="use per-token input scales, as is done without --calibration")
    add("--smooth", type=_smooth, help="true (the default), false, or SmoothQuant's strength from 0 to 1")
    add("--symmetric", action="store_const", const=True, help="no zero points, as some loaders need")
    add("--dynamic-fraction", type=float, metavar="F", help="the share of layers that may get per-token scales")
    add("--kv-cache", action="store_const", const=True, help="also measure scales for an int8 cache")


def make_config(arguments: argparse.Namespace, batches: Sequence[Any]) -> Int8Config:
    """Raise for flags that exclude each other, or that the format cannot store."""
    refused = [_flag(name) for name in _REFUSED[arguments.format] if getattr(arguments, name)]
    if refused:
        raise ValueError(
            f"The {arguments.format} format cannot carry {refused[0]}. Leave it out, or use --format qtensor."
        )
    chosen = {name: getattr(arguments, name) for name in ("skip", "quantize_head", "quantize_vision", "rotate")}
    chosen["exportable"] = arguments.format != OWN_FORMAT
    calibrated = {
        name: getattr(arguments, name) for name in _CALIBRATED_OPTIONS if getattr(arguments, name) is not None
    }
    if arguments.calibration and not arguments.dynamic:
        return Int8StaticConfig(batches, **chosen, **calibrated)
    static = [_flag(name) for name in _STATIC_OPTIONS if name in calibrated]
    if static and arguments.dynamic:
        raise ValueError(f"{static[0]} is for calibrated scales, which --dynamic does without. Leave out one of them.")
    if (len(calibrated) == 1 and arguments.smooth is False) or not (calibrated or arguments.calibration):
        return Int8DynamicConfig(**chosen)
    if not arguments.calibration:
        name = next(name for name, value in calibrated.items() if value is not False)
        raise ValueError(f"{_flag(name)} needs text to calibrate on. Add --calibration FILE, or leave it out.")
    return Int8DynamicConfig(calibration=batches, **chosen, **calibrated)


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


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _smooth(text: str) -> bool | float:
    try:
        return {"true": True, "false": False}[text.lower()] if text.isalpha() else float(text)
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not true, false or a number") from None
