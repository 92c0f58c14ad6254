"""transformers' own mapping between a model's tensors and a checkpoint's, which renames, splits and stacks them."""

import contextlib
import copy
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

Conversion = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]

_OLD_BUFFERS = r"rotary_emb\.inv_freq$|\.position_ids$"


def to_checkpoint(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and split a meta-device model's plain tensors as its family's published checkpoints store them."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def keep_tower_prefixes(model: Any) -> None:
    """Make `to_checkpoint` name a CLIP or SigLIP tower's tensors as they are published, and as engines need them.

    transformers drops their `vision_model.`, and puts it back only for a model that it has loaded.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    def is_kept(transform: Any) -> bool:
        if not isinstance(transform, PrefixChange):
            return True
        tower = (transform.scope_prefix or "").rstrip(".").rpartition(".")[2]
        return transform.prefix_to_remove == "vision_model" and tower not in ("", "vision_model")

    model._weight_conversions = list(filter(is_kept, get_model_conversion_mapping(model, add_legacy=False))) or None


def converted_keys(model: Any) -> dict[str, str]:
    """The tensors that a checkpoint splits, joins or rearranges. Those that it joins map to the same name."""
    return {key: name for key, name, _ in _converters_by_key(model)}


def split_only_when_quantized(model: Any) -> set[str]:
    """The weights that transformers cuts from a compressed-tensors checkpoint's only if some like them are int8."""
    return {
        key
        for key, _, converter in _converters_by_key(model)
        if len(converter.target_patterns) > 1 and all(each.endswith(".weight") for each in converter.source_patterns)
    }


def _converters_by_key(model: Any) -> Iterator[tuple[str, str, Any]]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    transforms = get_model_conversion_mapping(model, add_legacy=False)
    converters = [(each, each.reverse_transform()) for each in transforms if isinstance(each, WeightConverter)]
    for key, (converter, reverse) in itertools.product(model.state_dict(), converters):
        name, pattern = reverse.rename_source_key(key)
        if pattern is not None:
            yield key, name, converter


def names_in_model(model: Any, keys: list[str]) -> dict[str, str]:
    """For each of a checkpoint's keys that the model has a place for, a tensor that it goes into."""
    own = model.state_dict(keep_vars=True)
    return {key: target for key, target, _ in _targets(model, keys) if target in own}


def _targets(model: Any, keys: list[str]) -> Iterator[tuple[str, str, str | None]]:
    """Yield each key with its name in the model, and the pattern of any converter that takes it there."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms, own = get_model_conversion_mapping(model), model.state_dict(keep_vars=True)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    for key in sorted(keys, key=dot_natural_key):  # experts are stacked in this order
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        yield (key, key, None) if target not in own and key in own else (key, target, pattern)


def from_checkpoint(model: Any, keys: list[str]) -> Iterator[tuple[list[str], str | Conversion]]:
    """Group a checkpoint's keys, each with its new name or with a function from its plain tensors to the model's.

    Keys that transformers ignores for this model, such as those of a draft head, are in no group.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    own = model.state_dict(keep_vars=True)
    converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    ignored = re.compile("|".join([_OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())]))

    def convert(target: str, patterns: dict[str, str], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(by_pattern[next(iter(patterns.values()))])
        for key, tensor in tensors.items():  # they may be those of only some experts
            converter.add_tensor(target, key, patterns[key], tensor)
        results = converter.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key, target, pattern in _targets(model, keys):
        if target not in own and ignored.search(target):
            continue
        if pattern is not None and target in own:
            groups[target][key] = pattern
        else:
            yield [key], key if pattern else target
    yield from ((list(patterns), partial(convert, target, patterns)) for target, patterns in groups.items())


def unstacks_when_quantized(experts: Any) -> bool:
    """Whether transformers turns this module into 2-D layers when it loads a compressed-tensors checkpoint."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(experts).__name__, {})
    return "compressed-tensors" in patch.get("quantization_methods", ())


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' warnings, both logged and raised."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
