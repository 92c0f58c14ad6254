"""A Triton driver with no GPU behind it. Kernels are compiled for a real target, and launching one runs nothing."""

import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from qtensor.kernels import triton as kernels


def install(target: GPUTarget, make_launcher: Callable[[Any, Any], Callable[..., None]], device: int = -1) -> None:
    """Send CPU tensors to the Triton backend, for the rest of this process.

    Args:
        target: What to compile for.
        make_launcher: Given a kernel's source and metadata, returns the function that would launch it.
        device: The index under which Triton keeps its kernels. That of CPU tensors is −1.
    """
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 20},
        load_binary=lambda name, *binary: (name, name, 0, 0, 1024),
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(utils=utils, launcher_cls=make_launcher, get_current_target=lambda: target)
    driver.get_current_device, driver.get_current_stream = lambda: device, lambda device: 0
    triton.runtime.driver.set_active(driver)
    vars(kernels).update(DEVICE_TYPES=("cpu",), check_machine=lambda: None)
    os.environ["QTENSOR_BACKEND"] = "triton"
    for module in filter(inspect.ismodule, [*vars(kernels).values()]):
        for function in vars(module).values():
            getattr(function, "cache_clear", lambda: None)()
