"""Adam and AdamW with 8-bit moments."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .. import ops
from ..distributed.dtensor import local, wrap_like
from ..kernels.adam import AdamOptions
from ..tensors.base import TensorSubclass
from . import checks, loading
from .state import CORRECTIONS, Layout
from .stepping import GroupStepper


class Adam8bit(Optimizer):
    """`torch.optim.Adam` with moments of one byte an element. See `AdamW8bit`: only the weight decay differs."""

    _decoupled_weight_decay = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        block_size: int = 256,
        bf16_stochastic_round: bool = True,
        master_weight_bits: int | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        ops.check_block_format("power", block_size)
        if master_weight_bits not in (None, 24, 32):
            raise ValueError(f"master_weight_bits={master_weight_bits!r} is not supported. Use 24, 32 or None.")
        # Groups have exactly torch.optim's keys, because torch.distributed.checkpoint fails on a key that the
        # checkpoint lacks. Our own options live here instead.
        self._block_size = block_size
        self._stochastic_round = bf16_stochastic_round
        self._master_weight_bits = master_weight_bits and int(master_weight_bits)
        self._state_bits: dict[int, int] = {}  # by the group's index
        self._steppers: dict[int, GroupStepper] = {}  # the same
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": self._decoupled_weight_decay or decoupled_weight_decay,
        }
        checks.check_options(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}.")
        state_bits = param_group.get("state_bits", 8)
        if state_bits not in (8, 32):
            raise ValueError(f"state_bits={state_bits!r} is not supported. Use 8 or 32.")
        checks.check_options(self.defaults | param_group)
        if "state_bits" in param_group:  # the caller's dict keeps it, for the next optimizer that is built from it
            param_group = {key: value for key, value in param_group.items() if key != "state_bits"}
        super().add_param_group(param_group)
        try:
            for param in param_group["params"]:
                checks.check_not_fsdp1(param)
        except ValueError:
            self.param_groups.pop()
            raise
        self._state_bits[len(self.param_groups) - 1] = state_bits

    @torch._disable_dynamo  # the step is one fused kernel already
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._accelerator_graph_capture_health_check()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            steps, first_seed = [], 0
            for index, group in enumerate(self.param_groups):
                stepper = self._steppers.setdefault(index, GroupStepper())
                steps.append(stepper.prepare(group, self.state, self._layout(index), self._options(group), first_seed))
                first_seed += len(group["params"])
            for step in steps:  # only now that every group has passed its checks
                step()
        return loss

    def _layout(self, index: int) -> Layout:
        group, state_bits = self.param_groups[index], self._state_bits.get(index, 8)
        return Layout(state_bits, self._block_size, self._master_weight_bits, group["amsgrad"], group["capturable"])

    def _options(self, group: dict[str, Any]) -> AdamOptions:
        lr, (beta1, beta2) = group["lr"], group["betas"]
        return AdamOptions(
            lr=lr.detach() if isinstance(lr, Tensor) else torch.tensor(lr, dtype=torch.float64, device="cpu"),
            beta1=float(beta1),
            beta2=float(beta2),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled_weight_decay=self._decoupled_weight_decay or bool(group["decoupled_weight_decay"]),
            maximize=bool(group["maximize"]),
            stochastic_round=bool(self._stochastic_round),
            block_size=self._block_size,
        )

    @torch.no_grad()
    def _initialize_state(self) -> None:
        """Give every trainable parameter its state now, without a step."""
        for index, group in enumerate(self.param_groups):
            for position, param in enumerate(group["params"]):
                if param.requires_grad:
                    checks.check_parameter(param, position)
                    self._layout(index).conform(self.state[param], param)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over from this class, `torch.optim`'s Adam, or torchao's or bitsandbytes' 8-bit one.

        Values are copied into this optimizer's own format. The stock method would cast them to each parameter's
        dtype, and share memory with `state_dict`. So it is given the groups alone, between two hooks.
        """
        own_state, checked = self.state, []

        def check(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            checked.append(loading.check(state_dict, self.param_groups, list(self.defaults)))
            return {"state": checked[0].others, "param_groups": checked[0].groups}

        @torch.no_grad()
        def fill(_: Optimizer) -> None:
            for index, group in enumerate(self.param_groups):
                group["decoupled_weight_decay"] |= self._decoupled_weight_decay
                for param in group["params"]:
                    if saved := checked[0].states.get(param):
                        self.state[param] = loading.fill(own_state.get(param, {}), saved, param, self._layout(index))

        with self.register_load_state_dict_pre_hook(check), self.register_load_state_dict_post_hook(fill, prepend=True):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def float_state_dict(self) -> dict[str, Any]:
        """A copy of the state with fp32 moments and no master weights, which `torch.optim`'s Adam loads."""
        state_dict = self.state_dict()
        state = {
            name: {key: _as_float(value) for key, value in values.items() if key not in CORRECTIONS}
            for name, values in state_dict["state"].items()
        }
        return state_dict | {"state": state, "param_groups": copy.deepcopy(state_dict["param_groups"])}

    def __getstate__(self) -> dict[str, Any]:
        options = ("_block_size", "_stochastic_round", "_master_weight_bits", "_state_bits")
        return super().__getstate__() | {name: getattr(self, name) for name in options} | {"_steppers": {}}


class AdamW8bit(Adam8bit):
    """`torch.optim.AdamW` with moments of one byte an element, stepped by one fused kernel.

    Vectors and small tensors keep fp32 moments, and so does a group that is given with `"state_bits": 32`.

    Args:
        block_size: how many neighbours in a row share a scale.
        bf16_stochastic_round: round bf16 parameters up or down by chance, so that small updates add up.
        master_weight_bits: 24 or 32 keeps that much precision for bf16 and fp16 parameters.
        foreach, fused: accepted for compatibility. The step is always fused.
    """

    _decoupled_weight_decay = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        block_size: int = 256,
        bf16_stochastic_round: bool = True,
        master_weight_bits: int | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            *(params, lr, betas, eps, weight_decay, amsgrad),
            maximize=maximize,
            block_size=block_size,
            bf16_stochastic_round=bf16_stochastic_round,
            master_weight_bits=master_weight_bits,
            foreach=foreach,
            fused=fused,
            capturable=capturable,
            differentiable=differentiable,
        )


def _as_float(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    shard = local(value)
    return wrap_like(shard.dense().clone() if isinstance(shard, TensorSubclass) else shard.clone(), value)
