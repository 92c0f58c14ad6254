"""The worker process that writes checkpoints, and the trainer's connection to it.

The worker is a new interpreter: multiprocessing would run the caller's script again, and a fork would inherit CUDA
and threads. It ignores signals that are sent to the whole job, since the trainer may want a last checkpoint.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
import uuid
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch.distributed as dist

from ..._compat import private
from ...distributed.ranks import gather_results
from . import writer
from .snapshot import AbandonedSave, SaveJob

default_store = private("torch.distributed.distributed_c10d:_get_default_store")

_PROGRAM = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path[:] = sys.argv[3:]
from {__name__} import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""
_NICENESS = 10
_SECONDS_BETWEEN_CHECKS = 0.1
_START_OVER = "To save again, make a new AsyncCheckpointer on every rank."


class Rendezvous(NamedTuple):
    """What the workers need to form a gloo process group of their own, through the trainers' store."""

    store: tuple[str, int] | str  # a host and a port, or a file
    prefix: str
    rank: int
    world_size: int

    @classmethod
    def for_default_group(cls) -> "Rendezvous | None":
        """Agree on a rendezvous, which is a collective. Return None if there is only one process."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return None
        store: Any = default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if not isinstance(store, dist.TCPStore | dist.FileStore):
            raise ValueError(
                f"The checkpoint workers cannot reach this job's {type(store).__name__}. "
                "Start the process group from a TCPStore or a FileStore, as torchrun does."
            )
        prefix = gather_results(f"qtensor/{uuid.uuid4().hex}")[0]
        address = (store.host, store.port) if isinstance(store, dist.TCPStore) else store.path  # type: ignore[attr-defined]
        return cls(address, prefix, dist.get_rank(), dist.get_world_size())

    def join(self) -> None:
        store = dist.FileStore(self.store, -1) if isinstance(self.store, str) else dist.TCPStore(*self.store)
        prefixed = dist.PrefixStore(self.prefix, store)
        dist.init_process_group("gloo", store=prefixed, rank=self.rank, world_size=self.world_size)


class Worker:
    """The trainer's connection to its worker process."""

    def __init__(self, rendezvous: Rendezvous | None) -> None:
        self._rendezvous = rendezvous
        self._trainer = os.getpid()
        self._start()

    def write(self, job: SaveJob | AbandonedSave) -> None:
        if self._rendezvous is None and self.process.poll() is not None:
            self.stop()
            self._start()
        with suppress(OSError):  # if it is dead, `wait` says so
            self._pipe.send(job)
        self.wait()

    def wait(self) -> None:
        """Wait for the worker to finish its rendezvous or its job, and raise its error if it failed."""
        try:
            failure, messages = self._pipe.recv()
        except (EOFError, OSError):
            hint = _START_OVER if self._rendezvous else "The next save starts a new worker."
            cause = f"The checkpoint worker died with exit code {self.process.wait()}."
            failure, messages = RuntimeError(f"{cause} Earlier checkpoints are intact. {hint}"), []
        for message in messages:
            warnings.warn(message, stacklevel=1)
        if failure is not None:
            raise failure

    def stop(self) -> None:
        """Kill the worker, which is idle and has nothing to clean up. A forked child of the trainer does nothing."""
        if os.getpid() == self._trainer:
            self.process.kill()
            self.process.wait()
            self._pipe.close()

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            )
        self._pipe.send(self._rendezvous)


def serve(descriptor: int, trainer: int) -> None:
    """Run the worker: write each job that arrives on the pipe, and reply with its error or None, and its warnings."""
    threading.Thread(target=_watch_trainer, args=(trainer,), daemon=True).start()
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    with Connection(descriptor) as pipe, suppress(EOFError, ConnectionError):
        rendezvous = pipe.recv()
        try:
            if rendezvous:
                rendezvous.join()
                pipe.send((None, []))
            os.nice(_NICENESS)
            while True:
                with warnings.catch_warnings(record=True) as caught:
                    failure = writer.write(pipe.recv(), lambda: os.getppid() == trainer)
                pipe.send((failure, [str(warning.message) for warning in caught]))
        except RuntimeError as error:  # exiting fails the collectives of the ranks that have not noticed yet
            if not rendezvous:
                raise
            cause = "The checkpoint worker lost contact with another rank, which has died or closed its checkpointer."
            pipe.send((RuntimeError(f"{cause} Earlier checkpoints are intact. {_START_OVER}\n{error}"), []))
    os._exit(0)


def _watch_trainer(trainer: int) -> None:
    """Exit when the trainer dies, even in mid-write: its checkpoint is no longer wanted."""
    while os.getppid() == trainer:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    os._exit(1)
