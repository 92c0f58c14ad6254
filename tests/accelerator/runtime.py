"""Building runtime.cpp, and calling it."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_suffix(".cpp")
HOST = -1  # in place of a device's index


@functools.cache
def library():
    loaded = ctypes.PyDLL(_build())
    loaded.alias_on.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    return loaded


def variable(name):
    return ctypes.c_int64.in_dll(library(), name)


def alias_on(index, tensor):
    """A tensor with the same memory and geometry, on the mock device `index` or on the `HOST`."""
    alias = torch.empty(0, device="cpu")
    library().alias_on(alias._cdata, tensor._cdata, index)
    return alias


def _build():
    torch_folder = Path(torch.__file__).parent
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{torch_folder} {torch.__version__}".encode()).hexdigest()
    built = SOURCE.parent / "__pycache__" / f"runtime-{digest[:16]}.so"
    built.parent.mkdir(exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            partial = built.with_suffix(".partial")
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include", f"-L{torch_folder}/lib"]
            compiler = os.environ.get("CXX", "c++")
            subprocess.run([compiler, *flags, SOURCE, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
            partial.rename(built)
    return built
