"""`load_state_dict(assign=True)` in linear time. PyTorch's scans all of a module's keys for each of its children."""

from collections import defaultdict
from typing import Any

from torch import nn

from .._compat import own_modules, private

STATE_DICT_METADATA = "_metadata"  # the attribute of a state dict that holds each module's version

_IncompatibleKeys = private("torch.nn.modules.module:_IncompatibleKeys")


def assign_state(model: nn.Module, state: dict[str, Any]) -> None:
    """Assign a state dict strictly, through the same hooks and overrides as `load_state_dict`."""
    if getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        model.load_state_dict(state, assign=True)
        return
    metadata = getattr(state, STATE_DICT_METADATA, None) or {}
    keys = _IncompatibleKeys([], [])
    errors = _assign(model, state, "", metadata, keys)
    errors += [f"{key} is missing." for key in keys.missing_keys]
    errors += [f"{key} is unexpected." for key in keys.unexpected_keys]
    if errors:
        raise RuntimeError(f"Error(s) in loading state_dict for {type(model).__name__}: {' '.join(errors)}")


def _assign(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], keys: Any) -> list[str]:
    errors: list[str] = []
    options = metadata.get(prefix[:-1], {}) | {"assign_to_params_buffers": True}
    module._load_from_state_dict(state, prefix, options, True, keys.missing_keys, keys.unexpected_keys, errors)
    by_child: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in state.items():  # only now, since the module's hooks may rename keys
        if key.startswith(prefix):
            by_child[key.removeprefix(prefix).partition(".")[0]][key] = value
    for name, child in own_modules(module).items():
        if child is not None:
            errors += _assign(child, by_child[name], f"{prefix}{name}.", metadata, keys)
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, keys)
    return errors
