"""From a model's names to a file's, and back."""

import re
import sys
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...models.diffusion import is_diffusers_model
from .families import FAMILIES, PREFIX, Names, unet_names

_FLUX_WIDTH = 3072  # ComfyUI and diffusers assume it of a file with Flux.1's original names
_UNET = "UNet2DConditionModel"
_FLUX_NORM = re.compile(r"(\.norm\.(?:query|key)_norm)\.weight$")  # ComfyUI also takes this for `.scale`


class StoredTensor(NamedTuple):
    """The model's tensors that one of the file's is made of, by rows."""

    keys: tuple[str, ...]
    swaps_halves: bool = False  # diffusers has a norm's scale before its shift, and the original releases after it


def comfy_names(model: Any) -> Names | None:
    """The table of a model's family, or None if it has none. Only diffusers' names differ from ComfyUI's."""
    if not is_diffusers_model(model):
        return {}
    family = _family(model, (*FAMILIES, _UNET))
    if family == _UNET:
        return unet_names(model)
    if family in ("FluxTransformer2DModel", "ChromaTransformer2DModel") and model.inner_dim != _FLUX_WIDTH:
        return None
    return FAMILIES.get(family)


def stored_tensors(model: nn.Module, keys: Iterable[str], names: Names) -> dict[str, StoredTensor]:
    """Arrange a model's tensors as the file has them, by their names there."""
    rules = [
        (re.compile(re.escape(part).replace(r"\#", r"(?P<index>\d+)") + r"(?P<rest>\..+|)"), stored, parts)
        for stored, parts in names.items()
        for part in parts
    ]
    modules = model.named_modules()
    swapped = {f"{name}.linear" for name, each in modules if type(each).__name__ == "AdaLayerNormContinuous"}

    def place(key: str) -> tuple[str, StoredTensor]:
        for pattern, stored, parts in rules:
            match = pattern.fullmatch(key)
            if match:
                index = match.groupdict().get("index", "")
                name, *sources = (each.replace("#", index) + match["rest"] for each in (stored, *parts))
                return name, StoredTensor(tuple(sources), key.rpartition(".")[0] in swapped)
        return key, StoredTensor((key,))

    return dict(map(place, keys))


def denoiser_keys(keys: Iterable[str]) -> dict[str, str]:
    """The keys of a file's denoiser, by their names without a prefix. With no prefix, that is all of them."""
    keys = list(keys)
    return {key.removeprefix(PREFIX): key for key in [key for key in keys if key.startswith(PREFIX)] or keys}


def to_model_names(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and split a file's tensors as `from_single_file` does, which knows far more families than are written."""
    loaders = sys.modules.get("diffusers.loaders.single_file_model")
    converters = loaders.SINGLE_FILE_LOADABLE_CLASSES if loaders and is_diffusers_model(model) else {}
    family = _family(model, converters)
    if not family or model.state_dict().keys() <= state.keys():
        return state
    prefix = PREFIX if family == _UNET else ""  # the one converter that requires it
    original = {prefix + _FLUX_NORM.sub(r"\1.scale", key): state.pop(key) for key in list(state)}
    return converters[family]["checkpoint_mapping_fn"](checkpoint=original, config=dict(model.config))


def _family(model: nn.Module, known: Container[str]) -> str:
    """The name of the model's class, or of its nearest base, that is known. Empty if none is."""
    return next((kind.__name__ for kind in type(model).__mro__ if kind.__name__ in known), "")
