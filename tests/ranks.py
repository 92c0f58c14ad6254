"""Real gloo ranks on loopback, started once and reused by many tests."""

import datetime
import importlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=int(os.environ.get("RANK_TIMEOUT", "180")))


class RankError(Exception):
    """Holds the traceback of the first rank that failed."""


class Ranks:
    def __init__(self):
        self._workers = []

    def run(self, world_size, function, *args):
        """Call a module-level function on each rank of a new process group, and return what each returned."""
        self._grow(world_size)
        pipes = [pipe for _, pipe in self._workers[:world_size]]
        with tempfile.TemporaryDirectory() as folder:
            for rank, pipe in enumerate(pipes):
                job = rank, world_size, f"file://{folder}/store", function.__module__, function.__name__, args
                pipe.send_bytes(pickle.dumps(job))
            try:
                return self._collect(pipes)
            except BaseException:
                self.close()  # the others may be waiting in a collective
                raise

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _grow(self, world_size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["qtensor", "torch._dynamo", "torch.distributed.checkpoint.state_dict"])
        while len(self._workers) < world_size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    @staticmethod
    def _collect(pipes):
        results, deadline = {}, time.monotonic() + TIMEOUT.total_seconds()
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                raise RankError(f"ranks {[pipes.index(pipe) for pipe in waiting]} hang")
            for pipe in ready:
                failed, results[pipe] = pickle.loads(pipe.recv_bytes())
                if failed:
                    raise RankError(f"on rank {pipes.index(pipe)}:\n{results[pipe]}")
        return [results[pipe] for pipe in pipes]


def _serve(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    torch.set_num_threads(1)
    while True:
        try:
            rank, world_size, store, module, name, args = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size, timeout=TIMEOUT)
            torch.manual_seed(0)
            reply = pickle.dumps((False, getattr(importlib.import_module(module), name)(*args)))
            dist.barrier()
            dist.destroy_process_group()
            _forget_meshes()
        except BaseException:
            reply = pickle.dumps((True, traceback.format_exc()))
        pipe.send_bytes(reply)


def _forget_meshes():
    """DTensor caches by equal meshes, and an old mesh names process groups that are gone."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()
    from torch.distributed.tensor import _redistribute

    _redistribute._gen_transform_infos.cache_clear()
    getattr(_redistribute, "clear_redistribute_planner_cache", lambda: None)()
