"""The frozen parameters that a PEFT model's checkpoint needs, beside those that train."""

from collections.abc import Collection
from typing import Any

from ....checkpoint.buffer.model_parts import canonical_name

FROZEN = "frozen"  # their key in the snapshot's "extra"


def frozen_names(model: Any, loaded: Collection[str]) -> dict[str, str]:
    """Name what PEFT itself would save, such as a frozen adapter or resized embeddings, and what a resume loaded.

    Returns:
        Each parameter's name in the model, by its name in a checkpoint.
    """
    import peft

    saved = {key for name in model.peft_config for key in peft.get_peft_model_state_dict(model, adapter_name=name)}
    names = {
        canonical_name(model, name): name
        for name, param in model.named_parameters(remove_duplicate=False)
        if not param.requires_grad
    }
    return {
        key: name
        for key, name in names.items()
        if key in loaded or key in saved or name in saved or model.peft_config.keys() & key.split(".")
    }
