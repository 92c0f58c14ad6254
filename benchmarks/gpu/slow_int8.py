"""Checking the bf16 matmul on a card that would not choose it."""

import atexit
import os
import shutil
import tempfile
from unittest import mock

import torch
import triton.language as tl

from qtensor.kernels.triton import gemm_steps, matmul, runtime, tiles


def imitate(device: str) -> None:
    """List this card as one whose int8 rate is poor, for the rest of the process. Call it before any kernel."""
    archs = (runtime.target_of(torch.empty(0, device=device).device).arch,)
    mock.patch.object(gemm_steps, "_SLOW_INT8_ARCHS", tl.constexpr(archs)).start()
    for module in (matmul, tiles):
        mock.patch.object(module, "SLOW_INT8_ARCHS", archs).start()
    os.environ["TRITON_CACHE_DIR"] = cache = tempfile.mkdtemp()  # no later run may find these kernels
    atexit.register(shutil.rmtree, cache)
