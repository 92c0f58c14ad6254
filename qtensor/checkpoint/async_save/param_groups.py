"""Naming the parameter groups of ranks that hold different parameters, as pipeline stages do.

`get_state_dict` numbers each rank's groups from 0, so the stages' groups have the same keys.
"""

import warnings
from collections import Counter, defaultdict
from typing import Any

from ...distributed.ranks import gather_results
from ...io.checksums import json_checksum
from ..buffer.tensor_metadata import StateKey, fqn
from .conflicts import fingerprint

_GROUPS = ("optim", "param_groups")


def separate_stages(values: dict[str, Any], keys: dict[str, StateKey]) -> dict[str, str | None]:
    """Give the stages' groups keys that do not collide. This is a collective.

    Each option is also stored under each parameter's name, as `flatten_optimizer_state_dict` does. A numbered key stays
    only if it is right for every rank. `params` lists all ranks' parameters, of which `set_state_dict` picks its own.

    Args:
        values: The values to write, by name. The lists of parameters are replaced.
        keys: The path of each name. The new names are added.

    Returns:
        For each new name, the name whose value it repeats. For each name that must not be written, None.
    """
    options = {name: key for name, key in keys.items() if key[:2] == _GROUPS and name in values}
    own = {name: values[name] for name, key in options.items() if key[3:] == ("params",)}
    if len(set(gather_results(json_checksum(own)))) == 1:
        return {}

    changes: dict[str, str | None] = {}
    for name in options.keys() - own.keys():
        index, *option = options[name][2:]
        for param in own[fqn((*_GROUPS, index, "params"))]:
            key = "optim", f"param_groups.{param}.{option[0]}", *option[1:]
            keys[fqn(key)], changes[fqn(key)] = key, name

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
    return dict(sorted(changes.items())) | dict.fromkeys(ambiguous & options.keys())
