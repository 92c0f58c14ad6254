"""Quantizing a model folder block by block: read, calibrate, quantize, write and free."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..formats.encoder import Encoder
from ..formats.pretrained.encoder import OwnEncoder
from ..models.expert_groups import LazyStack
from ..quantization.accounting import count_parameters
from ..quantization.calibration.apply import apply, weight_readers
from ..quantization.calibration.attention import observed_attention
from ..quantization.calibration.evaluate import evaluate
from ..quantization.calibration.held_out import HeldOutResult
from ..quantization.calibration.inputs import layer_folds
from ..quantization.calibration.pipeline import Measurement, measure, uncalled_layers
from ..quantization.calibration.random_tokens import random_candidates
from ..quantization.calibration.runner import ModelRunner, watch_inputs
from ..quantization.config import Int8Config
from ..quantization.layer_scales import LayerScales
from ..quantization.report import LayerReport, Report, layer_reports
from ..quantization.selection import LayerSelection, LinearLayer
from .dataflow import Dataflow, UntraceableError, trace_dataflow
from .footprint import RunFootprint, estimate_footprint
from .journal import Journal
from .large_experts import cut_between_experts, quantized_lazily, with_groups
from .output import OutputWriter
from .quality import HeldOutText, TextBatch, without_cache
from .schedule import Step, make_schedule
from .streamed_model import StreamedModel
from .units import NotStreamableError, Unit, find_units


class Outcome(NamedTuple):
    report: Report
    perplexities: tuple[float, float] | None  # before and after


class BlockQuantizer:
    """Plans the quantization of a model, without reading its weights. The scales are those of `quantize_`.

    Args:
        source: The float model.
        selection: Its layers.
        config: The options. Its calibration is None, `"random"`, or a list of `TextBatch`es.
        held_out: Batches to compare the two models on. Without these and calibration, the model never runs.
        encoder: The serving format, or None for qtensor's own.

    Attributes:
        batches: All that the model will run on.

    Raises:
        NotStreamableError: If the work needs the whole model in memory.
    """

    def __init__(
        self,
        source: StreamedModel,
        selection: LayerSelection,
        config: Int8Config,
        held_out: Sequence[TextBatch],
        encoder: Encoder | None,
    ) -> None:
        config = config._for_model(source.model)
        self._source, self._selection, self._config, self._held_out = source, selection, config, held_out
        self._encoder = encoder
        model = source.model
        units = list(find_units(model))
        if 0 < config.dynamic_fraction < 1:
            raise NotStreamableError(f"dynamic_fraction={config.dynamic_fraction} ranks all layers against each other")
        self._calibration, dataflow = _traced_batches(model, units, config, held_out)
        self.batches = [*self._calibration, *held_out]
        if dataflow and not any(unit.is_block for unit in units):
            raise NotStreamableError("its blocks cannot be found")
        self._layers = {source.meta_model.keys[layer.keys[0]]: layer for layer in selection.layers}
        self._attention = observed_attention(model, config)
        self._traced = {name for call in dataflow.calls for name in call.weights} if dataflow else set()
        self._folds = layer_folds(model, selection.layers, config) if self._calibration else {}

        folds = list(self._folds.values()) if encoder else []
        if encoder and source.reader.is_own:  # layers that are not selected may be smoothed already
            tied = {name for names in source.meta_model.names.values() if len(names) > 1 for name in names}
            folds += [fold for fold in encoder.folds if tied.isdisjoint(fold.readers)]
        together = [[fold.producer, *fold.readers] for fold in folds]
        if dataflow and self._calibration:  # layers that read one input share their scales
            names = {name for layer in selection.layers for name in layer.keys}
            together += filter(None, (sorted(names.intersection(readers)) for readers in dataflow.shared_inputs))
        quantized = {key: layer.keys for key, layer in self._layers.items()}
        schedule = make_schedule(source.meta_model, units, dataflow, quantized, together)
        if not dataflow and not folds:
            schedule = cut_between_experts(schedule, self._layers, model)
        self._schedule = with_groups(schedule, self._layers, model, source.reader, folds)

    def footprint(self, max_part_size: int) -> RunFootprint:
        return estimate_footprint(self._source, self._schedule, self._layers.keys(), self.batches, max_part_size)

    def run(self, journal: Journal, max_part_size: int) -> Outcome:
        """Do what the journal does not have yet, and leave the result in `journal.output`."""
        encoder = self._encoder or OwnEncoder(self._source.model, self._source.inventory)
        writer = OutputWriter(encoder, journal, max_part_size)
        text = HeldOutText(
            self._held_out, journal.folder / "logits.zip", self._source.device, is_random=self._config._is_random
        )
        work = functools.partial(self._quantize_step, writer, text)
        steps = self._source.for_each_step(self._schedule, journal, "quantizing", work)
        writer.finish([step["piece"] for step in steps if step["piece"]])
        unreached = [name for step in steps for name in step["unreached"]]
        if unreached and not self._config._is_random:
            message = f"Text does not reach {len(unreached)} layers, such as {unreached[0]}."
            warnings.warn(f"{message} They have per-token scales, and no smoothing.", stacklevel=1)
        if not self._held_out:
            return Outcome(self._report(steps, HeldOutResult()), None)

        # The written files are measured, so that their rounding counts.
        written = self._source.open_written(journal.output)
        schedule = self._schedule._replace(steps=[step for step in self._schedule.steps if step.calls])

        def compare(_: Step) -> tuple[float | None, tuple[float | None, float | None]] | None:
            written.prefetch(lambda: text.measure_quantized(written.model))
            measured = text.measure_quantized(written.model)
            return measured and (measured[0], (measured[1].kl, measured[1].output_error))  # the journal holds no class

        results = written.for_each_step(schedule, journal, "measuring", compare)
        [(after, distance)] = filter(None, results)  # only the last step gives an output
        before = steps[len(schedule.steps) - 1]["perplexity"]
        report = self._report(steps, HeldOutResult(*distance, is_random=self._config._is_random))
        return Outcome(report, None if after is None else (before, after))

    def _quantize_step(self, writer: OutputWriter, text: HeldOutText, step: Step) -> dict[str, Any]:
        meta_model = self._source.meta_model
        layers = [self._layers[key] for key in step.writes if key in self._layers]
        reached = {layer.name for layer in layers if layer.is_listed or layer.keys[0] in self._traced}
        if step.calls:
            self._source.prefetch(lambda: text.measure_original(meta_model.model))
        with watch_inputs(layers, lambda layer, _: reached.add(layer.name)):
            perplexity = text.measure_original(meta_model.model) if step.calls else None

        entry = meta_model.model.get_submodule(self._schedule.entry)
        runner: Any = ModelRunner(entry, self._calibration, quiet=True) if self._calibration else None
        calibrated = [layer for layer in layers if step.calls and self._calibration and layer.name in reached]
        attention = {name: module for name, module in self._attention.items() if self._holds(step, name, module)}
        measurement = Measurement({})
        if runner and step.calls:
            self._source.prefetch(lambda: runner.run("Running the experts"))
        if calibrated or attention:
            measurement = measure(runner, calibrated, self._config, self._folds, attention)
        elif self._calibration and step.calls and step.calls.stop < len(self._schedule.calls):
            runner.run("Storing the inputs of the next step")
        skipped = uncalled_layers([layer for layer in calibrated if not _is_lazy(layer)], measurement)
        layers = [layer for layer in layers if layer.name not in skipped]
        per_token = self._config._layer_scales
        scales = {layer.name: measurement.scales.get(layer.name) or per_token(layer.in_features) for layer in layers}

        float_weights = weight_readers(layers)
        float_bytes = sum(layer.weight.nbytes for layer in layers)
        int8_bytes = sum(_int8_bytes(layer, scales[layer.name]) for layer in layers)
        lazy = {layer.name: quantized_lazily(layer, scales[layer.name]) for layer in filter(_is_lazy, layers)}
        with apply([layer for layer in layers if layer.name not in lazy], scales), meta_model.holding(lazy):
            metrics = {}
            if calibrated:
                self._source.prefetch(lambda: runner.call(runner.recent))
                metrics = evaluate(runner, layers, scales, float_weights)
            state = self._source.state(step.writes)
        for name, own in measurement.attention.items():
            state |= {f"{name}.{field}": scale for field, scale in vars(own).items()}
        unmeasured = [name for name in scales if self._config._runs_model and name not in measurement.scales]
        return {
            "piece": writer.write_piece(state) if state else None,
            "perplexity": perplexity,
            "rows": [tuple(row) for row in layer_reports(layers, scales, metrics)],
            "skipped": skipped,
            "unreached": [*unmeasured, *measurement.unreached],
            "sizes": (float_bytes, int8_bytes),
            "rare_experts": dict(measurement.rare_experts),
            "unfolded": list(measurement.unfolded),
        }

    def _holds(self, step: Step, name: str, module: nn.Module) -> bool:
        first, _ = next(module.named_parameters(name))
        return bool(step.calls) and self._source.meta_model.keys[first] in step.writes

    def _report(self, steps: Sequence[Mapping[str, Any]], held_out: HeldOutResult) -> Report:
        skipped = self._selection.skipped | {name: why for step in steps for name, why in step["skipped"].items()}
        layers = [layer for layer in self._selection.layers if layer.name not in skipped]
        before, after = map(sum, zip(*(step["sizes"] for step in steps), strict=True))
        return Report(
            [LayerReport(*row) for step in steps for row in step["rows"]],
            skipped,
            before,
            after,
            {},
            count_parameters(self._source.model, LayerSelection(layers, skipped)),
            {name: tokens for step in steps for name, tokens in step["rare_experts"].items()},
            [name for step in steps for name in step["unfolded"]],
            held_out,
            unsmoothed=[name for step in steps for name in step["unreached"]] if self._config._is_random else [],
        )


def _is_lazy(layer: LinearLayer) -> bool:
    return isinstance(layer.weight, LazyStack)


def _int8_bytes(layer: LinearLayer, scales: LayerScales) -> int:
    empty = torch.empty(layer.weight.shape, dtype=layer.weight.dtype, device="meta")
    return scales.quantize(layer.name, empty, layer.transposed).nbytes


def _traced_batches(
    model: Any, units: Sequence[Unit], config: Int8Config, held_out: Sequence[TextBatch]
) -> tuple[list[TextBatch], Dataflow | None]:
    """The batches to calibrate on, and how the model runs. Random ids go to its largest part that takes them."""
    if not config._is_random:
        calibration: list[Any] = list(config.calibration or ())
        batches = [*held_out, *calibration]
        return calibration, trace_dataflow(model, units, batches[0]) if batches else None
    names = {module: name for name, module in model.named_modules()}
    candidates = [(part, batches) for part, batches in random_candidates(model) if isinstance(batches[0], Mapping)]
    for number, (part, batches) in enumerate(candidates, 1):
        calibration = [batch | without_cache(part) for batch in batches]
        try:
            return calibration, trace_dataflow(model, units, calibration[0], names[part])
        except UntraceableError:
            if held_out or number == len(candidates):
                raise
    return [], trace_dataflow(model, units, held_out[0]) if held_out else None
