"""The process that writes checkpoints: both ends of the pipe to it."""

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

from ..._compat import default_store
from ...distributed.ranks import gather_results
from . import writer
from .snapshot import Job

# A new interpreter: multiprocessing would run the caller's script again, and a fork would inherit CUDA and threads.
# Signals that are sent to the whole job are left to the trainer, which may want a last checkpoint.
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


class Team(NamedTuple):
    """How the workers of all ranks meet: in the trainers' store, to form a process group of their own."""

    store: tuple[str, int] | str  # a host and a port, or a file
    prefix: str
    rank: int
    size: int

    @classmethod
    def of_trainers(cls) -> "Team | None":
        """A collective, unless there is only one process."""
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
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(self.prefix, store), rank=self.rank, world_size=self.size
        )


class Worker:
    """The trainer's end."""

    def __init__(self, team: Team | None) -> None:
        self._team, self._trainer = team, os.getpid()
        self._start()
        if team:  # from here on, a rank that dies is noticed at once, and not by a timeout
            try:
                self._receive()
            except BaseException:
                self.stop()
                raise

    def write(self, job: Job | Exception) -> None:
        if self._team is None and self.process.poll() is not None:
            self.stop()
            self._start()
        with suppress(OSError):  # if it is dead, receiving says so
            self._pipe.send(job)
        self._receive()

    def stop(self) -> None:
        """It is idle by now, and holds nothing that needs tidying."""
        if os.getpid() == self._trainer:
            self.process.kill()
            self.process.wait()
            self._pipe.close()

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = _launch(theirs)
        self._pipe.send(self._team)

    def _receive(self) -> None:
        try:
            failure = self._pipe.recv()
        except (EOFError, OSError):
            way_out = _START_OVER if self._team else "The next save starts a new worker."
            failure = RuntimeError(
                f"The checkpoint worker died with exit code {self.process.wait()}. "
                f"Earlier checkpoints are intact. {way_out}"
            )
        if failure is not None:
            raise failure


_START_OVER = "To save again, make a new AsyncCheckpointer on every rank."


def _launch(pipe: Any) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, str(pipe.fileno()), str(os.getpid()), *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        pass_fds=[pipe.fileno()],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
    )


def serve(descriptor: int, trainer: int) -> None:
    """The worker's end."""
    threading.Thread(target=_exit_with, args=(trainer,), daemon=True).start()
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    with Connection(descriptor) as pipe, suppress(EOFError, ConnectionError):
        team = pipe.recv()
        try:
            if team:
                team.join()
                pipe.send(None)
            os.nice(_NICENESS)
            while True:
                pipe.send(writer.write(pipe.recv()))
        except RuntimeError as error:  # exiting passes the news on to the ranks that have not noticed yet
            if not team:
                raise
            pipe.send(
                RuntimeError(
                    f"The checkpoint worker lost touch with another rank, which has died or closed its checkpointer. "
                    f"Earlier checkpoints are intact. {_START_OVER}\n{error}"
                )
            )
    os._exit(0)


def _exit_with(trainer: int) -> None:
    """Even in mid-write: a checkpoint that appeared after a crash would race with the restarted job."""
    while os.getppid() == trainer:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    os._exit(1)
