"""Reading the 8-bit state of torchao and bitsandbytes, without either of them installed."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed.dtensor import local, wrap_like
from ..kernels.blocks import CHUNK_ELEMENTS
from .state import State

_TORCHAO_MODULES = ("torchao.optim.subclass_8bit", "torchao.prototype.low_bit_optim.subclass_8bit")
_BITSANDBYTES_STATE_KEY = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)  # the second in the releases of both before autumn 2024

# bitsandbytes keeps these in every group, for its AdEMAMix.
FOREIGN_GROUP_KEYS = ("alpha", "t_alpha", "t_beta3")


class FlatBlocks(NamedTuple):
    """Both libraries' format: element `i` of the flattened local shard is `qmap[codes[i]] × scale[i // block_size]`."""

    codes: Tensor
    scale: Tensor
    qmap: Tensor
    block_size: int
    like: Tensor  # has the global shape and the placements

    def dequantize(self) -> Tensor:
        codes, qmap, scale = self.codes.reshape(-1), self.qmap.float(), self.scale.float().reshape(-1)
        values = scale.new_empty(codes.shape)
        for start in range(0, len(codes), CHUNK_ELEMENTS):
            index = torch.arange(start, min(start + CHUNK_ELEMENTS, len(codes)), device=codes.device)
            values[start : start + len(index)] = qmap[codes[index].int()] * scale[index // self.block_size]
        return wrap_like(values.view(self.codes.shape), self.like)


def translate(state: State, moment_keys: list[str]) -> State:
    """Return a parameter's state under `torch.optim`'s keys, with `FlatBlocks` for another library's 8-bit moments."""
    state = state | state.get(_BITSANDBYTES_STATE_KEY, {})
    if "exp_avg" in moment_keys and "exp_avg_sq" not in moment_keys and state.keys() & {"exp_avg_sq", "state2"}:
        raise ValueError("it has a second moment, as Adam's does")
    if "state1" in state:
        moments = {key: _from_bitsandbytes(state, n) for n, key in enumerate(moment_keys, 1) if f"state{n}" in state}
        return {key: state[key] for key in state.keys() & {"step"}} | moments
    return {key: _from_torchao(value) if key in moment_keys else value for key, value in state.items()}


def _from_bitsandbytes(state: State, number: int) -> Tensor | FlatBlocks:
    codes = state[f"state{number}"]
    if codes.dtype != torch.uint8:
        return codes
    return _flat_blocks(codes, state.get(f"absmax{number}"), state.get(f"qmap{number}"), _BLOCK_SIZES, codes)


def _from_torchao(moment: Any) -> Any:
    shard: Any = local(moment)
    if not isinstance(shard, _TorchaoState) and type(shard).__module__ not in _TORCHAO_MODULES:
        return moment
    block_size = getattr(shard, "block_size", shard.codes.numel() // max(1, shard.scale.numel()))
    return _flat_blocks(shard.codes, shard.scale, shard.qmap, (block_size,), moment)


def _flat_blocks(codes: Tensor, scale: Any, qmap: Any, block_sizes: tuple[int, ...], like: Tensor) -> FlatBlocks:
    if isinstance(scale, Tensor) and isinstance(qmap, Tensor) and qmap.shape == (256,):
        for block_size in block_sizes:
            if block_size > 0 and scale.numel() == -(-codes.numel() // block_size):
                return FlatBlocks(codes, scale.to(codes.device), qmap.to(codes.device), block_size, like)
    sizes = " or ".join(map(str, block_sizes))
    raise ValueError(f"its 8-bit moments lack a table of 256 values, or a scale for each block of {sizes}")


class _TorchaoState(Tensor):
    """A placeholder that lets `torch.load(weights_only=True)` open torchao's files where torchao is not imported."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError(
            "This is torchao's 8-bit state, read without torchao. Pass the state dict to qtensor.AdamW8bit's "
            "load_state_dict, or import torchao.optim before torch.load."
        )

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        # If both classes are on the allow-list, either may be picked, and torchao's optimizer needs its own.
        if (module := sys.modules.get(_TORCHAO_MODULES[0])) is not None:
            self.__class__ = module.OptimState8bit

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<torchao's 8-bit state of shape {list(self.shape)}>"


torch.serialization.add_safe_globals([(_TorchaoState, f"{module}.OptimState8bit") for module in _TORCHAO_MODULES])
