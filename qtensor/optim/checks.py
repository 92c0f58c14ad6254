"""What the optimizers refuse, before they change anything."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._compat import is_fsdp1
from ..distributed.dtensor import local
from ..ops import FLOAT_DTYPES


def check_options(options: dict[str, Any]) -> None:
    lr, betas = options["lr"], options["betas"]
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError(f"Tensor lr must be 1-element, but has shape {list(lr.shape)}.")
    if not lr >= 0:
        raise ValueError(f"Invalid learning rate: {lr}. Use zero or more.")
    if not options["eps"] >= 0:
        raise ValueError(f"Invalid epsilon value: {options['eps']}. Use zero or more.")
    if not options["weight_decay"] >= 0:
        raise ValueError(f"Invalid weight_decay value: {options['weight_decay']}. Use zero or more.")
    if len(betas) != 2:
        raise ValueError(f"Invalid betas: {betas}. Give two, one for each moment.")
    for index, beta in enumerate(betas):
        if isinstance(beta, Tensor) and beta.numel() != 1:
            raise ValueError(f"Tensor betas[{index}] must be 1-element, but has shape {list(beta.shape)}.")
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}. Use at least 0 and less than 1.")
    if options["differentiable"]:
        raise ValueError("differentiable=True is not supported: rounding has no gradient. Use torch.optim for that.")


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
    if is_traceable_wrapper_subclass(local(param)):
        raise TypeError(
            f"Parameter {name!r} is a {type(local(param)).__name__}, which has no float memory to step. "
            "Freeze it with requires_grad_(False)."
        )
    if any(placement.is_partial() for placement in getattr(param, "placements", ())):
        raise ValueError(f"Parameter {name!r} is a Partial DTensor. Redistribute it to Shard or Replicate.")


def check_gradient(grad: Tensor, name: str | int) -> None:
    if grad.layout != torch.strided:
        raise RuntimeError(
            f"Parameter {name!r} has a sparse gradient, and Adam does not support sparse gradients. "
            "Make the layer with sparse=False, or give this parameter to torch.optim.SparseAdam."
        )
    if grad.dtype not in FLOAT_DTYPES:
        raise TypeError(f"Parameter {name!r} has a {grad.dtype} gradient. Use fp32, bf16 or fp16.")
