"""The one function that pickles of quantized tensors name. Its path and arguments are a stored format."""

from typing import Any

import torch

KINDS: dict[str, Any] = {}  # each subclass of QuantizedTensor, by its name in stored files


def rebuild(kind: str, version: int, fields: dict[str, Any]) -> torch.Tensor:
    """Return the tensor that was stored as `fields`, in any version of its kind up to the current one."""
    cls = KINDS.get(kind)
    if cls is None or version not in range(1, cls._format_version + 1):
        known = " and ".join(f"{name} up to version {each._format_version}" for name, each in KINDS.items())
        raise ValueError(
            f"This file holds a tensor of kind {kind!r} in format version {version!r}, but this qtensor reads "
            f"{known}. Upgrade qtensor."
        )
    try:
        for old_version in range(version, cls._format_version):
            fields = cls._upgrades.get(old_version, dict)(fields)
        tensor = cls._from_stored_fields(fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"This file holds a damaged {kind}: {error} Load an earlier copy of it.") from error
    tensor._finish_unpickling()
    return tensor


def check_tensor(name: str, tensor: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(tensor, torch.Tensor) or (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" if torch.is_tensor(tensor) else repr(tensor)
        raise ValueError(f"{name} must be {dtype} {list(shape)} on {device}, but is {found}.")


torch.serialization.add_safe_globals([rebuild])
