"""Choosing the kernels for a device, and loading them on first use."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from torch import Tensor

from .kernels import forks, prepared, reference

VARIABLE = "QTENSOR_BACKEND"

# A backend is a module under kernels/ with DEVICE_TYPES and any of the reference's functions. If importing it does not
# prove that it works, it also has a check_machine() that raises. Beside a kernel it may have plan_<kernel>, which
# specializes it for given operands.
_NAMES = ("reference", "cpu", "triton", "npu")
_PREFERRED = {"cpu": "cpu", "cuda": "triton", "npu": "npu"}  # ROCm's tensors are "cuda" too


def backends() -> dict[str, str | None]:
    """Report which kernel backends work on this machine.

    Returns:
        Each backend's name, mapped to None if it works, or else to the reason why it does not.
    """
    return {name: _load(name)[1] for name in _NAMES}


def override() -> str:
    """The name of the backend that the user forces, if any."""
    return os.environ.get(VARIABLE, "")


def kernel(function: str, device_type: str) -> Callable[..., Any]:
    return _kernel(function, device_type, override())


def planner(function: str, device_type: str) -> Callable[..., Any] | None:
    """The function that plans repeated launches of a kernel, if its backend has one."""
    return kernel("plan_" + function, device_type)


def forget(tensors: Iterable[Tensor]) -> None:
    """Drop the cached operands that kernels have derived from some tensors.

    Call this after a write that version counters miss: any inside `__torch_dispatch__`, or through `.data`.

    Args:
        tensors: The plain tensors that were written, such as a weight's `codes` and `smoothing`.
    """
    prepared.forget(tensors)


@functools.cache
def _kernel(function: str, device_type: str, variable: str) -> Callable[..., Any]:
    forced = variable.strip().lower()
    module = _forced(forced, device_type) if forced else _preferred(device_type)
    if function.startswith("plan_"):
        return getattr(module, function, None)  # type: ignore[return-value]
    return getattr(module, function, None) or getattr(reference, function)


@functools.cache
def _preferred(device_type: str) -> ModuleType:
    name = _PREFERRED.get(device_type, "reference")
    module, reason = _load(name)
    if module is not None and not _runs_on(module, device_type):
        reason, module = f"it is set up for {' or '.join(module.DEVICE_TYPES)} tensors, not {device_type}", None
    if module is None:
        warnings.warn(
            f"qtensor's {name} backend cannot load ({reason}), so the slower reference kernels run instead. "
            "Set QTENSOR_BACKEND=reference to accept that without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
    return module or reference


def _forced(name: str, device_type: str) -> ModuleType:
    if name not in _NAMES:
        raise ValueError(f"QTENSOR_BACKEND={name} is not a backend. Unset it, or use one of {', '.join(_NAMES)}.")
    module, reason = _load(name)
    if module is None:
        raise RuntimeError(f"QTENSOR_BACKEND={name}, but that backend cannot load ({reason}). Fix that, or unset it.")
    if not _runs_on(module, device_type):
        raise RuntimeError(
            f"QTENSOR_BACKEND={name}, but that backend does not run on {device_type} tensors. "
            f"Move them to {' or '.join(module.DEVICE_TYPES)}, or unset it."
        )
    return module


def _runs_on(module: ModuleType, device_type: str) -> bool:
    return module is reference or device_type in module.DEVICE_TYPES


@functools.cache
def _load(name: str) -> tuple[ModuleType | None, str | None]:
    try:
        with forks.compile_lock:
            module = importlib.import_module(f".kernels.{name}", __package__)
        if hasattr(module, "check_machine"):
            module.check_machine()
    except Exception as error:  # a broken install of a compiler or a driver can raise anything
        return None, f"{type(error).__name__}: {error}"
    return module, None
