"""Clipping gradients by their total norm one at a time, before that norm is known.

Each parameter remembers its usual share of the squared norm. The gradients so far, over their shares, estimate the
total. That is exact while the shares hold, however much the norm itself jumps, so a spike is clipped in the step that
it comes and leaves the next one alone. A budget bounds the result when the shares are wrong. No value is read on the
host.

The first matrix, usually the head, has a large share and would be judged by itself alone. So it is held back until half
of the gradients have come, which is before the embedding needs as much memory.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat import private
from ..distributed.dtensor import local, shard_like
from .state import State

foreach_copy_ = private("torch:_foreach_copy_")

SHARE = "grad_norm_share"  # in a parameter's state: its usual share, times the last step's squared norm

_SPARE_BUDGET = 2.0  # in squared limits, beyond the first. So the clipped norm is at most √3 times the limit.
_TINY = 2.0**-100
_CPU_CHUNK_ELEMENTS = 1 << 16  # the CPU makes an fp32 copy of what it takes the norm of


class GradScaling(NamedTuple):
    """The options of a step's kernel that clip one gradient, or skip it."""

    grad_scale: Tensor | None
    found_inf: Tensor


class GradientClipper:
    """Measures the gradients of one step as they come, and says how to scale each.

    Args:
        states: The state of each parameter that may get a gradient.
        limit: Of the total norm, or None to only measure it.
    """

    def __init__(self, states: Mapping[Tensor, State], limit: float | None) -> None:
        self._clips = limit is not None
        self._device = local(next(iter(states))).device
        self._zero = torch.zeros((), dtype=torch.float32, device=self._device)
        self._squares = dict.fromkeys(states, self._zero)  # each gradient's squared norm
        self._stream = self._current_stream()
        self._held: list[Tensor] = []
        self._count_to_release = len(states) // 2 if self._clips else 0
        if limit is None:
            return
        self._squared_limit = (self._zero + limit).square()
        self._last = torch.stack([state.get(SHARE, self._zero).to(self._device) for state in states.values()])
        self._last_total = self._last.sum()
        self._shares = torch.where(self._last_total > 0, self._last / self._last_total, 1 / len(states))
        self._share_of = dict(zip(states, self._shares.clamp(min=_TINY), strict=True))
        # After a step that needed no clipping, an estimate alone is no reason to clip.
        self._unclipped_total = torch.where(self._last_total > self._squared_limit, 0, self._squared_limit)
        self._total = self._total_share = self._clipped_total = self._zero
        self._even_total = self._even_share = self._zero  # the same sums, with each term over the root of its share

    def add(self, param: Tensor) -> dict[Tensor, GradScaling]:
        """Count a gradient, and return how to scale those that are due. This is a collective if it is sharded."""
        self._wait_for_last_stream()
        square = self._squares[param] = squared_norm(param).to(self._device)
        if self._clips:
            is_finite = square < torch.inf
            counted, share = torch.where(is_finite, square, self._zero), self._share_of.get(param, _TINY)
            self._total = self._total + counted
            self._total_share = self._total_share + share * is_finite
            self._even_total = self._even_total + counted / share**0.5
            self._even_share = self._even_share + share**0.5 * is_finite
        self._count_to_release -= 1
        if self._count_to_release > 0 and not self._held and param.ndim > 1:
            self._held.append(param)
            return {}
        released = self.release() if self._count_to_release == 0 else {}
        return released | {param: self._scaling(param)}

    def release(self) -> dict[Tensor, GradScaling]:
        """Return how to scale the gradient that is held back, if any, and hold none again."""
        self._wait_for_last_stream()
        held, self._held, self._count_to_release = self._held, [], 0
        return {param: self._scaling(param) for param in held}

    def norm(self) -> Tensor:
        """The norm of the gradients so far, before clipping."""
        self._wait_for_last_stream()
        return torch.stack([*self._squares.values()]).sum().sqrt()

    def save_shares(self, states: Mapping[Tensor, State]) -> None:
        """Move the shares toward this step's, unless its norm is zero or not finite."""
        if not self._clips:
            return
        self._wait_for_last_stream()
        squares = torch.stack([self._squares[param] for param in self._share_of])
        total = squares.sum()
        # Of two steps, the one with the smaller norm counts for more. So a spike's shares are ignored.
        weight = torch.where(self._last_total > 0, self._last_total / (self._last_total + total), 1)
        new = self._shares.lerp(squares / total, weight) * total
        new = torch.where((total > 0) & (total < torch.inf), new, self._last)
        by_device = defaultdict(list)
        for param, value in zip(self._share_of, new, strict=True):
            state = states.get(param, {})
            if SHARE in state or self._squares[param] is not self._zero:  # one that never got a gradient has no state
                share = ensure_share(state, param)
                by_device[share.device].append((share, value.to(share.device)))
        for pairs in by_device.values():
            foreach_copy_(*zip(*pairs, strict=True))

    def _scaling(self, param: Tensor) -> GradScaling:
        square, device = self._squares[param], local(param).device
        is_finite = square < torch.inf
        divisor = self._divisor(torch.where(is_finite, square, self._zero)).to(device) if self._clips else None
        return GradScaling(divisor, torch.where(is_finite, self._zero, 1).to(device))

    def _divisor(self, square: Tensor) -> Tensor:
        allowed = self._total_share * self._squared_limit
        # A spike may spare the few parameters with large shares, so the rest is also judged by a more even vote.
        per_share = torch.fmax(self._total / self._total_share, self._even_total / self._even_share)
        estimate = self._total + (1 - self._total_share).clamp(min=0) * per_share
        excess = torch.where(self._total > self._unclipped_total, estimate / self._squared_limit, 1)
        budget = allowed * _SPARE_BUDGET + self._squared_limit - self._clipped_total
        excess = torch.fmax(excess.clamp(min=1), square / budget.clamp(min=_TINY))
        self._clipped_total = self._clipped_total + square / excess
        return excess.sqrt()

    def _current_stream(self) -> torch.Stream | None:
        is_accelerator = self._device.type != "cpu" and torch.accelerator.is_available()
        return torch.accelerator.current_stream(self._device) if is_accelerator else None

    def _wait_for_last_stream(self) -> None:
        """FSDP2 runs hooks on a stream of its own, and autograd runs those of the parameters that it leaves out."""
        last, self._stream = self._stream, self._current_stream()
        if self._stream is not None and last is not None and self._stream != last:
            self._stream.wait_stream(last)


def ensure_share(state: State, param: Tensor) -> Tensor:
    """Return the share in a parameter's state. It starts as zero, and follows the parameter to another device."""
    device = local(param).device
    state[SHARE] = state[SHARE].to(device) if SHARE in state else torch.zeros((), dtype=torch.float32, device=device)
    return state[SHARE]


def split_shares(state_dict: dict[str, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Return an optimizer's state dict without the shares, and those under their parameters' keys."""
    states = state_dict.get("state", {})
    shares = {key: state[SHARE] for key, state in states.items() if isinstance(state, dict) and SHARE in state}
    rest = {key: {name: value for name, value in states[key].items() if name != SHARE} for key in shares}
    return state_dict | {"state": states | rest} if shares else state_dict, shares


def squared_norm(param: Tensor) -> Tensor:
    """Return the squared norm of a parameter's whole gradient, in fp32. This is a collective if it is sharded."""
    assert param.grad is not None
    shard = shard_like(param.grad, param)
    chunks = shard.reshape(-1).split(_CPU_CHUNK_ELEMENTS) if shard.is_cpu else [shard]
    square = torch.stack([torch.linalg.vector_norm(chunk, dtype=torch.float32) for chunk in chunks]).square().sum()
    if isinstance(param, DTensor) and param.device_mesh.get_coordinate() is not None:
        mesh = param.device_mesh
        for mesh_dim, placement in enumerate(param.placements):
            if not placement.is_replicate() and mesh.size(mesh_dim) > 1:
                square = square.to(mesh.device_type)  # FSDP2 may offload the shards
                dist.all_reduce(square, group=mesh.get_group(mesh_dim))
    return square
