"""Checks of hyperparameters, parameters and gradients, which run before anything changes."""

from typing import Any

import torch
from torch import Tensor

from .._compat import is_fsdp1, private
from ..distributed.dtensor import local
from ..kernels.blocks import MAX_BLOCK_SIZE
from ..ops.library import FLOAT_DTYPES, check_power_of_two
from .applied_gradient import NO_GRADIENT, AppliedGradient

is_wrapper_subclass = private("torch.utils._python_dispatch:is_traceable_wrapper_subclass")

GROUP_OPTIONS = ("state_bits", "block_size", "master_weight_bits", "bf16_stochastic_round")  # beside torch.optim's


def check_state_options(options: dict[str, Any]) -> None:
    """Check whichever options of the state's format a group sets."""
    check_power_of_two("block_size", options.get("block_size", 1), MAX_BLOCK_SIZE)
    if options.get("state_bits", 8) not in (8, 32):
        raise ValueError(f"state_bits={options['state_bits']!r} is not supported. Use 8 or 32.")
    if options.get("master_weight_bits") not in (None, 24, 32):
        raise ValueError(f"master_weight_bits={options['master_weight_bits']!r} is not supported. Use 24, 32 or None.")


def check_range(name: str, description: str, value: Any, below: float | None = None) -> None:
    """Check that a hyperparameter is not negative or NaN, in the words of `torch.optim`'s own errors."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Tensor {name} must be 1-element, but has shape {list(value.shape)}.")
    if not value >= 0 or (below is not None and value >= below):
        limit = "" if below is None else f" and less than {below}"
        raise ValueError(f"Invalid {description}: {value}. Use at least 0{limit}.")


def check_betas(betas: Any) -> None:
    if len(betas) != 2:
        raise ValueError(f"Invalid betas: {betas}. Give two.")
    for index, beta in enumerate(betas):
        check_range(f"betas[{index}]", f"beta parameter at index {index}", beta, below=1)


def check_not_fsdp1(param: Tensor) -> None:
    if is_fsdp1(param):
        raise ValueError(
            "These parameters belong to FullyShardedDataParallel (FSDP1), which flattens them and cannot save 8-bit "
            "state. Shard the model with torch.distributed.fsdp.fully_shard instead."
        )


def check_parameter(param: Tensor, name: str | int) -> None:
    check_not_fsdp1(param)
    if param.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"Parameter {name!r} is {param.dtype}, and only fp32, bf16 and fp16 can be stepped. "
            "Cast it, or give it to a torch.optim optimizer."
        )
    if is_wrapper_subclass(local(param)):
        raise TypeError(
            f"Parameter {name!r} is a {type(local(param)).__name__}, which has no float memory to step. "
            "Freeze it with requires_grad_(False)."
        )
    if any(placement.is_partial() for placement in getattr(param, "placements", ())):
        raise ValueError(f"Parameter {name!r} is a Partial DTensor. Redistribute it to Shard or Replicate.")


def check_gradient(grad: Tensor, name: str | int) -> None:
    if isinstance(local(grad), AppliedGradient):
        raise RuntimeError(f"Parameter {name!r} cannot be stepped. {NO_GRADIENT}")
    if grad.layout != torch.strided:
        raise RuntimeError(
            f"Parameter {name!r} has a sparse gradient, and this optimizer does not support sparse gradients. "
            "Make the layer with sparse=False, or give this parameter to torch.optim.SparseAdam."
        )
    if grad.dtype not in FLOAT_DTYPES:
        raise TypeError(f"Parameter {name!r} has a {grad.dtype} gradient. Use fp32, bf16 or fp16.")
