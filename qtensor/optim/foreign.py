"""Reading the 8-bit state of other libraries' optimizers, without those libraries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed.dtensor import local, wrap_like
from ..kernels.blocks import CHUNK_ELEMENTS
from .state import State

_BITSANDBYTES_STATE_KEY = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)  # the second in its releases before autumn 2024

# bitsandbytes keeps these in every group, for its AdEMAMix.
FOREIGN_GROUP_KEYS = ("alpha", "t_alpha", "t_beta3")


class FlatBlocks(NamedTuple):
    """The usual format: element `i` of the flattened local shard is `qmap[codes[i]] × scale[i // block_size]`."""

    codes: Tensor
    scale: Tensor
    qmap: Tensor
    block_size: int
    like: Tensor  # has the global shape and the placements

    def dequantize(self) -> Tensor:
        codes = self.codes.reshape(-1)
        qmap = self.qmap.float()
        scale = self.scale.float().reshape(-1)
        values = scale.new_empty(codes.shape)
        for start in range(0, len(codes), CHUNK_ELEMENTS):
            index = torch.arange(start, min(start + CHUNK_ELEMENTS, len(codes)), device=codes.device)
            values[start : start + len(index)] = qmap[codes[index].int()] * scale[index // self.block_size]
        return wrap_like(values.view(self.codes.shape), self.like)


# For each other library's class of 8-bit tensors, a function that takes a moment with such a shard.
moment_readers: dict[type, Callable[[Tensor], FlatBlocks]] = {}


def translate(state: State, moment_keys: list[str]) -> State:
    """Return a parameter's state under `torch.optim`'s keys, with `FlatBlocks` for another library's 8-bit moments."""
    state = state | state.get(_BITSANDBYTES_STATE_KEY, {})
    if "exp_avg" in moment_keys and "exp_avg_sq" not in moment_keys and state.keys() & {"exp_avg_sq", "state2"}:
        raise ValueError("it has a second moment, as Adam's does")
    if "state1" in state:
        moments = {key: _from_bitsandbytes(state, n) for n, key in enumerate(moment_keys, 1) if f"state{n}" in state}
        return {key: state[key] for key in state.keys() & {"step"}} | moments
    for key in state.keys() & moment_keys:
        if read := moment_readers.get(type(local(state[key]))):
            state[key] = read(state[key])
    return state


def _from_bitsandbytes(state: State, number: int) -> Tensor | FlatBlocks:
    codes = state[f"state{number}"]
    if codes.dtype != torch.uint8:
        return codes
    return flat_blocks(codes, state.get(f"absmax{number}"), state.get(f"qmap{number}"), _BLOCK_SIZES, codes)


def flat_blocks(codes: Tensor, scale: Any, qmap: Any, block_sizes: tuple[int, ...], like: Tensor) -> FlatBlocks:
    """Check the parts of a moment, and find which of `block_sizes` it has."""
    if isinstance(scale, Tensor) and isinstance(qmap, Tensor) and qmap.shape == (256,):
        for block_size in block_sizes:
            if block_size > 0 and scale.numel() == -(-codes.numel() // block_size):
                return FlatBlocks(codes, scale.to(codes.device), qmap.to(codes.device), block_size, like)
    sizes = " or ".join(map(str, block_sizes))
    raise ValueError(f"its 8-bit moments lack a table of 256 values, or a scale for each block of {sizes}")
