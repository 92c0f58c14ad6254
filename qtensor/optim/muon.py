"""Muon with 8-bit momentum."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from ..distributed.whole_matrices import map_whole_matrices_
from ..kernels.commands import Command
from ..kernels.momentum import MomentumOptions
from ..kernels.optim import StepOperands
from .checks import check_range
from .hidden_matrices import hidden_matrices
from .momentum import MomentumOptimizer8bit
from .newton_schulz import newton_schulz, rounding_noise
from .state import Slot
from .stepping import GroupStep, count_step, launch_one, operands_by_index

# What multiplies the learning rate of a matrix with so many rows and columns.
_LR_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / max(1, columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / max(1, columns)),
}


class Muon8bit(MomentumOptimizer8bit):
    """`torch.optim.Muon` with 8-bit momentum. `split_parameters` says which parameters to give it.

    A 3-D parameter, such as a stack of experts, is a batch of matrices. Sharded matrices are orthogonalized whole,
    each by one rank. Parameters of under 4,096 elements keep fp32 momentum, as does a group with `"state_bits": 32`.

    Args:
        params: The 2-D or 3-D parameters to optimize, in fp32, bf16 or fp16, or dicts that define parameter groups.
        lr: The learning rate.
        weight_decay: The coefficient of decoupled weight decay.
        momentum: The decay rate of the running average of the gradient.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: The coefficients of the Newton-Schulz iteration's polynomial.
        eps: The least norm that an update is divided by.
        ns_steps: How many Newton-Schulz iterations to take.
        adjust_lr_fn: How a matrix's shape scales its rate. "original", the default, multiplies it by
            `sqrt(max(1, rows / columns))`, and "spectral_unclamped" by `sqrt(rows / columns)`. "match_rms_adamw"
            lets AdamW's rate and decay be reused.
        block_size: How many consecutive elements of a row share a scale. A power of two up to 2,048.
        bf16_stochastic_round: Whether to round bf16 and fp16 parameters stochastically, so that small updates add up.
        master_weight_bits: 24 or 32 keeps master weights of that precision for bf16 and fp16 parameters.
    """

    _slots = (Slot("momentum_buffer", signed=True),)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        block_size: int = 256,
        bf16_stochastic_round: bool = True,
        master_weight_bits: int | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults, block_size, bf16_stochastic_round, master_weight_bits)

    @staticmethod
    def split_parameters(model: nn.Module) -> tuple[list[tuple[str, Tensor]], list[tuple[str, Tensor]]]:
        """Split a model's parameters into those for Muon and those for AdamW.

        Muon's are the matrices and the stacks of experts in numbered layers, such as `layers.3`. AdamW's are the rest,
        with all embeddings, heads, convolutions and biases.

        Args:
            model: The model, after it has been sharded.

        Returns:
            Two lists of names with their parameters, which the optimizers take as they are.
        """
        hidden = hidden_matrices(model)
        named = list(model.named_parameters())
        return [each for each in named if each[1] in hidden], [each for each in named if each[1] not in hidden]

    def _check_options(self, group: dict[str, Any]) -> None:
        super()._check_options(group)
        check_range("momentum", "momentum value", group["momentum"])
        check_range("eps", "epsilon value", group["eps"])
        _check_orthogonalization(group)

    def _check_added(self, param: Tensor, name: str | int) -> None:
        super()._check_added(param, name)
        if param.is_complex():
            raise RuntimeError(f"Muon does not support complex parameters, and {name!r} is {param.dtype}.")
        if param.ndim not in (2, 3):
            raise ValueError(
                f"Muon only supports 2D parameters and 3D stacks of them, but {name!r} has shape {list(param.shape)}. "
                "Give it to AdamW8bit. If a wrapper has flattened it, shard the model with fully_shard instead."
            )

    def _kernel_options(self, group: dict[str, Any], **common: Any) -> MomentumOptions:
        return MomentumOptions(weight_decay=float(group["weight_decay"]), decoupled_weight_decay=True, **common)

    def _batch_size(self, param: Tensor) -> int:
        """One matrix for each rank."""
        return param.device_mesh.size() if isinstance(param, DTensor) and param.ndim == 2 else 1

    def _prepare_step(self, step: GroupStep) -> Sequence[Command]:
        """A command for each batch, so that only one batch has temporaries at a time."""
        _check_orthogonalization(step.group)  # its options may have been edited, and the commands must not fail
        for index in step.indices:
            self._check_added(step.param(index), step.name(index))
        operands = operands_by_index(self, step)
        alike = defaultdict(list)
        for index in sorted(step.indices, key=lambda index: -_cost(step.param(index))):  # so that no rank waits long
            param = step.param(index)
            is_8bit = bool(operands[index].scales)
            alike[self._batch_size(param), getattr(param, "device_mesh", None), is_8bit].append(index)
        commands = [
            each for index in step.indices for each in count_step([operands[index].step], step.options_for(index))
        ]
        for (size, *_), indices in alike.items():
            for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
                commands.append(functools.partial(self._step_batch, step, [operands[index] for index in batch]))
        return commands

    def _step_batch(self, step: GroupStep, batch: list[StepOperands]) -> None:
        group = step.group
        params = [step.param(operands.seed) for operands in batch]
        updates = [self._advance_momentum(operands, step) for operands in batch]
        noise = rounding_noise(float(group["momentum"])) if batch[0].scales else 0.0
        orthogonalize = functools.partial(
            newton_schulz, coefficients=group["ns_coefficients"], steps=group["ns_steps"], eps=group["eps"], noise=noise
        )
        map_whole_matrices_(orthogonalize, updates, params)
        for operands, update, param in zip(batch, updates, params, strict=True):
            factor = _LR_FACTORS[group["adjust_lr_fn"] or "original"](*param.shape[-2:])
            options = step.options_for(operands.seed)._replace(update_weight=factor, grad_scale=None)
            launch_one(self, ("update", operands.seed), operands._replace(grad=update, moments=[], scales=[]), options)

    def _advance_momentum(self, operands: StepOperands, step: GroupStep) -> Tensor:
        """Add the gradient to the momentum, and return this shard of the update in bf16."""
        beta = float(step.group["momentum"])
        update_beta = beta * beta if step.group["nesterov"] else beta
        # The kernel steps a copy of the parameter, whose bits seed the noise. Full decay leaves only the update in it.
        dtype = torch.bfloat16 if operands.param.dtype == torch.bfloat16 else torch.float32
        update = operands.param.to(dtype, memory_format=torch.contiguous_format, copy=True)
        options = step.options_for(operands.seed)._replace(
            lr=torch.ones((), device="cpu"),
            weight_decay=1.0,
            stochastic_round=False,
            beta=beta,
            weight=1 - beta,
            update_beta=-update_beta,
            update_weight=update_beta - 1,
        )
        launch_one(self, ("momentum", operands.seed), operands._replace(param=update, corrections=[]), options)
        return update.bfloat16()


def _check_orthogonalization(group: dict[str, Any]) -> None:
    if not isinstance(group["ns_steps"], int) or not 0 <= group["ns_steps"] < 100:
        raise ValueError(f"Invalid ns_steps: {group['ns_steps']!r}. Use a whole number from 0 to 99.")
    if len(group["ns_coefficients"]) != 3:
        raise ValueError(f"Invalid ns_coefficients: {group['ns_coefficients']}. Give exactly 3 values.")
    if group["adjust_lr_fn"] not in (None, *_LR_FACTORS):
        raise ValueError(
            f"Adjust learning rate function {group['adjust_lr_fn']} is not supported. "
            f"Use {' or '.join(map(repr, _LR_FACTORS))}."
        )


def _cost(param: Tensor) -> int:
    return param.numel() * min(param.shape[-2:], default=0)
