"""Background copies to host memory.

A copy is split into chunks, so that the caller's own transfers get a turn between them, and so that whoever waits can
take over the chunks that no thread has reached.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from ...kernels.commands import run_whole

CHUNK_BYTES = 16 * 2**20
_MAX_THREADS = 8  # enough to saturate a socket's memory bandwidth


class CopyQueue:
    def __init__(self) -> None:
        threads = min(max(torch.get_num_threads() - 1, 1), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="qtensor-copy")
        self._chunks: list[tuple[Future[None], Callable[[], None]]] = []
        self._lock = threading.Lock()
        self._side_stream = functools.cache(torch.Stream)  # one per device

    def add(self, destination: Tensor, source: Tensor, pinned: bool) -> None:
        """Start to copy a uint8 vector, ordered after the work on its device's current stream."""
        if source.device.type == "cpu":
            copy = _copy_on_host
        else:
            stream = self._side_stream(source.device)
            stream.wait_stream(torch.accelerator.current_stream(source.device))
            copy = functools.partial(_copy_from_accelerator, stream, pinned)
        pairs = zip(destination.split(CHUNK_BYTES), source.split(CHUNK_BYTES), strict=True)
        chunks = [functools.partial(copy, *pair) for pair in pairs]
        self._with_lock(lambda: self._chunks.extend((self._threads.submit(chunk), chunk) for chunk in chunks))

    def wait(self) -> None:
        """Finish all chunks, from the back while the threads work from the front. A failed one fails every wait."""
        if self._chunks:
            self._with_lock(self._drain)

    def _drain(self) -> None:
        while self._chunks:
            future, chunk = self._chunks[-1]
            if future.cancel():
                chunk()
            else:
                future.result()
            self._chunks.pop()

    def _with_lock(self, action: Callable[[], None]) -> None:
        def locked() -> None:  # on one line, or a debugger's interrupt could fall between the block and its exit
            with self._lock: action()  # noqa: E701  # fmt: skip

        run_whole([locked])  # an interrupt inside the executor could leave one of its own locks held


def _copy_on_host(destination: Tensor, source: Tensor) -> None:
    """Copy with memmove: `copy_` would start a second OpenMP team, which slows down the trainer's."""
    ctypes.memmove(destination.data_ptr(), source.data_ptr(), source.nbytes)


def _copy_from_accelerator(stream: torch.Stream, pinned: bool, destination: Tensor, source: Tensor) -> None:
    with torch.accelerator.device_index(source.device.index):
        staging = destination if pinned else torch.empty_like(destination, pin_memory=True)
        # `with stream` keeps the stream to restore on the object, which several threads share.
        own_stream = torch.accelerator.current_stream()
        torch.accelerator.set_stream(stream)
        try:
            staging.copy_(source, non_blocking=True)
            stream.record_event().synchronize()
        finally:
            torch.accelerator.set_stream(own_stream)
    if not pinned:
        _copy_on_host(destination, staging)
