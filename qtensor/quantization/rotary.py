"""Finding the pairs of key channels that an attention layer's rotary embedding rotates together.

Llama pairs a head's two halves, and GLM, Cohere and Llama 4 pair neighbours. Some layers rotate only part of a head, or
none of it. No config says which, so each layer is run at an angle of 0° and of 90°: the second swaps each pair.
"""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.hf.attention import watch_attention
from ..models.probing import evaluating, gathered, watch_calls

_ANGLES = "position_embeddings"  # transformers' name for (cos, sin), a complex tensor, or the angles
_LEAST_SIMILARITY = 0.99  # of two channels that hold the same values, up to a factor


class _Attended(Exception):
    """Carries the keys out of a layer, whose remaining work is not needed."""


@contextlib.contextmanager
def watch_rotary(layers: Mapping[str, nn.Module], partners: dict[str, Tensor]) -> Iterator[None]:
    """On exit, add to `partners` each of these named layers that was called, and that it lacks.

    A layer's entry gives, for each channel of a key head, the channel that it is rotated with, or else itself. The
    layers run again on exit, so enter this before any other hook on them is installed.
    """
    calls: dict[str, inspect.BoundArguments] = {}  # each layer's largest, since one token cannot tell channels apart

    def remember(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = {key: _unless_cache(value) for key, value in kwargs.items()}
        call = inspect.signature(layers[name].forward).bind(*map(_unless_cache, args), **kwargs)
        first, hidden = next(iter(call.arguments.items()))
        if name not in partners and (name not in calls or hidden.numel() > calls[name].arguments[first].numel()):
            call.arguments[first] = hidden[:1, :1].clone().expand_as(hidden)  # the shape alone is needed
            calls[name] = call

    with watch_calls([(layer, name) for name, layer in layers.items()], remember):
        yield
    partners |= {name: _find_partners(layers[name], call) for name, call in calls.items()}


def _unless_cache(argument: Any) -> Any:
    return None if hasattr(argument, "get_seq_length") else argument


def _find_partners(layer: nn.Module, call: inspect.BoundArguments) -> Tensor:
    first, hidden = next(iter(call.arguments.items()))
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    call.arguments[first] = noise.to(hidden.device, hidden.dtype)
    if call.arguments.get(_ANGLES) is None:
        return _partners_by_config(layer, _keys(layer, call).shape[1], rotates=_ANGLES not in call.arguments)
    angles = call.arguments[_ANGLES]
    keys = []
    for cos, sin in ((1, 0), (0, 1)):
        if isinstance(angles, Tensor):
            value = complex(cos, sin) if angles.is_complex() else sin * math.pi / 2
            call.arguments[_ANGLES] = torch.full_like(angles, value)
        else:
            call.arguments[_ANGLES] = torch.full_like(angles[0], cos), torch.full_like(angles[1], sin)
        keys.append(F.normalize(_keys(layer, call), dim=0))
    if not keys[0].numel():
        return torch.arange(0, device="cpu")
    similarity, partners = (keys[1].T @ keys[0]).abs().max(dim=1)
    return torch.where(similarity > _LEAST_SIMILARITY, partners, torch.arange(len(partners), device="cpu"))


def _keys(layer: nn.Module, call: inspect.BoundArguments) -> Tensor:
    """The layer's keys as fp32 `[samples, head dim]`, centred so that channels with large biases do not look alike."""

    def stop(name: str, query: Tensor, key: Tensor, value: Tensor) -> None:
        raise _Attended(gathered(key))

    try:
        with watch_attention({"": layer}, stop), evaluating(layer):
            layer.forward(*call.args, **call.kwargs)
    except _Attended as attended:
        keys = attended.args[0].to("cpu", torch.float32)  # [batch, heads, tokens, head dim]
        return (keys - keys.mean(dim=(0, 2), keepdim=True)).flatten(0, 2)
    return torch.empty(0, 0, device="cpu")  # calibration names a layer that never attends


def _partners_by_config(layer: Any, head_dim: int, rotates: bool) -> Tensor:
    """For a layer that computes its own angles. It is taken to pair halves, as most do."""
    rope = rotates and getattr(layer.config, "rope_parameters", None)
    half = int(head_dim * rope.get("partial_rotary_factor", 1.0)) // 2 if rope else 0
    channels = torch.arange(head_dim, device="cpu")
    return torch.cat([channels[half : 2 * half], channels[:half], channels[2 * half :]])
