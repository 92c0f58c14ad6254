"""`load_state_dict(assign=True)` in linear time. PyTorch's scans all of a module's keys for each of its children."""

from collections import defaultdict
from typing import Any

from torch import nn

from .._compat import STATE_DICT_METADATA, IncompatibleKeys, load_own_state, load_post_hooks, own_modules


def assign_state(model: nn.Module, state: dict[str, Any]) -> None:
    """Assign a state dict strictly, through the same hooks and overrides as `load_state_dict`."""
    if getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        model.load_state_dict(state, assign=True)
        return
    metadata, keys = getattr(state, STATE_DICT_METADATA, None) or {}, IncompatibleKeys([], [])
    errors = _assign(model, state, "", metadata, keys)
    errors += [f"{key} is missing." for key in keys.missing_keys]
    errors += [f"{key} is unexpected." for key in keys.unexpected_keys]
    if errors:
        raise RuntimeError(f"Error(s) in loading state_dict for {type(model).__name__}: {' '.join(errors)}")


def _assign(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], keys: Any) -> list[str]:
    errors = load_own_state(module, state, prefix, metadata.get(prefix[:-1], {}), keys)
    by_child: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in state.items():  # only now, since the module's hooks may rename keys
        if key.startswith(prefix):
            by_child[key.removeprefix(prefix).partition(".")[0]][key] = value
    for name, child in own_modules(module).items():
        if child is not None:
            errors += _assign(child, by_child[name], f"{prefix}{name}.", metadata, keys)
    for hook in load_post_hooks(module).values():
        hook(module, keys)
    return errors
