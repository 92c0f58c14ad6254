"""Plugging into transformers once both are imported, in either order."""

import contextlib
import functools
import importlib
import sys
from types import ModuleType
from typing import Any

import wrapt


@wrapt.when_imported("transformers.modeling_utils")
def _register(_: ModuleType) -> None:
    with contextlib.suppress(ImportError):  # an unsupported transformers must still be importable
        importlib.import_module(f"{__package__}.quantizer")
        importlib.import_module(f"{__package__}.saving")


def _moved_class(module: str, name: str) -> Any:
    if not name.startswith("QTensor"):  # tools that scan sys.modules must not import transformers
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


# Stored pickles of whole models name the config and the quantizer under these paths.
for _module in ("config", "quantizer"):
    _alias = ModuleType(f"qtensor.formats.pretrained.{_module}")
    vars(_alias)["__getattr__"] = functools.partial(_moved_class, _module)
    sys.modules[_alias.__name__] = _alias
