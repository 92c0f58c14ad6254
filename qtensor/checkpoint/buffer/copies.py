"""Copying bytes to the host in the background.

A copy is cut into chunks, so that the caller's own transfers get a turn between them, and so that whoever waits can
take over the chunks that no thread has reached.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

CHUNK_BYTES = 16 * 2**20
_MOST_THREADS = 8  # enough to saturate a socket's memory


class CopyQueue:
    def __init__(self) -> None:
        threads = min(max(torch.get_num_threads() - 1, 1), _MOST_THREADS)
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="qtensor-copy")
        self._chunks: list[tuple[Future[None], Callable[[], None]]] = []
        self._lock = threading.Lock()
        self._side_streams: dict[torch.device, torch.Stream] = {}

    def add(self, destination: Tensor, source: Tensor, pinned: bool) -> None:
        """Start to copy a vector of bytes, as the work that is queued on its device's current stream leaves it."""
        if source.device.type == "cpu":
            copy = _copy_on_host
        else:
            if source.device not in self._side_streams:
                self._side_streams[source.device] = torch.Stream(source.device)
            stream = self._side_streams[source.device]
            stream.wait_stream(torch.accelerator.current_stream(source.device))
            copy = functools.partial(_copy_from_accelerator, stream, pinned)
        with self._lock:
            for pair in zip(destination.split(CHUNK_BYTES), source.split(CHUNK_BYTES), strict=True):
                chunk = functools.partial(copy, *pair)
                self._chunks.append((self._threads.submit(chunk), chunk))

    def wait(self) -> None:
        """The threads work from the front, and this from the back. A chunk that fails stays, and fails every wait."""
        with self._lock:
            while self._chunks:
                future, chunk = self._chunks[-1]
                if future.cancel():
                    chunk()
                else:
                    future.result()
                self._chunks.pop()


def _copy_on_host(destination: Tensor, source: Tensor) -> None:
    """`copy_` would start a second OpenMP team on this thread, which slows down the trainer's."""
    ctypes.memmove(destination.data_ptr(), source.data_ptr(), source.nbytes)


def _copy_from_accelerator(stream: torch.Stream, pinned: bool, destination: Tensor, source: Tensor) -> None:
    with torch.accelerator.device_index(source.device.index):
        landing = destination if pinned else torch.empty_like(destination, pin_memory=True)
        # `with stream` keeps the stream to restore on the object, which several threads share.
        own_stream = torch.accelerator.current_stream()
        torch.accelerator.set_stream(stream)
        try:
            landing.copy_(source, non_blocking=True)
            stream.record_event().synchronize()
        finally:
            torch.accelerator.set_stream(own_stream)
    if not pinned:
        _copy_on_host(destination, landing)
