"""The report that `quantize_` returns."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from .accounting import FloatTensor, ParameterCount
from .calibration.evaluate import evaluate
from .calibration.experts import FEW_TOKENS
from .calibration.held_out import HeldOutResult
from .calibration.runner import ModelRunner
from .layer_scales import LayerScales
from .selection import LinearLayer, stacked_layers

_LISTED_LAYERS = 8
_LISTED_NAMES = 3
_PLOTTED_LAYERS = 30
_MANY_CLIPPED = 1e-5


class LayerReport(NamedTuple):
    """The metrics of one quantized layer. They are None unless the layer ran on calibration batches.

    Attributes:
        name: The module's name, or for stacked experts the parameter's.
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
        rare_experts: The number of tokens of each expert that had few, and so was also calibrated on those of others.
        unfolded: The layers that `exportable=True` left unsmoothed and scaled per token.
        unsmoothed: The layers that `calibration="random"` could not smooth: its ids did not reach them, or overflowed.
    """

    layers: list[LayerReport]
    skipped: dict[str, str]
    bytes_before: int
    bytes_after: int
    _scales: dict[str, LayerScales] = field(compare=False)
    _parameters: ParameterCount = field(default_factory=ParameterCount)
    rare_experts: dict[str, int] = field(default_factory=dict)
    unfolded: list[str] = field(default_factory=list)
    _held_out: HeldOutResult = field(default_factory=HeldOutResult)
    _is_recounted: bool = False
    unsmoothed: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.layers = sorted(self.layers, key=lambda layer: -(layer.error or 0))

    @property
    def kl(self) -> float | None:
        """The mean KL(float ‖ quantized) per token, in nats, on held-out calibration batches. None without any."""
        return self._held_out.kl

    @property
    def output_error(self) -> float | None:
        """For a model without logits, the mean relative error per token of its output on the same batches."""
        return self._held_out.output_error

    @property
    def int8_fraction(self) -> float:
        """The fraction of the model's parameters that is int8."""
        return self._parameters.int8 / max(1, self._parameters.total)

    @property
    def float_tensors(self) -> dict[str, FloatTensor]:
        """The size of every other parameter and the reason that it is float, by name, with the largest first."""
        return dict(self._parameters.floats)

    def count_clipped(self, model: nn.Module, batches: Iterable[Any]) -> "Report":
        """Count the clipped inputs on other batches, such as the text that the model will serve.

        Args:
            model: The quantized model.
            batches: Batches in the same form as calibration batches.

        Returns:
            A copy of this report with new `clipped` and `values` counts.
        """
        stacks = {layer.name: layer for layer in stacked_layers(model).layers}
        watched = [stacks.get(name) or LinearLayer([name], [model.get_submodule(name)], []) for name in self._scales]
        metrics = evaluate(ModelRunner(model, batches), watched, self._scales)
        layers = []
        for layer in self.layers:
            _, clipped, values = metrics.get(layer.name, (None, None, None))
            layers.append(layer._replace(clipped=clipped, values=values))
        return replace(self, layers=layers, _is_recounted=True)

    @property
    def advice(self) -> list[str]:
        """What was measured to help a bad result, and whether inputs are clipped. Empty after a good run."""
        advice = self._held_out.describe()[1:]
        static = [layer for layer in self.layers if layer.is_static]
        clipping = [layer for layer in static if (layer.clipped or 0) > _MANY_CLIPPED * (layer.values or 0)]
        if self._is_recounted and clipping:
            worst = max(clipping, key=lambda layer: layer.clipped or 0)
            advice.append(f"Inputs are clipped, most in {worst.name}: calibrate on more text like this.")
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
            *self._held_out.describe()[:1],
            f"Quantized {len(self.layers)} layers ({static} static, {len(self.layers) - static} dynamic): "
            f"{self.bytes_before / 1e6:,.1f} MB → {self.bytes_after / 1e6:,.1f} MB",
        ]
        listed = self.layers[:_LISTED_LAYERS]
        width = max((len(_label(layer)) for layer in listed), default=0)
        for layer in listed:
            error = "" if layer.error is None else f"  error {layer.error:6.2%}"
            clipped = "" if layer.clipped is None else f"  clipped {layer.clipped:,} of {layer.values:,}"
            lines.append(f"  {_label(layer):{width}}{error}{clipped}".rstrip())
        if len(self.layers) > len(listed):
            lines.append(f"  and {len(self.layers) - len(listed)} more")
        lines += self._describe_floats()
        if self.rare_experts:
            rare = sorted(self.rare_experts, key=lambda name: self.rare_experts[name])
            unused = list(self.rare_experts.values()).count(0)
            lines.append(
                f"{len(rare)} experts had under {FEW_TOKENS} tokens, and {unused} had none, so they were also "
                f"calibrated on other experts' tokens: {_some(rare)}"
            )
        if self.unfolded:
            names = _some(self.unfolded)
            lines.append(f"Unsmoothed and scaled per token, since smoothing cannot be folded there: {names}")
        if self.unsmoothed:
            lines.append(
                f"Left unsmoothed, since the model cannot run them on random token ids: {_some(self.unsmoothed)}. "
                "Calibrate on batches that reach them."
            )
        return "\n".join(lines + self.advice)

    def _describe_floats(self) -> list[str]:
        """The int8 share, and a line for each reason that some parameters are float, with the largest share first."""
        skipped, others = defaultdict(list), defaultdict(list)  # names by reason
        sizes = Counter[str]()
        for name, reason in self.skipped.items():
            skipped[reason].append(name)
        for name, (numel, reason) in self._parameters.floats.items():
            others[reason].append(name)
            sizes[reason] += numel
        total = self._parameters.total
        lines = [f"{self.int8_fraction:.1%} of {total:,} parameters are int8"] if total else []
        for reason in sorted(skipped | others, key=lambda reason: -sizes[reason]):
            share = f" ({sizes[reason] / total:.1%} of the parameters)" if sizes[reason] else ""
            if reason in skipped:
                lines.append(f"Skipped {_some(skipped[reason])}: {reason}{share}")
            else:
                lines.append(f"Left {_some(others[reason])}: {reason}{share}")
        return lines


def layer_reports(
    layers: Sequence[LinearLayer], scales: Mapping[str, LayerScales], metrics: Mapping[str, tuple[Any, ...]]
) -> list[LayerReport]:
    """A row for each name of each layer. `metrics` is the result of `evaluate`."""
    return [
        LayerReport(name, scales[layer.name].input_scale is not None, *metrics.get(layer.name, ()))
        for layer in layers
        for name in layer.names
    ]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(names[:_LISTED_NAMES]) + more


def _label(layer: LayerReport) -> str:
    return (layer.name or "(the model)") + ("" if layer.is_static else " (dynamic)")
