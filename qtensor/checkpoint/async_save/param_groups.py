"""Saving the parameter groups' options under the parameters' names, as `flatten_optimizer_state_dict` does.

`get_state_dict` numbers the groups of each rank and each model part from 0, so pipeline stages' have the same keys.
"""

import warnings
from collections import Counter, defaultdict
from typing import Any

from ...distributed.ranks import gather_results
from ...io.checksums import json_checksum
from ..buffer.tensor_metadata import StateKey, fqn
from .conflicts import fingerprint


def name_groups(values: dict[str, Any], keys: dict[str, StateKey], root: str, flatten: bool) -> dict[str, str | None]:
    """Give the parameter groups keys that do not collide. This is a collective.

    Args:
        values: The values to write, by name. The lists of parameters may be replaced.
        keys: The path of each name. The new names are added.
        root: The top-level key of the optimizers' state dict.
        flatten: Whether to drop all numbered keys. Otherwise the names are added only if the ranks' groups differ.

    Returns:
        For each new name, the name whose value it repeats. For each name that must not be written, None.
    """
    groups = root, "param_groups"
    options = {name: key for name, key in keys.items() if key[:2] == groups and name in values}
    own = {name: values[name] for name, key in options.items() if key[3:] == ("params",)}
    checksums, flattens = zip(*gather_results((json_checksum(own), flatten)), strict=True)
    if len(set(checksums)) == 1 and not any(flattens):
        return {}

    copies: dict[str, str | None] = {}
    for name in options.keys() - own.keys():
        index, *option = options[name][2:]
        for param in own[fqn((*groups, index, "params"))]:
            key = root, f"param_groups.{param}.{option[0]}", *option[1:]
            keys[fqn(key)], copies[fqn(key)] = key, name

    if any(flattens):
        # The names stay the same. The paths give the nesting when a folder is converted to one file.
        keys |= {name: (root, fqn(key[1:])) for name, key in keys.items() if key[:2] == (root, "state")}
        dropped = set(options)
    else:
        dropped = _merge_numbered(values, options, own)
    return dict(sorted(copies.items())) | dict.fromkeys(dropped)


def _merge_numbered(values: dict[str, Any], options: dict[str, StateKey], own: dict[str, list[str]]) -> set[str]:
    """Return the numbered keys that are not right for every rank. This is a collective.

    `params` then lists all ranks' parameters, of which `set_state_dict` picks its own.
    """
    params: dict[str, dict[str, None]] = defaultdict(dict)
    variants = defaultdict(set)
    for lists, fingerprints in gather_results((own, {name: fingerprint(values[name]) for name in options})):
        for name, names in lists.items():
            params[name] |= dict.fromkeys(names)
        for name in fingerprints.keys() - lists.keys():
            variants[name].add(fingerprints[name])
    group_counts = Counter(param for names in params.values() for param in names)
    ambiguous = {name for name, seen in variants.items() if len(seen) > 1}
    ambiguous |= {name for name, names in params.items() if any(group_counts[param] > 1 for param in names)}
    values |= {name: list(params[name]) for name in own}
    if ambiguous:
        warnings.warn(
            f"The ranks hold different parameters and differ in {min(ambiguous)}, so that is saved under each "
            "parameter's name only. To resume, pass options=StateDictOptions(flatten_optimizer_state_dict=True) to "
            "get_state_dict and set_state_dict.",
            stacklevel=2,
        )
    return ambiguous & options.keys()
