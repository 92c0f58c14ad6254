"""The one function that pickles of quantized tensors name. Its path and arguments are a stored format."""

from typing import Any

import torch

VERSION = 1

KINDS: dict[str, Any] = {}  # each subclass, by its name in stored files


def rebuild(kind: str, version: int, fields: dict[str, Any]) -> torch.Tensor:
    if version != VERSION or kind not in KINDS:
        raise ValueError(
            f"This file holds a tensor of kind {kind!r} in format version {version!r}, but this qtensor reads "
            f"{' and '.join(KINDS)} up to version {VERSION}. Upgrade qtensor."
        )
    try:
        return KINDS[kind]._from_stored_fields(fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"This file holds a damaged {kind}: {error} Load an earlier copy of it.") from error


def check_tensor(name: str, tensor: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(tensor, torch.Tensor) or (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" if torch.is_tensor(tensor) else repr(tensor)
        raise ValueError(f"{name} must be {dtype} {list(shape)} on {device}, but is {found}.")


torch.serialization.add_safe_globals([rebuild])
