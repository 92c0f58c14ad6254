"""The structure of mixture-of-experts blocks: experts that are modules of their own, and routers."""

import re
from collections.abc import Iterable, Iterator

from torch import nn

from .experts import StackedExperts
from .module_view import is_linear

_ROUTER_NAME = re.compile(r"rout(er|ing)|(gate|gating|gating_?network)$", re.IGNORECASE)


def expert_lists(model: nn.Module) -> list[nn.Module]:
    """The containers whose children are the experts of one block."""
    found = []
    for block in model.modules():
        for name, container in block.named_children():
            experts = list(container.children()) if isinstance(container, nn.ModuleList | nn.ModuleDict) else []
            if len(experts) < 2 or not any(map(is_linear, container.modules())):
                continue
            is_named = "expert" in name.lower() or all("expert" in type(each).__name__.lower() for each in experts)
            routers = [child for own, child in block.named_children() if _is_named_router(own, child)]
            widths = [getattr(layer, "out_features", None) for router in routers for layer in router.modules()]
            if is_named or len(experts) in widths:
                found.append(container)
    return found


def router_modules(model: nn.Module, stacks: Iterable[StackedExperts]) -> set[nn.Module]:
    """Every module of the routers and gates beside these stacks, lists of experts, or any `experts`."""
    parents = {child: module for module in model.modules() for child in module.children()}
    counts = {each.module: each.count for each in stacks}
    counts |= {each: len(list(each.children())) for each in expert_lists(model)}
    routers: set[nn.Module] = set()
    for experts, count in counts.items():
        found = [] if isinstance(experts, nn.ModuleList | nn.ModuleDict) else list(_routers(experts, count, experts))
        if not found and experts in parents:
            found = list(_routers(parents[experts], count, experts))
        routers.update(found)
    for block in model.modules():  # experts that stay float, as DBRX's do, have routers too
        children = dict(block.named_children())
        if "experts" in children:
            routers.update(child for name, child in children.items() if _is_named_router(name, child))
    return {module for router in routers for module in router.modules()}


def _routers(block: nn.Module, count: int, experts: nn.Module) -> Iterator[nn.Module]:
    """A router has an output for each expert, and the gate of a shared expert has one."""
    for name, child in block.named_children():
        is_sized = isinstance(child, nn.Linear) and child.out_features in (1, count)
        if child is not experts and (is_sized or _is_named_router(name, child)):
            yield child


def _is_named_router(name: str, module: nn.Module) -> bool:
    return bool(_ROUTER_NAME.search(name) or _ROUTER_NAME.search(type(module).__name__))
