"""Querying a device's target, and launching kernels on it."""

import functools
from typing import Any

import torch

import triton
from triton.backends.compiler import GPUTarget

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"the kernels need Triton 3.6 or later, not {triton.__version__}")

INTERPRETED: bool = triton.knobs.runtime.interpret

# The interpreter runs on the host, where it cannot follow the device addresses in the Adam step's table.
DEVICE_TYPES = ("cpu",) if INTERPRETED else ("cuda",)


def check_machine() -> None:
    if INTERPRETED:
        return
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no CUDA or ROCm device, and TRITON_INTERPRET=1 is not set")
    triton.runtime.driver.active.get_current_target()  # builds Triton's driver, which needs a C compiler


@functools.cache
def target_of(device: torch.device) -> GPUTarget:
    if INTERPRETED:
        return GPUTarget("cuda", 90, 32)
    with torch.cuda.device(_index(device)):
        return triton.runtime.driver.active.get_current_target()


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any) -> None:
    """Run on the current stream of `device`. Triton itself would use the current device, wherever the tensors are."""
    if not programs:
        return
    # Fusing a multiply with an add changes its rounding, and Triton's default differs by version.
    options.setdefault("enable_fp_fusion", False)
    with torch.cuda.device(_index(device)):
        kernel[(programs,)](*arguments, sanitize_overflow=False, **options)  # noise and bit tricks wrap on purpose


def _index(device: torch.device) -> int:
    return -1 if device.index is None else device.index  # to torch.cuda.device, −1 means no change


def ceil_div(dividend: int, divisor: int) -> int:
    """`triton.cdiv` without its several microseconds of overhead on the host."""
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    """`triton.next_power_of_2` without its several microseconds of overhead on the host."""
    return 1 << (number - 1).bit_length()
