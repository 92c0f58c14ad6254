"""The distance between two outputs of a model: the KL divergence of its logits, or else their relative error."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import tree_leaves
from ...models.probing import floats_in
from .runner import ModelRunner, evenly_spaced

_COMPARED_TOKENS = 1024  # of each batch; bounds the memory of the logits


class Outputs(NamedTuple):
    """The `[tokens, channels]` matrices of one call's output that are compared."""

    matrices: list[Tensor]
    are_logits: bool

    @staticmethod
    def of(output: Any, runner: ModelRunner) -> "Outputs":
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        are_logits = isinstance(logits, Tensor) and logits.ndim > 1 and logits.shape[-1] > 1
        tensors = [each for each in _dense_outputs(logits if are_logits else output) if each.ndim and each.numel()]
        matrices = (evenly_spaced(runner.token_rows(each), _COMPARED_TOKENS) for each in tensors)
        return Outputs([rows.clone() for rows in matrices], are_logits)

    def distances(self, exact: "Outputs") -> Tensor:
        """Each token's distance from its `exact` self, unless that is NaN. It is inf where only ours is not finite."""
        parts = [torch.empty(0, device="cpu")]
        for ours, theirs in zip(self.matrices, exact.matrices, strict=False):
            if ours.shape != theirs.shape:  # the shape depends on the values, as a list of detections does
                continue
            distance = kl_divergences if self.are_logits else relative_errors
            own = distance(ours.float(), theirs.float())
            is_broken = (theirs.isfinite() & ~ours.isfinite()).any(dim=1)
            own = own.nan_to_num(0.0, torch.inf).masked_fill(is_broken, torch.inf)
            parts.append(own[~theirs.isnan().all(dim=1)].cpu())
        return torch.cat(parts)

    def cotangents(self, generator: torch.Generator) -> list[Tensor]:
        """Random directions, whose covariance is the distance's curvature: `(direction · change)²` estimates it."""
        cotangents = []
        for rows in self.matrices:
            values = rows.detach().float()
            noise = torch.randn(rows.shape, generator=generator, device="cpu").to(rows.device)
            if self.are_logits:
                probabilities = values.softmax(dim=1)
                noise *= probabilities.sqrt()
                noise -= probabilities * noise.sum(dim=1, keepdim=True)
            else:
                noise /= values.norm(dim=1, keepdim=True)
            cotangents.append(noise.nan_to_num(0.0, 0.0, 0.0).to(rows.dtype))
        return cotangents


def kl_divergences(logits: Tensor, exact: Tensor) -> Tensor:
    """KL(exact ‖ logits) for each row."""
    actual, expected = logits.log_softmax(dim=1), exact.log_softmax(dim=1)
    return torch.where(expected.isfinite(), expected.exp() * (expected - actual), 0).sum(dim=1)


def relative_errors(actual: Tensor, exact: Tensor) -> Tensor:
    """The relative error of each row, or 0 where it is undefined."""
    return ((actual - exact).norm(dim=1) / exact.norm(dim=1)).nan_to_num(0.0, 0.0)


def _dense_outputs(output: Any) -> list[Tensor]:
    """The float tensors of a model's output, which may hold dataclasses. Sparse ones have no rows to compare."""
    leaves = (vars(leaf) if is_dataclass(leaf) and hasattr(leaf, "__dict__") else leaf for leaf in tree_leaves(output))
    return [each for each in floats_in(list(leaves)) if each.layout == torch.strided or each.is_nested]
