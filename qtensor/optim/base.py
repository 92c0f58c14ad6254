"""The base class of the 8-bit optimizers."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .. import _compat
from ..distributed.dtensor import local, wrap_like
from ..kernels.commands import run_whole
from ..ops.fused_step import FusedStep
from ..ops.launch_cache import LaunchCache
from ..tensors.base import as_dense
from . import checks, loading
from .state import CORRECTIONS, Slot, StateSpec
from .stepping import prepare_step


class Optimizer8bit(Optimizer):
    """An optimizer whose state is 8-bit and whose step is one fused kernel.

    A subclass declares `_slots` and `_fused_step`, defines `_kernel_options`, and may extend `_check_options`.
    It gets state creation, master weights, launch plans, sharding, `load_state_dict` and `fuse_` from here.
    """

    _slots: ClassVar[tuple[Slot, ...]]
    _fused_step: ClassVar[FusedStep]

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        block_size: int,
        stochastic_round: bool,
        master_bits: int | None,
    ) -> None:
        checks.check_state_options({"block_size": block_size, "master_weight_bits": master_bits})
        # By default, groups have exactly torch.optim's keys, because torch.distributed.checkpoint fails on a key that
        # the checkpoint lacks. So the defaults of our own options live here.
        self._block_size, self._stochastic_round = block_size, stochastic_round
        self._master_weight_bits = master_bits and int(master_bits)
        self._state_bits: dict[int, int] = {}  # by group index
        self._launches = LaunchCache()
        self._check_options(defaults)
        super().__init__(params, defaults)

    def _kernel_options(self, group: dict[str, Any], **common: Any) -> Any:
        """Return the kernel's hyperparameters for a group. `common` has `lr`, `stochastic_round` and `block_size`."""
        raise NotImplementedError

    def _check_options(self, group: dict[str, Any]) -> None:
        checks.check_range("lr", "learning rate", group["lr"])
        checks.check_range("weight_decay", "weight_decay value", group.get("weight_decay", 0))
        if group.get("differentiable"):
            raise ValueError(
                "differentiable=True is not supported: rounding has no gradient. Use torch.optim for that."
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group, as `torch.optim.Optimizer.add_param_group` does.

        Args:
            param_group: The parameters and any of the constructor's options. `"state_bits": 32` keeps the group's
                state in fp32.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}.")
        checks.check_state_options(param_group)
        state_bits = param_group.get("state_bits", 8)
        self._check_options(self.defaults | param_group)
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

    @_compat.disable_dynamo  # the step is one fused kernel already
    def step(self, closure: Callable[[], Any] | None = None, *, _subset: Iterable[int] | None = None) -> Any:
        """Perform one optimization step. An error or an interrupt leaves it either complete or not begun.

        Args:
            closure: Reevaluates the model and returns the loss.
            _subset: Internal. Steps only the parameters with these indices, as `state_dict` numbers them. Each gets
                the bits that a full step would give it, and step hooks run as usual.

        Returns:
            What `closure` returned, or None.
        """
        _compat.check_graph_capture(self)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            commands, indices = [], range(0)
            subset = None if _subset is None else checks.check_subset(_subset, self.param_groups)
            for number, group in enumerate(self.param_groups):
                indices = range(indices.stop, indices.stop + len(group["params"]))
                chosen = indices if subset is None else [index for index in subset if index in indices]
                spec, lr = self._state_spec(number), group["lr"]
                lr = lr.detach() if isinstance(lr, Tensor) else torch.tensor(lr, dtype=torch.float64, device="cpu")
                rounds = bool(group.get("bf16_stochastic_round", self._stochastic_round))
                options = self._kernel_options(group, lr=lr, stochastic_round=rounds, block_size=spec.block_size)
                commands += prepare_step(self, group, indices.start, chosen, spec, options)
            run_whole(commands)
        return loss

    def _state_spec(self, number: int) -> StateSpec:
        group = self.param_groups[number]
        checks.check_state_options(group)  # they may have been edited or loaded since the group was added
        master_bits = group.get("master_weight_bits", self._master_weight_bits)
        return StateSpec(
            slots=tuple(slot for slot in self._slots if slot.enabled_by is None or group[slot.enabled_by]),
            state_bits=group.get("state_bits", self._state_bits.get(number, 8)),
            block_size=group.get("block_size", self._block_size),
            master_weight_bits=master_bits and int(master_bits),
            counts_on_device=bool(group.get("capturable") or group.get("fused")),
        )

    @torch.no_grad()
    def _initialize_state(self) -> None:
        """Create the state of every trainable parameter now, without a step."""
        for number, group in enumerate(self.param_groups):
            for position, param in enumerate(group["params"]):
                if param.requires_grad:
                    checks.check_parameter(param, position)
                    self._state_spec(number).conform(self.state[param], param)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Check a state dict, and then copy it into this optimizer's own format and memory.

        Args:
            state_dict: From this class, its `torch.optim` counterpart, or torchao's or bitsandbytes' 8-bit one.
        """
        own_state, checked = self.state, []

        # The stock method would cast state to each parameter's dtype, and share memory with `state_dict`. So it is
        # given the groups alone, between two hooks.
        def check(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            checked.append(
                loading.check(state_dict, self.param_groups, [*self.defaults, *checks.GROUP_OPTIONS], self._slots)
            )
            return {"state": checked[0].others, "param_groups": checked[0].groups}

        @torch.no_grad()
        def fill(_: Optimizer) -> None:
            for number, group in enumerate(self.param_groups):
                spec = self._state_spec(number)
                for param in group["params"]:
                    if saved := checked[0].states.get(param):
                        self.state[param] = loading.fill(own_state.get(param, {}), saved, param, spec, self._slots)

        with self.register_load_state_dict_pre_hook(check), self.register_load_state_dict_post_hook(fill, prepend=True):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def float_state_dict(self) -> dict[str, Any]:
        """Return a copy of the state dict with fp32 state and no master weights, which `torch.optim` can load."""
        state_dict = self.state_dict()
        state = {
            name: {key: _float_copy(value) for key, value in values.items() if key not in CORRECTIONS}
            for name, values in state_dict["state"].items()
        }
        return state_dict | {"state": state, "param_groups": copy.deepcopy(state_dict["param_groups"])}

    def __getstate__(self) -> dict[str, Any]:
        options = ("_block_size", "_stochastic_round", "_master_weight_bits", "_state_bits")
        return super().__getstate__() | {name: getattr(self, name) for name in options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_launches": LaunchCache()})


def _float_copy(value: Any) -> Any:
    return wrap_like(as_dense(local(value)).clone(), value) if isinstance(value, Tensor) else copy.deepcopy(value)
