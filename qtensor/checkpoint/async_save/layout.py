"""Arranging the model, the optimizers and `extra` under a checkpoint's top-level keys."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from torch.distributed.checkpoint.stateful import Stateful

Layout = Literal["default", "torchtitan"]

MODEL_PREFIX: dict[Layout, str] = {"default": "model.", "torchtitan": ""}
OPTIMIZER_KEY: dict[Layout, str] = {"default": "optim", "torchtitan": "optimizer"}
EXTRA_PATH: dict[Layout, tuple[str, ...]] = {"default": ("extra",), "torchtitan": ()}

_SIMPLE_TYPES = {type(None), bool, int, float, str}


def check_layout(layout: Layout) -> None:
    if layout not in get_args(Layout):
        raise ValueError(f"layout={layout!r} is not a checkpoint layout. Use one of {get_args(Layout)}.")


def arrange(state: dict[str, Any], extra: Any, layout: Layout) -> dict[str, Any]:
    """Join "model" and "optim" in `state` with `extra`. The worker flattens the parameter groups later."""
    if layout == "default":
        return state | ({} if extra is None else {"extra": extra})
    extra = {} if extra is None else extra
    if not isinstance(extra, Mapping):
        raise TypeError(
            f"extra is a {type(extra).__name__}, but layout='torchtitan' saves its entries as top-level keys. "
            "Pass a dict, such as {'train_state': trainer}."
        )
    arranged = dict(state["model"])
    for key, value in extra.items():
        if key in ("model", "optimizer") or str(key) in arranged:
            raise ValueError(
                f"extra has the key {key!r}, which layout='torchtitan' uses for the fused model or optimizers. "
                "Leave it out, since they are saved already, or rename it."
            )
        arranged[str(key)] = value
    if "optim" in state:
        if "optimizer" in arranged:
            raise ValueError("The model has a tensor named 'optimizer', as torchtitan names the optimizers. Rename it.")
        # torchtitan leaves the names out: each parameter would repeat its group's, and they change with the split.
        groups = [{k: v for k, v in group.items() if k != "param_names"} for group in state["optim"]["param_groups"]]
        arranged["optimizer"] = state["optim"] | {"param_groups": groups}
    return arranged


def expand_extra(extra: Any, layout: Layout) -> Any:
    """Replace the `Stateful` objects in `extra` with their state dicts."""
    if layout == "torchtitan" and isinstance(extra, Mapping):
        # dcp.load asks a top-level Stateful for its state dict, even one that is also a dict or a list.
        return {
            key: (_state_dict if is_stateful(value) else expand_stateful)(value, f"extra.{key}")
            for key, value in extra.items()
        }
    return expand_stateful(extra, "extra")


def expand_stateful(value: Any, name: str) -> Any:
    """Replace each `Stateful` in nested dicts, lists and tuples with its state dict. `value` is not modified."""
    if is_simple(value):
        return value
    if isinstance(value, Mapping | list | tuple):
        items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
        expanded = {key: expand_stateful(item, f"{name}.{key}") for key, item in items}
        if all(expanded[key] is item for key, item in items):
            return value
        if isinstance(value, Mapping):
            return expanded
        return list(expanded.values()) if isinstance(value, list) else tuple(expanded.values())
    return _state_dict(value, name) if is_stateful(value) else value


def is_stateful(value: Any) -> bool:
    return isinstance(value, Stateful) and not isinstance(value, type)


def _state_dict(value: Stateful, name: str) -> Any:
    try:
        return value.state_dict()
    except Exception as error:
        error.add_note(f"This happened in the state_dict() of {name}, so nothing is saved.")
        raise


def is_simple(value: Any) -> bool:
    """Whether `value` is a Python scalar or string, or a flat list or tuple of them."""
    if type(value) in (list, tuple):
        return _SIMPLE_TYPES.issuperset(map(type, value))
    return type(value) in _SIMPLE_TYPES
