"""Int8 weights under `safetensors.torch.save_model` and `load_model`, which take only plain tensors."""

from collections.abc import Callable
from typing import Any

from ..models.packed_state import packed_weights
from .wrapping import wraps


@wraps("safetensors.torch:_remove_duplicate_names")
def _remove_duplicate_names(remove: Callable, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Both functions first pass the model's state dict here. `save_model` then writes it, so it is packed in place."""
    state_dict.update(packed_weights(state_dict))
    return remove(state_dict, *args, **kwargs)
