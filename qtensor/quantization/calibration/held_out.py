"""Checking scales end to end, on batches that did not set them, and finding options that improve a bad result.

The model keeps the scales of all batches, which do not depend on their order or on the ranks. The check solves them
once more from the statistics as they stood before the last batches, and runs the model with those on these batches.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._compat import tree_map_only
from ...models.offloading import execution_device
from ..config import Int8Config
from ..layer_scales import LayerScales
from ..selection import LinearLayer
from .apply import apply, run_in_turn
from .inputs import Folds, fit_rotated_inputs, group_by_fold, solve_inputs
from .observe import ObservedInput, observe
from .outputs import Outputs
from .runner import Batch, ModelRunner
from .sensitivity import output_costs

BAD_KL, BAD_OUTPUT_ERROR = 0.05, 0.1
_HELPFUL = 0.7  # a remedy must bring the distance down to this fraction
_WORST_LAYERS = 3  # the most that are named
_WORST_SHARE = 0.1  # of the cost of all layers, which each of those should have
_NOTHING_HELD_OUT = "there was nothing to hold out. Calibrate on two batches or more"


class HeldOutResult(NamedTuple):
    """The distance of a quantized model from the float model. Only a bad one has worst layers and remedies."""

    kl: float | None = None
    output_error: float | None = None
    worst_layers: Sequence[str] = ()
    remedies: Sequence[tuple[dict[str, Any], float]] = ()  # options of the config, and the distance that they gave
    is_random: bool = False  # the tokens were made up
    why_unmeasured: str | None = None

    @property
    def is_bad(self) -> bool:
        return (self.kl or 0) > BAD_KL or (self.output_error or 0) > BAD_OUTPUT_ERROR

    def describe(self) -> list[str]:
        """A line with the distance, or with why there is none. A bad one has more lines, with causes and remedies."""
        if self.kl is not None:
            show = "{:.2g}".format
            distance = f"KL {show(self.kl)}"
        elif self.output_error is not None:
            show = "{:.2%}".format
            distance = f"Output error {show(self.output_error)}"
        else:
            return [f"The accuracy was not measured: {self.why_unmeasured}."] if self.why_unmeasured else []
        data = "random tokens" if self.is_random else "calibration batches"
        lines = [f"{distance} from the float model, on held-out {data}."]
        if self.worst_layers:
            names = ", ".join(name or "(the model)" for name in self.worst_layers)
            lines.append(f"That is a large loss of accuracy. The layers that cost most: {names}.")
        for options, improved in self.remedies:
            arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
            lines.append(f"Try {arguments}, which gave {show(improved)}.")
        return lines


@dataclasses.dataclass
class HeldOutCheck:
    """Measures the options that gave these float layers their `scales`.

    With `in_turn`, no int8 copy of the model is held: each layer is quantized anew when it is called.
    """

    runner: ModelRunner
    layers: Sequence[LinearLayer]
    config: Int8Config
    folds: Folds
    scales: Mapping[str, LayerScales]
    in_turn: bool

    def run(self, before_held_out: Sequence[ObservedInput]) -> HeldOutResult:
        """Measure on the runner's held-out batches, given the inputs as they were observed before those."""
        if before_held_out:
            return self._measure(before_held_out, self.runner.held_out)
        # No rank has a second batch, so the last quarter of the sequences of the only one is held out.
        kept = list(self.runner.recent)
        held_out = []
        count = kept[0].sequences() if kept else 0
        if count > 1:
            cut = count - max(1, count // 4)
            kept, held_out = [kept[0].select(slice(cut))], [kept[0].select(slice(cut, None))]
        if not any(self.runner.on_every_rank(lambda: bool(held_out))):
            return HeldOutResult(why_unmeasured=_NOTHING_HELD_OUT)
        runner = self.runner.with_batches(kept)
        try:
            runner.on_every_rank(lambda: runner.call(held_out))
            inputs = observe(runner, self.layers, must_reach=False).inputs
        except Exception:  # dim 0 was not the batch dimension, or the model takes only one batch size
            return HeldOutResult(why_unmeasured=_NOTHING_HELD_OUT)
        return dataclasses.replace(self, runner=runner)._measure(inputs, held_out)

    def _measure(self, observed: Sequence[ObservedInput], batches: Sequence[Batch]) -> HeldOutResult:

        def distance_with(layers: Sequence[LinearLayer], scales: Mapping[str, LayerScales]) -> float | None:
            """The mean over the held-out tokens of all ranks, or None if the model's output has no floats."""
            if self.in_turn:
                actual = run_in_turn(layers, scales, lambda: self._outputs(batches))
            else:
                with apply(layers, scales):
                    actual = self._outputs(batches)
            own = [ours.distances(theirs) for ours, theirs in zip(actual, exact, strict=True)]
            distances = torch.cat(self.runner.on_every_rank(lambda: torch.cat([torch.empty(0, device="cpu"), *own])))
            return max(0.0, float(distances.mean())) if len(distances) else None

        inputs = group_by_fold(observed, self.folds)
        per_token = {name for name, own in self.scales.items() if own.input_scale is None}
        scales = self._solve(inputs, self.config, per_token)
        exact = self._outputs(batches)
        distance = distance_with(self.layers, scales)
        if distance is None:
            return HeldOutResult(why_unmeasured="the model's output has no finite floats to compare")
        has_logits = any(self.runner.on_every_rank(lambda: any(each.are_logits for each in exact)))
        result = HeldOutResult(kl=distance) if has_logits else HeldOutResult(output_error=distance)
        result = result._replace(is_random=self.config._is_random)
        if not result.is_bad:
            return result

        with self._same_draws():
            (costs,) = output_costs(self.runner, batches, self.layers, [scales])
        worst = sorted(costs, key=lambda name: -costs[name])[:_WORST_LAYERS]
        worst = [name for name in worst if costs[name] >= _WORST_SHARE * sum(costs.values())] or worst
        others = [layer for layer in self.layers if layer.name not in worst]
        trials = [({"skip": [*self.config.skip, *worst]}, distance_with(others, scales))] if others else []
        for options in self._alternatives(has_static=len(per_token) < len(self.scales)):
            config = dataclasses.replace(self.config, **options)
            changed = self._solve(inputs, config, self.scales if config.dynamic_fraction == 1 else per_token)
            trials.append((options, distance_with(self.layers, changed)))
        remedies = [(options, own) for options, own in trials if own is not None and own < _HELPFUL * distance]
        return result._replace(worst_layers=worst, remedies=sorted(remedies, key=lambda remedy: remedy[1]))

    def _alternatives(self, *, has_static: bool) -> Iterator[dict[str, Any]]:
        """Changes of options that can be tried without reading the batches again, as a new rotated range would need."""
        per_token = {"dynamic_fraction": 1} if has_static else {}
        if has_static:
            yield per_token  # which also rotates, by default
        if self.config.rotate is not None and self.config._rotation == 1 and not self.config.exportable:
            yield {"rotate": True} | per_token | ({} if self.config.smooth is True else {"smooth": True})
        if self.config.smooth is not True and not self.config.exportable:
            yield {"smooth": True} | (per_token if self.config._rotation > 1 else {})

    def _solve(self, inputs: Sequence[ObservedInput], config: Int8Config, per_token: Any) -> dict[str, LayerScales]:
        """A layer that only the held-out batches reach keeps the scales that they gave it."""
        solved = solve_inputs(inputs, config, self.folds, per_token)
        with self._same_draws():
            return {**self.scales, **fit_rotated_inputs(self.runner, self.layers, solved, config, hold_out=True)}

    def _outputs(self, batches: Sequence[Batch]) -> list[Outputs]:
        outputs: list[Outputs] = []

        def record(output: Any) -> None:
            outputs.append(Outputs.of(output, self.runner))

        copies = tree_map_only(torch.Tensor, torch.clone, list(batches))  # the model may change them in place
        with self._same_draws():
            self.runner.on_every_rank(lambda: self.runner.call(copies, record))
        return outputs

    def _same_draws(self) -> contextlib.AbstractContextManager[None]:
        """Restore the random state after each pass. Some models draw noise or masks in eval mode too, as a VAE does."""
        device = execution_device(self.runner.model)
        return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
