"""Querying a device's target, and launching kernels on it."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import triton
from triton.backends.compiler import GPUTarget

from ..._compat import private

TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
if TRITON_VERSION < (3, 6):
    raise ImportError(f"the kernels need Triton 3.6 or later, not {triton.__version__}")

INTERPRETED: bool = triton.knobs.runtime.interpret

# The interpreter runs on the host, where it cannot follow the device addresses in a fused step's table.
DEVICE_TYPES = ("cpu",) if INTERPRETED else ("cuda",)


ALIGNMENT = 16  # bytes. Triton specializes a kernel for pointers on such a boundary.

# Fusing a multiply with an add changes its rounding, and Triton's default differs by version. Noise and bit tricks wrap
# on purpose.
_OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False}

# Inductor's allocators, for the current device. They skip the dispatcher, and take a third of the time of `new_empty`.
_EMPTY_STRIDED = {
    "cpu": private("torch._C._dynamo.guards:_empty_strided_cpu"),
    "cuda": private("torch._C._dynamo.guards:_empty_strided_cuda"),
}

BoundKernel = Callable[..., None]  # of a stream, and an address for each pointer


@dataclasses.dataclass(frozen=True, slots=True)
class Pointer:
    """All that compiling needs to know of a tensor. Triton takes it in the place of one."""

    dtype: torch.dtype
    aligned: bool = True

    @classmethod
    def to(cls, tensor: Tensor | None) -> "Pointer | None":
        return None if tensor is None else cls(tensor.dtype, tensor.data_ptr() % ALIGNMENT == 0)

    def data_ptr(self) -> int:
        return 0 if self.aligned else self.dtype.itemsize


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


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
    with torch.cuda.device(_index(device)):
        kernel[(programs,)](*arguments, **_OPTIONS | options)


def bind(
    kernel: Any,
    programs: int,
    device: torch.device,
    pointers: Sequence[Pointer | float | None],
    *scalars: Any,
    **options: Any,
) -> BoundKernel:
    """Compile a kernel whose pointers come first, and fix its other arguments. Call the result `on_device`.

    This leaves out Triton's specializing and hashing of the arguments, which take several times as long as a launch.
    A number among the pointers stands for one that each call gives anew. The kernel must not specialize it.
    """
    options = _OPTIONS | options
    if INTERPRETED:
        return lambda _, *addresses: kernel[(programs,)](*map(_host_tensor, pointers, addresses), *scalars, **options)
    with torch.cuda.device(_index(device)):
        compiled = kernel.warmup(*pointers, *scalars, grid=(programs,), **options)
        run = compiled.run  # which loads the kernel
    function, metadata = compiled.function, compiled.packed_metadata

    def bound(stream: int, *addresses: int) -> None:
        run(programs, 1, 1, stream, function, metadata, None, None, None, *addresses, *scalars)  # as Inductor does

    bound.compiled = compiled  # type: ignore[attr-defined]  # freeing that would unload the kernel
    return bound


def _host_tensor(pointer: Pointer | float | None, address: int) -> Tensor | float | None:
    if isinstance(pointer, int | float):
        return address
    if pointer is None:
        return None
    assert not pointer.aligned or address % ALIGNMENT == 0, "a GPU would fault on this address"
    return torch.frombuffer((ctypes.c_char * pointer.dtype.itemsize).from_address(address), dtype=pointer.dtype)


def on_device(device: torch.device, launches: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function, so that it runs with `device` current and gets its current stream as a first argument."""
    if INTERPRETED:
        return functools.partial(launches, 0)
    driver, index = triton.runtime.driver.active, _index(device)
    current_device, current_stream = driver.get_current_device, driver.get_current_stream

    def run(*arguments: Any) -> Any:
        if index == current_device():
            return launches(current_stream(index), *arguments)
        with torch.cuda.device(index):
            return launches(current_stream(index), *arguments)

    return run


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Return a function that allocates a contiguous tensor. Call that `on_device`."""
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return functools.partial(_EMPTY_STRIDED[device.type], tuple(shape), strides, dtype)


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(_index(device)):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _index(device: torch.device) -> int:
    return -1 if device.index is None else device.index  # to torch.cuda.device, −1 means no change


def ceil_div(dividend: int, divisor: int) -> int:
    """`triton.cdiv` without its several microseconds of overhead on the host."""
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    """`triton.next_power_of_2` without its several microseconds of overhead on the host."""
    return 1 << (number - 1).bit_length()
