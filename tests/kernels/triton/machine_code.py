"""Compiles the Triton kernels for GPUs that need not be present, and prints facts about the machine code as JSON.

Run as `python -m tests.kernels.triton.machine_code sm90 gfx942`. The backend's own functions are called on CPU
tensors, so what is compiled is what they launch. This replaces Triton's driver, so it needs its own process.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from qtensor.kernels import triton as kernels
from qtensor.kernels.activations import ActivationQuantizer, Int8Input
from tests.kernels.adam_cases import OPTIONS, VARIANTS, adam_tensors, with_scalars_on_device

K = 4096
ZERO_POINT = torch.empty(1, dtype=torch.int32)


def matmul(M, zero_point, N=4096, K=K, dtype=torch.bfloat16):
    x, codes = torch.empty(M, K, dtype=torch.int8), torch.empty(N, K, dtype=torch.int8)
    scale, bias = torch.empty(N), torch.empty(N, dtype=dtype)
    return kernels.int8_matmul, Int8Input(x, torch.empty(M), zero_point), codes, scale, bias, dtype


def adam(variant, columns):
    return kernels.adam_step, [adam_tensors(VARIANTS[variant], (2, columns), torch.Generator())], OPTIONS


def usual_launches():
    """Each case's name, function and arguments. All input is aligned."""
    x, wide = torch.empty(4, K, dtype=torch.bfloat16), torch.empty(4, 14336, dtype=torch.float16)
    codes, scale = torch.empty(4, K, dtype=torch.uint8), torch.empty(4, K // 256)
    return {
        "quantize": (kernels.quantize_blocks, x, "power", True, 256),
        "dequantize": (kernels.dequantize_blocks, codes, scale, "power", False, 256),
        "adam fp32": adam("fp32", K),
        "adam bf16": adam("bf16-amsgrad", K),
        "adam master weights": adam("bf16-master24", K),
        "activations static": (
            kernels.quantize_activations,
            x,
            ActivationQuantizer(torch.empty(K), 64, torch.empty(1), ZERO_POINT),
        ),
        "activations dynamic": (kernels.quantize_activations, wide, ActivationQuantizer(torch.empty(14336))),
        "matmul decoding": matmul(1, ZERO_POINT),
        "matmul batched decoding": matmul(48, ZERO_POINT),
        "matmul medium": matmul(128, None, K=576),
        "matmul large": matmul(4096, ZERO_POINT),
    }


def rare_launches():
    """Cases for the other compile-time branches. Triton specializes any length that is 1, unlike its interpreter."""
    column, ragged = torch.empty(3, 1), torch.empty(1, 8195)
    _, (tensors,), options = adam("fp16-master32-fp32state-amsgrad", 7)
    return {
        "quantize": (kernels.quantize_blocks, column, "dynamic", False, 8),
        "dequantize": (kernels.dequantize_blocks, column.to(torch.uint8), column, "dynamic", True, 8),
        "adam": (kernels.adam_step, *with_scalars_on_device(tensors, options)),
        "activations": (kernels.quantize_activations, ragged, ActivationQuantizer(ragged[0], 4, torch.empty(1))),
        "matmul": matmul(65, ZERO_POINT, N=1, K=1, dtype=torch.float32),
    }


def compile_launches(target, launches):
    """Yield each case's name and compiled kernel. Kernels that a case launches first get their own names."""
    driver = SimpleNamespace(
        get_current_device=lambda: target.arch, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    kernels.runtime.target_of.cache_clear()
    compiled, run = [], triton.JITFunction.run

    def compile_only(*arguments, **options):
        compiled.append(run(*arguments, **options | {"warmup": True}))

    for name, (function, *arguments) in launches.items():
        with mock.patch.object(triton.JITFunction, "run", compile_only):
            function(*arguments)
        yield name, compiled.pop()
        yield from ((kernel.name, kernel) for kernel in compiled)
        compiled.clear()


def describe(kernel):
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        instructions = re.findall(r"^\t([a-z]\w+)", text, re.MULTILINE)
        spilled = re.search(r"\.private_segment_fixed_size:\s*(\d+)", text)
    else:
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            spilled = re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))
            text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name], text=True)
        instructions = re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]+)", text)
    return {"instructions": Counter(instructions), "spilled": int(spilled[1]), "shared": kernel.metadata.shared}


def parse_target(name):
    return GPUTarget("cuda", int(name[2:]), 32) if name.startswith("sm") else GPUTarget("hip", name, 64)


def main(names):
    suites = {name: (name, usual_launches()) for name in names} | {"rare": (names[-1], rare_launches())}
    facts = {}
    with ThreadPoolExecutor(1) as disassembler:  # which takes as long as compiling
        for suite, (target, launches) in suites.items():
            compiled = compile_launches(parse_target(target), launches)
            facts[suite] = {name: disassembler.submit(describe, kernel) for name, kernel in compiled}
    print(json.dumps(facts, default=Future.result))


if __name__ == "__main__":
    main(sys.argv[1:])
