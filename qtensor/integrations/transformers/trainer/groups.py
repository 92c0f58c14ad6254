"""Splitting the parameter groups that a `Trainer` builds, so that some parameters get options of their own."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ....checkpoint.buffer.model_parts import canonical_name

Override = tuple[Collection[Tensor], dict[str, Any]]  # some parameters, and their options


def matching_parameters(model: nn.Module, patterns: Sequence[str]) -> set[Tensor]:
    """Return the parameters whose name, or one of whose modules' names, matches a glob. Each glob must match."""
    found: set[Tensor] = set()
    for glob in patterns:
        named = {canonical_name(model, name): param for name, param in model.named_parameters(remove_duplicate=False)}
        matches = [param for name, param in named.items() if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")]
        if not matches:
            raise ValueError(
                f"fp32_state={glob!r} matches no parameter. A pattern must match a whole name such as "
                f"{next(iter(named))!r}, or a module's: try '*{glob.strip('*')}*'."
            )
        found.update(matches)
    return found


def with_overrides(optimizer_class: type, overrides: Sequence[Override]) -> Any:
    """Return a class whose call builds `optimizer_class` on split groups. Trainer gives its groups only to a class."""

    def build(_: type, params: Iterable[Any], **options: Any) -> Any:
        groups = list(params)
        groups = groups if groups and isinstance(groups[0], dict) else [{"params": groups}]
        for chosen, own_options in overrides:
            groups = [part for group in groups for part in _split(group, chosen, own_options)]
        return optimizer_class(groups, **options)

    return type(optimizer_class.__name__, (optimizer_class,), {"__new__": build})


def _split(group: dict[str, Any], chosen: Collection[Tensor], options: dict[str, Any]) -> list[dict[str, Any]]:
    entries = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
    inside: list[Any] = []
    outside: list[Any] = []
    for entry in entries:
        param = entry[1] if isinstance(entry, tuple) else entry  # it may come with its name
        (inside if param in chosen else outside).append(entry)
    parts = group | {"params": outside}, group | options | {"params": inside}
    return [part for part in parts if part["params"]]
