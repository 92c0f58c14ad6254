"""The base class of the 8-bit optimizers."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT
from torch.utils.hooks import RemovableHandle

from .._compat import disable_dynamo, private
from ..distributed.dtensor import local, wrap_like
from ..kernels.commands import Command, run_whole
from ..ops.fused_step import FusedStep
from ..tensors.base import as_dense
from . import checks, loading
from .clipping import SHARE, GradScaling, ensure_share, split_shares
from .state import CORRECTIONS, Slot, StateSpec, store
from .stepping import GroupStep, prepare_step

check_graph_capture = private("torch.optim:Optimizer._accelerator_graph_capture_health_check")


class Optimizer8bit(Optimizer):
    """An optimizer whose state is 8-bit and whose step is one fused kernel.

    A subclass declares `_slots` and `_fused_step`, defines `_kernel_options`, and may extend `_check_options`.
    It gets state creation, master weights, launch plans, sharding, `load_state_dict` and `fuse_` from here.
    """

    _slots: ClassVar[tuple[Slot, ...]]
    _fused_step: ClassVar[FusedStep]
    _backward_stepper: Any = None  # the handle of step_in_backward, while it is active
    _has_met_scaler = False  # that left skipping to the kernel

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
        self._block_size = block_size
        self._stochastic_round = stochastic_round
        self._master_weight_bits = master_bits and int(master_bits)
        self._state_bits: dict[int, int] = {}  # by group index
        self._known_groups: dict[int, tuple[dict[str, Any], int]] = {}  # by id, each with its state's bits
        self._plans: dict[Hashable, Any] = {}  # the last of each kind, by its first parameter's index
        self._write_hooks: OrderedDict[int, Callable[[], None]] = OrderedDict()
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

    def _check_added(self, param: Tensor, name: str | int) -> None:
        checks.check_not_fsdp1(param)

    def _prepare_step(self, step: GroupStep) -> Sequence[Command]:
        """Check some parameters of a group, create their state, and return the commands that step them."""
        return prepare_step(self, step)

    def _batch_size(self, param: Tensor) -> int:
        """How many parameters like this one are better stepped together."""
        return 1

    def _clips_in_backward(self) -> bool:
        return self._backward_stepper is not None and self._backward_stepper._limit() is not None

    def _can_skip(self) -> bool:
        """Whether the kernel can skip the next step by a flag that the host never reads."""
        return self._fused_step.can_skip

    def _is_declared_fused(self) -> bool:
        """As in `torch.optim`, that lets a GradScaler call `step` even for a step that is skipped."""
        return all(group.get("fused") or group.get("capturable") for group in self.param_groups)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a GradScaler leaves unscaling to the kernel. Only fp16 needs that, and Lightning then cannot clip."""
        if not self._is_declared_fused() or all(param.dtype != torch.float16 for param in parameters_of(self)):
            return False
        devices = {param.device for param in parameters_of(self)}
        return len(devices) == 1 and devices.pop().type != "cpu" and self._can_skip()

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
            for position, param in enumerate(param_group["params"]):
                self._check_added(
                    param, param_group["param_names"][position] if "param_names" in param_group else position
                )
        except (ValueError, RuntimeError):
            self.param_groups.pop()
            raise
        self._state_bits[len(self.param_groups) - 1] = state_bits
        self._known_groups[id(param_group)] = param_group, state_bits

    @disable_dynamo  # the step is one fused kernel already
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Perform one optimization step. An error or an interrupt leaves it either complete or not begun.

        Args:
            closure: Reevaluates the model and returns the loss.

        Returns:
            What `closure` returned, or None.
        """
        if "capturable" in self.defaults:  # the others can always be captured
            check_graph_capture(self)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._backward_stepper is None:
            self._step_subset(None)
        else:
            self._backward_stepper._end_iteration(self)
        return loss

    @torch.no_grad()
    def _step_subset(self, subset: Sequence[int] | None, scalings: Mapping[int, GradScaling] | None = None) -> None:
        """Step the parameters with these ascending indices, or all. Each gets the bits that a full step gives it."""
        self._run_write_hooks()
        commands: list[Command] = []
        first_index = 0
        for number, group in enumerate(self.param_groups):
            indices = range(first_index, first_index + len(group["params"]))
            chosen = indices if subset is None else [index for index in subset if index in indices]
            if subset is None or chosen:
                commands += self._prepare_step(self._group_step(number, first_index, chosen, scalings))
            first_index = indices.stop
        run_whole(commands)

    def _group_step(
        self, number: int, first_index: int, chosen: Sequence[int], scalings: Mapping[int, GradScaling] | None
    ) -> GroupStep:
        group = self.param_groups[number]
        spec = self._state_spec(number)
        lr = group["lr"]
        lr = lr.detach() if isinstance(lr, Tensor) else torch.tensor(lr, dtype=torch.float64, device="cpu")
        rounds = bool(group.get("bf16_stochastic_round", self._stochastic_round))
        options = self._kernel_options(group, lr=lr, stochastic_round=rounds, block_size=spec.block_size)
        if hasattr(self, "found_inf"):  # set for the length of a GradScaler's step
            options = options._replace(grad_scale=getattr(self, "grad_scale", None), found_inf=self.found_inf)
        params = group["params"]
        with_grads = [index for index in chosen if params[index - first_index].grad is not None]
        return GroupStep(group, first_index, with_grads, spec, options, scalings)

    def _register_write_hook(self, hook: Callable[[], None]) -> RemovableHandle:
        """Call `hook` before parameters are written, which `step_in_backward` does outside of `step` and its hooks."""
        handle = RemovableHandle(self._write_hooks)
        self._write_hooks[handle.id] = hook
        return handle

    def _run_write_hooks(self) -> None:
        for hook in list(self._write_hooks.values()):
            hook()

    def _state_spec(self, number: int) -> StateSpec:
        group = self.param_groups[number]
        checks.check_state_options(group)  # they may have been edited or loaded since the group was added
        master_bits = group.get("master_weight_bits", self._master_weight_bits)
        # Only the device knows whether the kernel has skipped a step.
        may_skip = self._backward_stepper is not None or self._has_met_scaler or group.get("fused")
        return StateSpec(
            slots=tuple(slot for slot in self._slots if slot.enabled_by is None or group[slot.enabled_by]),
            state_bits=group.get("state_bits", self._state_bits_of(number)),
            block_size=group.get("block_size", self._block_size),
            master_weight_bits=master_bits and int(master_bits),
            counts_on_device=bool(group.get("capturable") or may_skip) or "capturable" not in self.defaults,
            needs_step=self._fused_step.needs_steps,
        )

    def _state_bits_of(self, number: int) -> int:
        """They follow a group that moves, since DeepSpeed steps each alone. A replacement gets its position's."""
        known = self._known_groups.get(id(self.param_groups[number]))
        return known[1] if known else self._state_bits.get(number, 8)

    def _state_bits_by_position(self) -> dict[int, int]:
        return {number: self._state_bits_of(number) for number in range(len(self.param_groups))}

    def _initial_state_spec(self, number: int, param: Tensor) -> StateSpec:
        """The part of a parameter's state that may be created ahead of the first step."""
        return self._state_spec(number)

    @torch.no_grad()
    def _initialize_state(self) -> None:
        """Create the state of every trainable parameter now, without a step."""
        clips = self._clips_in_backward()
        for number, group in enumerate(self.param_groups):
            for position, param in enumerate(group["params"]):
                if param.requires_grad:
                    checks.check_parameter(param, position)
                    self._initial_state_spec(number, param).conform(self.state[param], param)
                    if clips:
                        ensure_share(self.state[param], param)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Check a state dict, and then copy it into this optimizer's own format and memory.

        Args:
            state_dict: From this class, its `torch.optim` counterpart, or torchao's or bitsandbytes' 8-bit one.
        """
        own_state = self.state
        checked = []
        shares: dict[Tensor, Any] = {}
        self._state_bits = self._state_bits_by_position()  # loading replaces the groups

        # The stock method would cast state to each parameter's dtype, and share memory with `state_dict`. So it is
        # given the groups alone, between two hooks.
        def check(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            options = [*self.defaults, *checks.GROUP_OPTIONS]
            needs_step = self._fused_step.needs_steps
            state_dict, saved_shares = split_shares(state_dict)
            checked.append(loading.check(state_dict, self.param_groups, options, self._slots, needs_step))
            keys = (key for group in state_dict["param_groups"] for key in group["params"])
            params = dict(zip(keys, parameters_of(self), strict=True))
            shares.update({param: saved_shares[key] for key, param in params.items() if key in saved_shares})
            return {"state": checked[0].others, "param_groups": checked[0].groups}

        @torch.no_grad()
        def fill(_: Optimizer) -> None:
            for number, group in enumerate(self.param_groups):
                for param in group["params"]:
                    if saved := checked[0].states.get(param):
                        has_stepped = self._slots[0].key in saved
                        spec = self._state_spec(number) if has_stepped else self._initial_state_spec(number, param)
                        self.state[param] = loading.fill(own_state.get(param, {}), saved, param, spec, self._slots)
                    own = own_state.get(param, {})
                    if param in shares or (saved and SHARE in own):
                        self.state[param][SHARE] = ensure_share(own, param)
                        store(self.state[param][SHARE], shares.get(param, 0))

        with self.register_load_state_dict_pre_hook(check), self.register_load_state_dict_post_hook(fill, prepend=True):
            super().load_state_dict(state_dict)

    def float_state_dict(self) -> dict[str, Any]:
        """Return a copy of the state dict with fp32 state and no master weights, which `torch.optim` can load."""
        state_dict = self.state_dict()
        state = float_state(state_dict["state"])
        return state_dict | {"state": state, "param_groups": copy.deepcopy(state_dict["param_groups"])}

    def __getstate__(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("_block_size", "_stochastic_round", "_master_weight_bits")}
        return super().__getstate__() | options | {"_state_bits": self._state_bits_by_position()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_plans": {}})
        groups = enumerate(self.param_groups)
        self._known_groups = {id(group): (group, self._state_bits.get(number, 8)) for number, group in groups}
        vars(self).setdefault("_write_hooks", OrderedDict())


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside wrappers that keep it as `optimizer`: Accelerate's, Lightning's and DeepSpeed's."""
    inner = getattr(optimizer, "optimizer", None)
    return optimizer if inner is None or inner is optimizer else unwrap_optimizer(inner)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@torch.no_grad()
def float_state(states: dict[Any, Any]) -> dict[Any, Any]:
    """Copy the `"state"` of a state dict, with fp32 moments and without the entries that only qtensor reads."""
    own_keys = {*CORRECTIONS, SHARE}
    return {
        name: {key: _float_copy(key, value) for key, value in state.items() if key not in own_keys}
        for name, state in states.items()
    }


def _float_copy(key: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    shard = as_dense(local(value))
    # Unless it is fused, torch.optim leaves a count where it finds it, and would wait for the device to read each.
    return wrap_like(shard.to("cpu" if key == "step" and not shard.is_meta else shard.device, copy=True), value)
