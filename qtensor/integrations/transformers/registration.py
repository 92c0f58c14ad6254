"""Registering the quantizer with transformers once both are imported, in either order."""

import contextlib
import importlib
from types import ModuleType

import wrapt


@wrapt.when_imported("transformers.modeling_utils")
def _register(_: ModuleType) -> None:
    with contextlib.suppress(ImportError):  # transformers 4 lacks the interface, and must still be importable
        importlib.import_module(f"{__package__}.quantizer")
