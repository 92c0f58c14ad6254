"""An 8-bit optimizer for `Trainer`, configured by its `TrainingArguments`."""

import ast
import copy
import functools
import inspect
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.training_args import OptimizerNames

from ....optim.adam import AdamW8bit
from ....optim.base import Optimizer8bit, unwrap_optimizer
from ....optim.muon import Muon8bit
from .groups import Override, matching_parameters, with_overrides
from .muon_pair import USE_MUON, MuonWithAdamW

_SET_BY_ARGUMENTS = {
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
}
_GROUP_KEYS = ("params", "model", "optimizer_dict")  # under which create_optimizer takes a subclass's groups
_WORDS = {"true": True, "false": False, "none": None}


def set_trainer_optimizer(
    trainer: Trainer,
    optimizer_class: type[Optimizer8bit] = AdamW8bit,
    *,
    fp32_state: str | Sequence[str] = (),
    **options: Any,
) -> None:
    """Make a Hugging Face `Trainer` use an 8-bit optimizer in place of the one that `optim` names.

    The trainer, or its subclass, still builds the parameter groups and the scheduler. The learning rate, betas, eps,
    weight decay and `optim_args` are read from its `TrainingArguments` whenever it makes an optimizer.

    Args:
        trainer: A `transformers.Trainer`, or an instance of a subclass, that has no optimizer yet.
        optimizer_class: `AdamW8bit`, `Adam8bit`, `Lion8bit`, `SGD8bit` or `Muon8bit`. Muon takes the hidden matrices,
            with `adjust_lr_fn="match_rms_adamw"` by default, and `AdamW8bit` takes the other parameters.
        fp32_state: Names or globs of the parameters, or of the modules, whose state stays fp32, such as
            `["*embed_tokens", "lm_head"]`.
        **options: The optimizer's other arguments, such as `master_weight_bits` or `momentum`.
    """
    check_trainer(trainer)
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer8bit)):
        raise TypeError(f"{optimizer_class!r} is not one of qtensor's optimizer classes. Pass AdamW8bit, for example.")
    if issubclass(optimizer_class, Muon8bit) and optimizer_class is not Muon8bit:
        raise TypeError(f"{optimizer_class.__name__} is a subclass, which cannot be paired with AdamW. Pass Muon8bit.")
    if trainer.optimizer_cls_and_kwargs is not None or (trainer.optimizer is not None and trainer.model_init is None):
        raise ValueError(
            "This trainer has an optimizer already, from optimizers=, optimizer_cls_and_kwargs= or an earlier train(). "
            "Leave those arguments out, and call set_trainer_optimizer before train()."
        )
    built = MuonWithAdamW if optimizer_class is Muon8bit else optimizer_class
    patterns = [fp32_state] if isinstance(fp32_state, str) else list(fp32_state)
    matching_parameters(trainer.model, patterns)  # bad values fail on these two lines
    built([torch.zeros(1, requires_grad=True)], **_options(built, options, trainer.args, _standard(trainer.args)))
    # Not optimizer_cls_and_kwargs, which would miss later changes to the arguments, as in a hyperparameter search.
    trainer.get_optimizer_cls_and_kwargs = functools.partial(_class_and_options, trainer, built, patterns, options)
    trainer.remove_callback(OptimizerCheck)
    trainer.add_callback(OptimizerCheck(built))


def check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"Expected a transformers.Trainer, not a {type(trainer).__name__}. Make the trainer first.")


class OptimizerCheck(TrainerCallback):
    """Stops a trainer that has built another optimizer than the chosen one."""

    def __init__(self, expected: type[Optimizer8bit]) -> None:
        self._expected = expected

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        optimizer = unwrap_optimizer(optimizer)
        if not isinstance(optimizer, self._expected):
            raise RuntimeError(
                f"The trainer made {type(optimizer).__name__}, not {self._expected.__name__}. Have its "
                "create_optimizer call self.get_optimizer_cls_and_kwargs, and name no optimizer in a DeepSpeed config."
            )


def _class_and_options(
    trainer: Trainer,
    optimizer_class: type[Optimizer8bit],
    fp32_state: list[str],
    options: dict[str, Any],
    args: TrainingArguments,
    *others: Any,
    **named: Any,
) -> tuple[type[Optimizer8bit], dict[str, Any]]:
    """Ask the trainer's own class for AdamW, and keep the groups and the values that a subclass gives it."""
    as_adamw = copy.copy(args)
    as_adamw.optim = OptimizerNames.ADAMW_TORCH
    as_adamw.optim_args = None
    own_method = inspect.getattr_static(type(trainer), "get_optimizer_cls_and_kwargs").__get__(trainer)
    _, given = own_method(as_adamw, *others, **named)
    groups = {key: given.pop(key) for key in _GROUP_KEYS if key in given}
    options = _options(optimizer_class, options, args, given) | groups

    overrides: list[Override] = []
    if optimizer_class is MuonWithAdamW:
        overrides.append(({param for _, param in Muon8bit.split_parameters(trainer.model)[0]}, {USE_MUON: True}))
    if fp32_state:
        overrides.append((matching_parameters(trainer.model, fp32_state), {"state_bits": 32}))
    return with_overrides(optimizer_class, overrides) if overrides else optimizer_class, options


def _standard(args: TrainingArguments) -> dict[str, Any]:
    return {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}


def _options(
    optimizer_class: type[Optimizer8bit], options: dict[str, Any], args: TrainingArguments, given: dict[str, Any]
) -> dict[str, Any]:
    """Join the call's options, those in `optim_args`, and those that the trainer has `given` for AdamW."""
    parsed = _parse_optim_args(args.optim_args)
    if twice := parsed.keys() & options.keys():
        raise ValueError(f"{min(twice)} is both in optim_args and an option of set_trainer_optimizer. Give it once.")
    options = parsed | options
    if owned := options.keys() & _SET_BY_ARGUMENTS.keys():
        name = min(owned)
        raise ValueError(f"{name} comes from TrainingArguments. Set {_SET_BY_ARGUMENTS[name]} there instead.")
    accepted = _argument_names(optimizer_class)
    if unknown := (options.keys() | given.keys() - _SET_BY_ARGUMENTS.keys()) - accepted:
        raise ValueError(
            f"{optimizer_class.__name__} has no option {min(unknown)}. In optim_args and set_trainer_optimizer, "
            f"choose from {', '.join(sorted(accepted - _SET_BY_ARGUMENTS.keys()))}."
        )
    return {name: value for name, value in given.items() if name in accepted} | options


def _argument_names(optimizer_class: type) -> set[str]:
    """The constructor's keyword arguments, with those that a subclass passes on through `**kwargs`."""
    names = _argument_names(Muon8bit) if optimizer_class is MuonWithAdamW else set()
    for base in takewhile(lambda base: base is not Optimizer8bit, optimizer_class.__mro__):
        parameters = inspect.signature(base).parameters.values()
        names |= {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            break
    return names - {"params"}


def _parse_optim_args(text: str | None) -> dict[str, Any]:
    options = {}
    for item in filter(str.strip, (text or "").split(",")):
        name, _, value = (part.strip() for part in item.partition("="))
        try:
            options[name] = _WORDS[value.lower()] if value.lower() in _WORDS else ast.literal_eval(value)
        except (SyntaxError, ValueError):
            options[name] = value
        if isinstance(options[name], str):  # no option is a string, and "no" would count as true
            raise ValueError(f"optim_args has {item.strip()!r}. Write name=value, with a number, true, false or none.")
    return options
