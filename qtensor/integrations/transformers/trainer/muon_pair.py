"""Muon and AdamW as one optimizer, which is all that a `Trainer` takes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ....kernels.commands import Command
from ....optim.adam import AdamW8bit
from ....optim.base import Optimizer8bit
from ....optim.muon import Muon8bit
from ....optim.state import StateSpec
from ....optim.stepping import GroupStep

USE_MUON = "use_muon"

_ADAMW_OPTIONS = ("betas", "eps", "amsgrad", "maximize", "decoupled_weight_decay")


class MuonWithAdamW(Optimizer8bit):
    """Steps the groups with `"use_muon": True` as `Muon8bit` does, and the others as `AdamW8bit` does.

    `betas` and `eps` are AdamW's, and `options` are Muon's. Its updates have AdamW's size by default, so that one
    learning rate and one weight decay serve both.
    """

    # What load_state_dict accepts: a count, with either kind of moments.
    _slots = tuple(slot._replace(enabled_by=USE_MUON) for slot in (*Muon8bit._slots, *AdamW8bit._slots))
    _fused_step = AdamW8bit._fused_step

    def __init__(
        self, params: ParamsT, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, **options: Any
    ) -> None:
        options.setdefault("adjust_lr_fn", "match_rms_adamw")
        muon = Muon8bit([{"params": []}], **options)
        adamw = AdamW8bit([{"params": []}], betas=betas, eps=eps)
        defaults = muon.defaults | {name: adamw.defaults[name] for name in _ADAMW_OPTIONS}
        defaults |= {USE_MUON: False, "muon_eps": muon.defaults["eps"]}
        super().__init__(params, defaults, muon._block_size, muon._stochastic_round, muon._master_weight_bits)

    def _check_options(self, group: dict[str, Any]) -> None:
        self._as_member(group)._check_options(group)

    def _kernel_options(self, group: dict[str, Any], **common: Any) -> Any:
        return self._as_member(group)._kernel_options(group, **common)

    def _state_spec(self, number: int) -> StateSpec:
        return self._as_member(self.param_groups[number])._state_spec(number)._replace(needs_step=True)

    def _prepare_step(self, step: GroupStep) -> Sequence[Command]:
        if step.group[USE_MUON]:
            step = step._replace(group=step.group | {"eps": step.group["muon_eps"]})
        return self._as_member(step.group)._prepare_step(step)

    def _batch_size(self, param: Tensor) -> int:
        is_muon = Muon8bit._slots[0].key in self.state.get(param, ())
        return self._as_member({USE_MUON: is_muon})._batch_size(param)

    def _as_member(self, group: dict[str, Any]) -> Optimizer8bit:
        """Return an optimizer of the group's class that shares this one's groups, state and launch plans."""
        member: Optimizer8bit = object.__new__(Muon8bit if group[USE_MUON] else AdamW8bit)
        vars(member).update(vars(self))
        return member
