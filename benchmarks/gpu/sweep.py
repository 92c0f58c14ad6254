"""Each GEMM kernel that tuning chooses from, alone, on a Llama's shapes. The first is the untuned guess."""

from functools import partial

import torch

from qtensor.kernels.activations import Int8Input
from qtensor.kernels.triton import matmul
from qtensor.kernels.triton.gemm import Gemm
from qtensor.kernels.triton.runtime import Pointer

from .tasks import Implementation, Task, Trial, relative_error

_SCALE = 2.0**-8


def tasks(width: int, row_counts: list[int], device: str) -> list[Task]:
    def task(M: int, N: int, K: int) -> Task:
        codes, scales = Pointer(torch.int8), Pointer(torch.float32)
        pointers = codes, codes, scales, None, scales, None, Pointer(torch.bfloat16)
        candidates = matmul.list_candidates(Gemm(M, N, K, torch.empty(0, device=device).device, pointers, (K, K, 1)))
        implementations = [
            Implementation(f"qtensor, {_name(each)}", partial(_set_up, each, M, N, K, device), tolerance=0.005)
            for each in candidates
        ]
        return Task(f"GEMM {M}×{N}×{K}", implementations, {})

    shapes = (width, width), (width // 4, width), (width, 7 * width // 2)
    return [task(rows, *shape) for shape in shapes for rows in row_counts]


def _name(candidate: matmul.Candidate) -> str:
    return candidate if isinstance(candidate, str) else f"{type(candidate).__name__} {' '.join(map(str, candidate))}"


def _set_up(candidate: matmul.Candidate, M: int, N: int, K: int, device: str) -> Trial:
    x, codes = (torch.randint(-127, 128, (rows, K), dtype=torch.int8, device=device) for rows in (M, N))
    x_scale, scale = (torch.full((rows,), _SCALE, device=device) for rows in (M, N))
    call = matmul.prepare_matmul(Int8Input(x, x_scale), codes, scale, None, torch.bfloat16, candidate)
    error = relative_error(call(), x.float() @ codes.float().T * _SCALE**2)
    return Trial(call, error, (M + N) * K + 2 * M * N, 2 * M * N * K)
