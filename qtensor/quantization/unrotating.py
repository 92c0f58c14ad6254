"""Quantizing the rotated layers of an int8 model again, for a serving engine, since none of those rotates."""

from collections.abc import Collection, Sequence

from torch import Tensor, nn

from ..distributed.dtensor import local
from ..tensors.int8.weight import Int8Weight
from .calibration.apply import run_in_turn
from .calibration.inputs import layer_folds
from .calibration.outputs import Outputs
from .calibration.pipeline import measure
from .calibration.random_tokens import random_runner
from .calibration.runner import ModelRunner
from .config import Int8DynamicConfig
from .layer_scales import LayerScales
from .selection import LayerSelection, LinearLayer, select

ENGINE_CONFIG = Int8DynamicConfig(exportable=True)  # per-token, since static scales would need real data


def is_rotated(tensor: Tensor) -> bool:
    shard = local(tensor)
    return isinstance(shard, Int8Weight) and shard.rotation > 1


def rotated_layers(model: nn.Module, keys: Collection[str]) -> LayerSelection:
    """Select the layers that hold these weights. A head that is tied to the embedding is exported as floats."""
    every = select(model, (), True, None, quantize_vision=True, everything=True, again=set(model.modules()))
    layers = [layer for layer in every.layers if any(key in keys for key in layer.keys)]
    return LayerSelection([layer for layer in layers if len(layer.owners) == len(layer.modules)], {})


def unrotated_scales(model: nn.Module, layers: Sequence[LinearLayer]) -> tuple[dict[str, LayerScales], float | None]:
    """Choose new scales for these int8 layers, and measure the KL divergence that they add, if the model has logits.

    The model runs as it is, so no more than one weight is float at a time.
    """
    scales = {layer.name: LayerScales(None) for layer in layers}
    runner = random_runner(model) if layers else None
    if runner is None:
        return scales, None
    scales |= measure(runner, layers, ENGINE_CONFIG, layer_folds(model, layers, ENGINE_CONFIG), {}).scales
    before = _last_output(runner)
    distances = run_in_turn(layers, scales, lambda: _last_output(runner)).distances(before)
    return scales, max(0.0, float(distances.mean())) if before.are_logits and len(distances) else None


def describe_cost(layers: int, kl: float | None) -> str:
    cost = "" if kl is None else f" That cost a KL of {kl:.2g} from the rotated model, on random tokens."
    return (
        f"Engines cannot rotate, so {layers} rotated layers were quantized again, with per-token scales.{cost} "
        "Quantizing the float model for export (exportable=True, or the command's --format) is more accurate."
    )


def _last_output(runner: ModelRunner) -> Outputs:
    outputs: list[Outputs] = []
    runner.call([runner.recent[-1]], lambda output: outputs.append(Outputs.of(output, runner)))
    return outputs[0]
