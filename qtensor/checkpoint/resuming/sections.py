"""Finding the model, the optimizers and the rest in a checkpoint, whatever keys the program that saved it chose."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ..buffer.tensor_metadata import StateKey, fqn
from .stored import StoredCheckpoint

_MODEL_KEYS = ("model", "model_state_dict", "model_state", "state_dict", "module", "net")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


class Sections(NamedTuple):
    """Each path is a value's place in the saved state dict."""

    model: dict[str, list[StateKey]]  # by the name in the model. Only a module's extra state has several paths.
    model_depth: int  # the index of that name in a path
    optimizers: dict[StateKey, list[StateKey]]  # by the path of each optimizer state dict
    rest: list[StateKey]


def find_sections(stored: StoredCheckpoint, names: Collection[str], extra_keys: Collection[str]) -> Sections:
    """Divide a checkpoint's values.

    Args:
        stored: The checkpoint.
        names: The keys of the whole model's state dict.
        extra_keys: Top-level keys that are known to be neither the model nor its optimizers.
    """
    taken = {"extra", *extra_keys} - {*_MODEL_KEYS, *names}
    paths = [path for path in stored.paths.values() if path[0] not in taken]
    roots = {path[:index] for path in paths for index, key in enumerate(path) if _is_under(key, "param_groups")}
    optimizers: dict[StateKey, list[StateKey]] = {root: [] for root in sorted(roots, key=fqn)}
    others: list[StateKey] = []
    for path in paths:
        root = next((root for root in optimizers if _is_optimizers(path, root)), None)
        (others if root is None else optimizers[root]).append(path)

    root = _model_root(stored, others, names)
    model = defaultdict(list)
    for path in others:
        if path[: len(root)] == root and len(path) > len(root):
            name = _unwrapped(str(path[len(root)]), names)
            if root or name in names or (len(path) == 1 and stored.shape(fqn(path)) is not None):
                model[name].append(path)
    assigned = {path for section in (model, optimizers) for paths in section.values() for path in paths}
    return Sections(
        dict(model), len(root), optimizers, [path for path in stored.paths.values() if path not in assigned]
    )


def _is_under(key: str | int, section: str) -> bool:
    """`flatten_optimizer_state_dict` joins the keys below a section to it."""
    return str(key).partition(".")[0] == section


def _is_optimizers(path: StateKey, root: StateKey) -> bool:
    if root:
        return path[: len(root)] == root
    return _is_under(path[0], "state") or _is_under(path[0], "param_groups")


def _model_root(stored: StoredCheckpoint, paths: list[StateKey], names: Collection[str]) -> StateKey:
    """Return the path of the model's state dict. An average of the weights may lie beside it, with the same keys."""
    tensors = [path for path in paths if stored.shape(fqn(path)) is not None]
    roots = {path[:-1] for path in tensors if _unwrapped(str(path[-1]), names) in names}
    roots = roots or {path[:-1] for path in tensors}
    usual = {root for root in roots if not root or root[-1] in _MODEL_KEYS}
    depth = min(map(len, usual or roots), default=0)
    found = sorted((root for root in usual or roots if len(root) == depth), key=fqn)
    if len(found) > 1:
        raise stored.mismatch(
            f"both {fqn(found[0])} and {fqn(found[1])} could be the model", "Give extra a key for the one that is not"
        )
    return found[0] if found else ("model",)


def _unwrapped(key: str, names: Collection[str]) -> str:
    """Strip what DDP, torch.compile and activation checkpointing add to the keys of a plain `state_dict()`."""
    bare = _WRAPPERS.sub("", key)
    return next((name for name in (key, bare, bare.removeprefix("module.")) if name in names), key)
