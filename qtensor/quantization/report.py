"""The report that `quantize_` returns."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from .calibration.evaluate import evaluate
from .calibration.runner import ModelRunner
from .layer_scales import LayerScales
from .selection import LinearLayer

_LISTED_LAYERS = 8
_LISTED_NAMES = 3
_PLOTTED_LAYERS = 30
_LARGE_ERROR = 0.05
_MANY_CLIPPED = 1e-5


class LayerReport(NamedTuple):
    """The metrics of one quantized layer. They are None unless the layer ran on calibration batches.

    Attributes:
        name: The module's name.
        is_static: Whether the input has a calibrated scale, rather than one per token.
        error: The mean over tokens of `‖int8 output − float output‖ / ‖float output‖`.
        clipped: The number of input values that were outside the int8 range.
        values: The number of input values.
    """

    name: str
    is_static: bool
    error: float | None = None
    clipped: int | None = None
    values: int | None = None


@dataclass(repr=False)
class Report:
    """The result of `quantize_`. Printing it gives a summary and advice.

    Attributes:
        layers: The quantized layers, with the largest error first.
        skipped: The reason that each other linear layer stayed float, by module name.
        bytes_before: The size of the quantized layers' weights on this rank, before quantization.
        bytes_after: Their size after it.
    """

    layers: list[LayerReport]
    skipped: dict[str, str]
    bytes_before: int
    bytes_after: int
    _scales: dict[str, LayerScales] = field(compare=False)

    def __post_init__(self) -> None:
        self.layers = sorted(self.layers, key=lambda layer: -(layer.error or 0))

    def count_clipped(self, model: nn.Module, batches: Iterable[Any]) -> "Report":
        """Count the clipped inputs on other batches, such as the text that the model will serve.

        Args:
            model: The quantized model.
            batches: Batches in the same form as calibration batches.

        Returns:
            A copy of this report with new `clipped` and `values` counts.
        """
        watched = [LinearLayer([name], [model.get_submodule(name)], []) for name in self._scales]
        metrics, layers = evaluate(ModelRunner(model, batches), watched, self._scales), []
        for layer in self.layers:
            _, clipped, values = metrics.get(layer.name, (None, None, None))
            layers.append(layer._replace(clipped=clipped, values=values))
        return replace(self, layers=layers)

    @property
    def advice(self) -> list[str]:
        """Suggestions for layers that clip their inputs or have a large error. Empty if there are none."""
        advice, static = [], [layer for layer in self.layers if layer.is_static]
        if clipping := [layer for layer in static if (layer.clipped or 0) > _MANY_CLIPPED * (layer.values or 0)]:
            worst = max(clipping, key=lambda layer: layer.clipped or 0)
            advice.append(f"Inputs are clipped, most in {worst.name}: calibrate on more text like this.")
        if noisy := [layer for layer in self.layers if (layer.error or 0) > _LARGE_ERROR]:
            remedies = []
            if all(scales.rotation == 1 for scales in self._scales.values()):
                remedies.append("rotate=True (the most accurate, but not exportable)")
            if any(layer.is_static for layer in noisy):
                remedies.append("a larger dynamic_fraction")
            remedies.append(f"skip=[{noisy[0].name!r}]")
            advice.append(f"{len(noisy)} layers have an error over {_LARGE_ERROR:.0%}. Try {', or '.join(remedies)}.")
        return advice

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Plot the largest errors, and the clipping of the same layers. This needs matplotlib.

        Args:
            path: A file to save the figure to.

        Returns:
            The `matplotlib.figure.Figure`.
        """
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("Plotting the report needs matplotlib. Install it, or qtensor's extra 'plot'.") from error
        layers = [layer for layer in self.layers if layer.error is not None][:_PLOTTED_LAYERS][::-1]
        if not layers:
            raise ValueError("This report has no errors to plot: they are measured only on calibration batches.")
        figure = Figure(figsize=(10, 1.4 + 0.24 * len(layers)), layout="constrained")
        errors, clipping = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
        positions = range(len(layers))
        errors.barh(positions, [100 * (layer.error or 0) for layer in layers])
        errors.set_yticks(positions, [_label(layer) for layer in layers], parse_math=False)
        errors.set(xlabel="output error, %", title=f"The {len(layers)} largest errors of {len(self.layers)} layers")
        clipping.barh(positions, [1e6 * (layer.clipped or 0) / (layer.values or 1) for layer in layers], color="C1")
        clipping.set(xlabel="inputs clipped, per million", xlim=(0, None))
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        static = sum(layer.is_static for layer in self.layers)
        lines = [
            f"Quantized {len(self.layers)} layers ({static} static, {len(self.layers) - static} dynamic): "
            f"{self.bytes_before / 1e6:,.1f} MB → {self.bytes_after / 1e6:,.1f} MB"
        ]
        listed = self.layers[:_LISTED_LAYERS]
        width = max((len(_label(layer)) for layer in listed), default=0)
        for layer in listed:
            error = "" if layer.error is None else f"  error {layer.error:6.2%}"
            clipped = "" if layer.clipped is None else f"  clipped {layer.clipped:,} of {layer.values:,}"
            lines.append(f"  {_label(layer):{width}}{error}{clipped}".rstrip())
        if len(self.layers) > len(listed):
            lines.append(f"  and {len(self.layers) - len(listed)} more, in .layers")
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
            lines.append(f"Skipped {', '.join(names[:_LISTED_NAMES])}{more}: {reason}")
        return "\n".join(lines + self.advice)


def _label(layer: LayerReport) -> str:
    return (layer.name or "(the model)") + ("" if layer.is_static else " (dynamic)")
