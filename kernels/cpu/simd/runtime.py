"""Compiling kernels, and running them on PyTorch's own threads.

A kernel's one argument is a job: a C struct. Each thread runs the kernel, and claims numbered tasks until none is left.
numba's threading layers are not used: they would compete with PyTorch's threads for the cores, and each of them is
either not fork-safe or not thread-safe.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic, register_jitable

from ...._compat import private
from ... import forks
from ...commands import Command, NativeCall
from .disk_cache import compile_cached
from .vectors import I8, I32, I64, call

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # no kernel allocates, so none needs numba's runtime

inline = register_jitable(forceinline=True, **_OPTIONS)


def struct(*integers: str, doubles: tuple[str, ...] = (), counters: tuple[str, ...] = ()) -> Any:
    """A C struct of int64 fields, addresses included, then float64 fields, and then int64 fields again."""
    groups = (integers, ctypes.c_int64), (doubles, ctypes.c_double), (counters, ctypes.c_int64)
    fields = [(name, ctype) for names, ctype in groups for name in names]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


def job_type(*integers: str, doubles: tuple[str, ...] = (), counters: tuple[str, ...] = ()) -> Any:
    """The struct of a kernel's arguments, followed by counters that start at zero. `claimed` counts tasks."""
    return struct(*integers, doubles=doubles, counters=("claimed", *counters))


def _counter(builder: Any, record: Any, job: Any, name: Any) -> Any:
    field = builder.gep(builder.bitcast(job, I8.as_pointer()), [I64(record.offset(name.literal_value))])
    return builder.bitcast(field, I64.as_pointer())


@intrinsic(prefer_literal=True)
def atomic_add(typing: Any, job: Any, counter: Any, amount: Any) -> Any:
    """Add to a job's counter with release ordering, and return its previous value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _counter(builder, job, args[0], counter), args[2], "release")

    return numba.int64(job, counter, numba.int64), emit


@intrinsic(prefer_literal=True)
def atomic_load(typing: Any, job: Any, counter: Any) -> Any:
    """Read a job's counter with acquire ordering."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_counter(builder, job, args[0], counter), "acquire", 8)

    return numba.int64(job, counter), emit


@intrinsic
def yield_core(typing: Any) -> Any:
    name = "SwitchToThread" if os.name == "nt" else "sched_yield"
    return numba.int32(), lambda context, builder, signature, args: call(builder, name, I32)


@inline
def claim_task(job: Any) -> int:
    return atomic_add(job, "claimed", 1)


def struct_reader(struct_type: Any) -> Any:
    """Build an intrinsic that returns the struct at an index of an array, given the array's address."""
    record = numba.from_dtype(np.dtype(struct_type))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], context.get_value_type(record)), [args[1]])

    return intrinsic(lambda typing, address, index: (record(numba.int64, numba.int64), emit))


class Kernel:
    """A function of a job, compiled on first use. `variant` must name all that a closure was built from."""

    def __init__(self, function: Callable[[Any], None], job: Any, variant: str = "") -> None:
        self._function, self._job, self._variant = function, job, variant
        self._compiled: Any = None

    def __call__(self, threads: int, *arguments: float) -> None:
        self.run(min(threads, torch.get_num_threads()), self._job(*arguments))

    def run(self, threads: int, job: ctypes.Structure) -> None:
        if self._compiled and _openmp_parallel and threads > 1 and not forks.is_forked:  # spare building a command
            _openmp_parallel(self._compiled, ctypes.addressof(job), threads, 0)
        else:
            self.command(threads, job)()

    def command(self, threads: int, job: ctypes.Structure) -> Command:
        """Compile the kernel if need be, and return a call that runs the job and keeps it alive."""
        compiled, pointer = self._compiled or self._compile(), ctypes.byref(job)
        if threads < 2 or forks.is_forked:
            return NativeCall(compiled, pointer)
        if _openmp_parallel is None:
            return functools.partial(_run_on_new_threads, compiled, pointer, threads)
        return NativeCall(_openmp_parallel, compiled, pointer, threads, 0)

    def _compile(self) -> Any:
        with forks.compile_lock:
            if self._compiled is None:
                signature = numba.void(numba.from_dtype(np.dtype(self._job)))
                try:
                    self._owner = compile_cached(self._function, self._variant, signature, _OPTIONS)
                except (RuntimeError, OSError):  # nowhere to write the cache
                    self._owner = numba.cfunc(signature, **_OPTIONS)(self._function)
                self._compiled = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._owner.address)
        return self._compiled


def _find_openmp() -> Any:
    """The entry point of the OpenMP runtime that PyTorch links, if it has one."""
    try:
        parallel = ctypes.CDLL(private("torch._C:__file__")).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _run_on_new_threads(compiled: Any, job: Any, threads: int) -> None:
    workers = [threading.Thread(target=compiled, args=(job,)) for _ in range(threads - 1)]
    for worker in workers:
        worker.start()
    try:
        compiled(job)
    finally:
        for worker in workers:
            worker.join()


_openmp_parallel = _find_openmp()
