"""Checking a recipe end to end, on batches that set no scale, and finding what would mend it.

The model keeps the scales of all batches, which do not depend on their order or on the ranks. The check solves them
once more from the statistics as they stood before the last batches, and runs the model with those on these batches.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._compat import tree_map_only
from ...distributed.ranks import on_every_rank
from ...models.offloading import execution_device
from ..config import Int8Config
from ..layer_scales import LayerScales
from ..selection import LinearLayer
from .apply import apply, apply_in_turn
from .inputs import Folds, fit_rotated_inputs, group_by_fold, solve_inputs
from .observe import ObservedInput, observe
from .outputs import Outputs
from .runner import Batch, ModelRunner
from .sensitivity import output_costs

BAD_KL, BAD_OUTPUT_ERROR = 0.05, 0.1
_HELPFUL = 0.7  # a remedy must bring the distance down to this fraction
_CULPRITS, _CULPRIT_SHARE = 3, 0.1


class Remedy(NamedTuple):
    options: dict[str, Any]  # of the config
    distance: float


class Verdict(NamedTuple):
    """The distance of a quantized model from its float self. Only a bad one has culprits and remedies."""

    kl: float | None = None
    output_error: float | None = None
    culprits: Sequence[str] = ()
    remedies: Sequence[Remedy] = ()

    @property
    def is_bad(self) -> bool:
        return (self.kl or 0) > BAD_KL or (self.output_error or 0) > BAD_OUTPUT_ERROR


def check(
    runner: ModelRunner,
    layers: Sequence[LinearLayer],
    config: Int8Config,
    folds: Folds,
    scales: Mapping[str, LayerScales],
    held_in: Sequence[ObservedInput],
    *,
    in_turn: bool = False,
) -> Verdict:
    """Judge the recipe that gave these float layers their `scales`. `held_in` is that of the observation.

    With `in_turn`, no int8 copy of the model is held: each layer is quantized anew when it is called.
    """
    if held_in:
        return _Check(runner, runner.held_out, layers, config, folds, scales, in_turn).verdict(held_in)
    # No rank has a second batch, so the last quarter of the sequences of the only one is held out.
    kept, held_out = list(runner.recent), []
    if kept and (count := kept[0].sequences()) > 1:
        cut = count - max(1, count // 4)
        kept, held_out = [kept[0].select(slice(cut))], [kept[0].select(slice(cut, None))]
    if not any(on_every_rank(lambda: bool(held_out), config.process_group)):
        return Verdict()
    part = ModelRunner(runner.model, kept)
    try:
        on_every_rank(lambda: part.call(held_out), config.process_group)
        inputs = observe(part, layers, config.process_group, must_reach=False).inputs
    except Exception:  # dim 0 was not the batch dimension, or the model takes only one batch size
        return Verdict()
    return _Check(part, held_out, layers, config, folds, scales, in_turn).verdict(inputs)


@dataclasses.dataclass
class _Check:
    runner: ModelRunner
    batches: Sequence[Batch]
    layers: Sequence[LinearLayer]
    config: Int8Config
    folds: Folds
    scales: Mapping[str, LayerScales]
    in_turn: bool

    def verdict(self, held_in: Sequence[ObservedInput]) -> Verdict:
        group, inputs = self.config.process_group, group_by_fold(held_in, self.folds)
        per_token = {name for name, own in self.scales.items() if own.input_scale is None}
        recipe = self._solve(inputs, self.config, per_token)
        exact = self._outputs()
        if (distance := self._distance(self.layers, recipe, exact)) is None:
            return Verdict()
        has_logits = any(on_every_rank(lambda: any(each.are_logits for each in exact), group))
        verdict = Verdict(kl=distance) if has_logits else Verdict(output_error=distance)
        if not verdict.is_bad:
            return verdict

        with self._same_draws():
            (costs,) = output_costs(self.runner, self.batches, self.layers, [recipe], group)
        worst, total = sorted(costs, key=lambda name: -costs[name])[:_CULPRITS], sum(costs.values())
        culprits = [name for name in worst if costs[name] >= _CULPRIT_SHARE * total] or worst
        others = [layer for layer in self.layers if layer.name not in culprits]
        trials = [({"skip": [*self.config.skip, *culprits]}, self._distance(others, recipe, exact))] if others else []
        for options in self._alternatives(len(per_token) < len(self.scales)):
            config = dataclasses.replace(self.config, **options)
            changed = self._solve(inputs, config, self.scales if config.dynamic_fraction == 1 else per_token)
            trials.append((options, self._distance(self.layers, changed, exact)))
        remedies = [Remedy(options, own) for options, own in trials if own is not None and own < _HELPFUL * distance]
        return verdict._replace(culprits=culprits, remedies=sorted(remedies, key=lambda remedy: remedy.distance))

    def _alternatives(self, has_static: bool) -> Iterator[dict[str, Any]]:
        """Changes of options that can be tried without reading the batches again, as a new rotated range would need."""
        per_token = {"dynamic_fraction": 1} if has_static else {}
        if has_static:
            yield per_token
        if self.config._rotation == 1 and not self.config.exportable:
            yield {"rotate": True} | per_token | ({} if self.config.smooth is True else {"smooth": True})
        if self.config.smooth is not True and not self.config.exportable:
            yield {"smooth": True} | (per_token if self.config._rotation > 1 else {})

    def _solve(self, inputs: Sequence[ObservedInput], config: Int8Config, per_token: Any) -> dict[str, LayerScales]:
        """A layer that only the held-out batches reach keeps the scales that they gave it."""

        def observe_rotated(transforms: dict[str, LayerScales]) -> list[ObservedInput]:
            layers = [layer for layer in self.layers if layer.name in transforms]
            seen = observe(
                self.runner, layers, config.process_group, transforms=transforms, hold_out=True, must_reach=False
            )
            return seen.held_in or seen.inputs

        solved = solve_inputs(inputs, config, self.folds, per_token)
        with self._same_draws():
            return {**self.scales, **fit_rotated_inputs(solved, observe_rotated, config.symmetric)}

    def _outputs(self) -> list[Outputs]:
        outputs: list[Outputs] = []
        record = lambda output: outputs.append(Outputs.of(output, self.runner))  # noqa: E731
        batches = tree_map_only(torch.Tensor, torch.clone, list(self.batches))  # the model may change them in place
        with self._same_draws():
            on_every_rank(lambda: self.runner.call(batches, record), self.config.process_group)
        return outputs

    def _same_draws(self) -> contextlib.AbstractContextManager[None]:
        """Restore the random state after each pass. Some models draw noise or masks in eval mode too, as a VAE does."""
        device = execution_device(self.runner.model)
        return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)

    def _distance(
        self, layers: Sequence[LinearLayer], recipe: Mapping[str, LayerScales], exact: Sequence[Outputs]
    ) -> float | None:
        """The mean over the held-out tokens of all ranks, or None if the model's output has no floats."""
        with (apply_in_turn if self.in_turn else apply)(layers, recipe):
            actual = self._outputs()
        own = [ours.distances(theirs) for ours, theirs in zip(actual, exact, strict=True)]
        by_rank = on_every_rank(lambda: torch.cat([torch.empty(0), *own]), self.config.process_group)
        return max(0.0, float(distances.mean())) if len(distances := torch.cat(by_rank)) else None
