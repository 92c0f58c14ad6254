"""`calibrate`, which runs the observe and solve stages and then chooses the dynamic layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...attention.scales import AttentionScales
from ...integrations.offloading import check_resident
from ...models.module_view import gqa_channel_maps
from ..config import Int8DynamicConfig, Int8StaticConfig
from ..layer_scales import LayerScales, full_weight
from ..measured import Int8MeasuredConfig
from ..selection import FilterFn, LinearLayer, layers_to_recalibrate, select
from .apply import dequantize
from .observe import AttentionObserver, observe
from .runner import ModelRunner
from .sensitivity import DynamicCandidate, most_sensitive
from .solve import ScaleSolver, fit_rotated, solve_attention

_SAMPLED_ROWS = 1024  # of the weights that read one input; bounds the time and memory of smoothing
_NEVER_CALLED = "the model reads its weight without calling it, so its input cannot be measured"


def calibrate(
    model: nn.Module, config: Int8StaticConfig | Int8DynamicConfig, filter_fn: FilterFn | None = None
) -> Int8MeasuredConfig:
    """Choose the scales that `quantize_` would use, without changing the model.

    Args:
        model: The float model, or an int8 one that is to be calibrated again.
        config: The quantization options, with the calibration batches if it is static.
        filter_fn: Called as `filter_fn(module, name)` for each layer that the config selects. False leaves it out.

    Returns:
        The scales by layer name, as a config that `quantize_` and `torchao.quantize_` accept.
    """
    return run_calibration(model, config, filter_fn)[0]


def run_calibration(
    model: nn.Module, config: Int8StaticConfig | Int8DynamicConfig, filter_fn: FilterFn | None
) -> tuple[Int8MeasuredConfig, ModelRunner | None]:
    """Calibrate, and also return the runner, which holds the last batches. It is None if no batches were needed."""
    if not isinstance(config, Int8StaticConfig | Int8DynamicConfig):
        raise TypeError(f"The config must be qtensor's Int8StaticConfig or Int8DynamicConfig, not {config!r}.")
    again = layers_to_recalibrate(model, config.recalibrate) if isinstance(config, Int8StaticConfig) else set()
    layers, skipped = select(
        model, config.skip, config.quantize_head, filter_fn, quantize_vision=config.quantize_vision, again=again
    )
    if isinstance(config, Int8StaticConfig) and (layers or config.kv_cache):
        skipped |= {
            name: "stacked experts take only Int8DynamicConfig"
            for layer in layers
            if layer.experts
            for name in layer.names
        }
        layers = [layer for layer in layers if not layer.experts]
        runner = ModelRunner(model, config.calibration, replay=config._rotation > 1)
        check_resident(model, model.modules())
        with dequantize(layers):  # stale scales would clip what later layers see
            scales, attention = _measure(runner, layers, config)
        skipped |= {name: _NEVER_CALLED for layer in layers if layer.name not in scales for name in layer.names}
        layers = [layer for layer in layers if layer.name in scales]
    else:
        runner, scales, attention = None, {layer.name: LayerScales(None, config._rotation) for layer in layers}, {}
    by_module = {module: scales[layer.name] for layer in layers if not layer.experts for module, _ in layer.owners}
    modules = model.named_modules(remove_duplicate=False)
    by_name = {name: by_module[module] for name, module in modules if module in by_module}
    by_name |= {name: scales[layer.name] for layer in layers for name in layer.names}
    return Int8MeasuredConfig(by_name, attention, skipped), runner


def _measure(
    runner: ModelRunner, layers: Sequence[LinearLayer], config: Int8StaticConfig
) -> tuple[dict[str, LayerScales], dict[str, AttentionScales]]:
    """Return the scales of the linear layers and of the attention layers, by name."""
    if any(parameter.is_meta for parameter in runner.model.parameters()):
        raise ValueError("The model has weights on the meta device, so it cannot be calibrated. Load them first.")
    attention = AttentionObserver(runner) if config.kv_cache else None
    inputs = observe(runner, layers, config.process_group, attention=attention)

    scales: dict[str, LayerScales] = {}
    candidates, channel_maps = [], gqa_channel_maps(runner.model)
    for statistics, readers in inputs:
        groups = channel_maps.get(readers[0].modules[0], torch.arange(readers[0].in_features))
        solver = ScaleSolver(statistics, _sample_weights(readers), groups, config)
        static = solver.static()
        scales |= {layer.name: static for layer in readers}
        if config.dynamic_fraction:
            dynamic = solver.dynamic()
            candidates.append(DynamicCandidate(readers, dynamic, solver.noise_reduction(static, dynamic)))

    if config._rotation > 1:  # the range after a rotation does not follow from each channel's range
        observed = observe(
            runner, [layer for layer in layers if layer.name in scales], config.process_group, transforms=scales
        )
        rotated = {layer.name: statistics for statistics, readers in observed for layer in readers}
        for _, readers in inputs:
            fitted = fit_rotated(scales[readers[-1].name], rotated[readers[-1].name], config.symmetric)
            scales |= {layer.name: fitted for layer in readers}

    for candidate in most_sensitive(runner, candidates, scales, config):
        scales |= {layer.name: candidate.scales for layer in candidate.layers}
    if attention is None:
        return scales, {}
    return scales, {name: solve_attention(own, attention.partners[name]) for name, own in attention.peaks.items()}


def _sample_weights(layers: Sequence[LinearLayer]) -> Tensor:
    """Evenly spaced rows of the layers' weights, as one fp32 `[N, K]` matrix on the CPU."""
    stride = math.ceil(sum(layer.weight.numel() // layer.in_features for layer in layers) / _SAMPLED_ROWS)
    samples = []
    for layer in layers:
        weight = full_weight(layer.name, layer.weight)
        samples.append((weight.T if layer.transposed else weight)[::stride].to("cpu", torch.float32, copy=True))
    return torch.cat(samples)
