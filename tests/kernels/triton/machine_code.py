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
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu import stub_driver
from qtensor.kernels import triton as kernels
from qtensor.kernels.activations import ActivationQuantizer, Int8Input, LinearOperands
from qtensor.kernels.attention import Int8States, Softmax
from tests.kernels.adam_cases import (
    LION_OPTIONS,
    OPTIONS,
    VARIANTS,
    adam_tensors,
    momentum_tensors,
    with_scalars_on_device,
)

K = 4096
ZERO_POINT = torch.empty(1, dtype=torch.int32)


def matmul(M, zero_point, N=4096, K=K, dtype=torch.bfloat16):
    x, codes = torch.empty(M, K, dtype=torch.int8), torch.empty(N, K, dtype=torch.int8)
    scale, bias = torch.empty(N), torch.empty(N, dtype=dtype)
    return kernels.int8_matmul, Int8Input(x, torch.empty(M), zero_point), codes, scale, bias, dtype


def linear(M, zero_point, N=4096, K=K, rotation=256):
    _, _, *weight, dtype = matmul(M, zero_point, N, K)
    input_scale = None if zero_point is None else torch.empty(1)
    quantizer = ActivationQuantizer(torch.empty(K), rotation, input_scale, zero_point)
    return kernels.int8_linear, torch.empty(M, K, dtype=dtype), quantizer, *weight


def siblings(count):
    _, x, *layer = linear(17, ZERO_POINT, N=1024)
    layers = [LinearOperands(*layer)] * count
    return (lambda: kernels.plan_int8_linears(x, layers)(x, layers[0].tensors * count),)


def grouped(M, E=64, N=256, K=2048, dtype=torch.bfloat16):
    offsets, codes = torch.empty(E, dtype=torch.int32), torch.empty(E, N, K, dtype=torch.int8)
    quantizer = ActivationQuantizer(torch.empty(E, K), 1, torch.empty(E), offsets)
    return kernels.int8_grouped_linear, torch.empty(M, K, dtype=dtype), offsets, quantizer, codes, torch.empty(E, N)


def backward(M, E=None, N=4096, K=K, dtype=torch.bfloat16, rotation=256):
    offsets, experts = None if E is None else torch.empty(E, dtype=torch.int32), E or 1
    weight = torch.empty(experts, N, K, dtype=torch.int8), torch.empty(experts, N), torch.empty(experts, K)
    return kernels.int8_backward, torch.empty(M, N, dtype=dtype), offsets, *weight, rotation


def attention(size, T=4096, kv_heads=8, **softmax):
    states = Int8States(torch.empty(1, kv_heads, T, size, dtype=torch.int8), torch.empty(kv_heads, size))
    query = torch.empty(1, 4 * kv_heads, 1, size, dtype=torch.bfloat16)
    return kernels.int8_attention, query, states, states, Softmax(0.1, **softmax)


def forced(candidate):
    _, *arguments = matmul(4096, ZERO_POINT)
    return (lambda: kernels.matmul.prepare_matmul(*arguments, candidate)(),)


def hopper_launches():
    """The candidates that only tuning picks."""
    with_vendor = mock.patch.object(kernels.vendor_gemm, "int_mm", lambda *_: torch.empty(1, dtype=torch.int32))
    return {f"async {tile.block_n}": forced(tile) for tile in kernels.tiles.ASYNC_TILES} | {
        "vendor's epilogue": (with_vendor(*forced(kernels.matmul.VENDOR)),),
        "q, k and v": siblings(3),
        "decoding, no zero point": matmul(1, None, N=1024),
        "backward 128": backward(4096, rotation=128),
    }


def slow_int8_launches():
    return {"large": matmul(4096, None), "grouped": grouped(8192), "backward": backward(4096), "fused": linear(1, None)}


def adam(variant, columns, **changes):
    return (
        kernels.adam_step,
        [adam_tensors(VARIANTS[variant]._replace(**changes), (2, columns), torch.Generator())],
        OPTIONS,
    )


def usual_launches():
    """Each case's name, function and arguments. All input is aligned."""
    x, wide = torch.empty(4, K, dtype=torch.bfloat16), torch.empty(4, 14336, dtype=torch.float16)
    codes, scale = torch.empty(4, K, dtype=torch.uint8), torch.empty(4, K // 256)
    int8_codes = codes.view(torch.int8)[None]
    return {
        "quantize": (kernels.quantize_blocks, x, "power", True, 256),
        "dequantize": (kernels.dequantize_blocks, codes, scale, "two_slope", False, 256),
        "adam fp32": adam("fp32", K),
        "adam bf16": adam("bf16-amsgrad", K, amsgrad=False),
        "adam amsgrad": adam("bf16-amsgrad", K),
        "adam master weights": adam("bf16-master24", K),
        "momentum": (kernels.momentum_step, [momentum_tensors(VARIANTS["bf16-amsgrad"], (2, K), None)], LION_OPTIONS),
        "dequantize weight": (
            kernels.dequantize_weight,
            int8_codes,
            torch.empty(1, 4),
            torch.empty(1, K),
            256,
            x.dtype,
        ),
        "activations dynamic": (kernels.quantize_activations, wide, ActivationQuantizer(torch.empty(14336))),
        "attention": attention(128),
        "fused 1": linear(1, ZERO_POINT),
        "fused 16": linear(16, None, N=14336),
        "matmul decoding": matmul(1, ZERO_POINT, N=1024),
        "matmul batched decoding": linear(48, ZERO_POINT),
        "matmul medium": matmul(128, None, K=576),
        "matmul large": matmul(4096, ZERO_POINT),
        "matmul grouped decoding": grouped(8),
        "matmul grouped large": grouped(8192),
        "matmul backward": backward(4096),
    }


def rare_launches():
    """Cases for the other compile-time branches. Triton specializes any length that is 1, unlike its interpreter."""
    column, ragged = torch.empty(3, 1), torch.empty(1, 8195)
    _, (tensors,), options = adam("fp16-master32-fp32state-amsgrad", 7)
    return {
        "quantize": (kernels.quantize_blocks, column, "two_slope", False, 8),
        "dequantize": (kernels.dequantize_blocks, column.to(torch.uint8), column, "power", True, 8),
        "adam": (kernels.adam_step, *with_scalars_on_device(tensors, options)),
        "momentum": (kernels.momentum_step, [momentum_tensors(VARIANTS["fp32"], (1,), None, moments=0)], LION_OPTIONS),
        "activations": (kernels.quantize_activations, ragged, ActivationQuantizer(ragged[0], 4, torch.empty(1))),
        "matmul": matmul(65, ZERO_POINT, N=1, K=1, dtype=torch.float32),
        "attention": attention(1, 1, 1, softcap=9.0, mask=torch.empty(1, 4, 1, 1) > 0, sinks=torch.empty(4)),
        "backward": backward(1, E=1, N=1, K=1, dtype=torch.float32),
        "fused": linear(1, None, N=1, K=1, rotation=1),
        "gate and up": siblings(2),
        "grouped": grouped(1, E=1, N=1, K=1, dtype=torch.float32),
    }


compiled, launched = {}, []  # a kernel keeps its first launcher, even in a later suite for the same target


def compile_launches(target, launches):
    """Yield each case's name and last kernel. Those that it launches before get their own names."""
    run = triton.JITFunction.run

    def remember(*arguments, **options):
        kernel = run(*arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel
        return run(*arguments, **options)

    def make_launcher(source, metadata):
        def launch(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            assert x > 0 and (y, z, stream, function) == (1, 1, 0, metadata.name)
            assert len(arguments) == len(source.signature)
            launched.append(compiled[metadata.hash])

        return launch

    stub_driver.install(target, make_launcher, target.arch)
    for name, (function, *arguments) in launches.items():
        with mock.patch.object(triton.JITFunction, "run", remember):
            function(*arguments)
        yield name, launched.pop()
        yield from ((kernel.name, kernel) for kernel in launched)
        launched.clear()


def main_loop(text):
    """The instructions of the longest loop in NVIDIA's assembly."""
    loops = [""]
    for label in re.finditer(r"^(\.L_x_\d+):", text, re.MULTILINE):
        if (end := text.rfind(f"`({label[1]})")) > label.end():
            loops.append(text[label.end() : end])
    return max((re.findall(r"\*/\s+(?:@\S+ )?([A-Z][^;]*)", loop) for loop in loops), key=len)


def describe(kernel):
    facts = {"shared": kernel.metadata.shared, "threads": kernel.metadata.num_warps * kernel.metadata.warp_size}
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        instructions = re.findall(r"^\t([a-z]\w+)", text, re.MULTILINE)
        spilled = re.search(r"\.private_segment_fixed_size:\s*(\d+)", text)
    else:
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            usage = subprocess.check_output(command, text=True)
            if kernel.metadata.target.arch == 103:  # which Triton 3.6 cannot disassemble
                text, instructions = "", re.findall(r"\S*mma\S*", kernel.asm["ptx"])
            else:
                text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", cubin.name], text=True)
                instructions = re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]+)", text)
        spilled = re.search(r"STACK:(\d+)", usage)
        facts |= {"registers": int(re.search(r"REG:(\d+)", usage)[1]), "loop": main_loop(text)}
    return facts | {"instructions": Counter(instructions), "spilled": int(spilled[1])}


def parse_target(name):
    return GPUTarget("cuda", int(name[2:]), 32) if name.startswith("sm") else GPUTarget("hip", name, 64)


def main(names):
    suites = {name: (name, usual_launches()) for name in names} | {"rare": (names[-1], rare_launches())}
    suites |= {"hopper": ("sm90", hopper_launches()), "slow int8": ("sm103", slow_int8_launches())}
    facts = {}
    with ThreadPoolExecutor(1) as disassembler:  # which takes as long as compiling
        for suite, (target, launches) in suites.items():
            compiled = compile_launches(parse_target(target), launches)
            facts[suite] = {name: disassembler.submit(describe, kernel) for name, kernel in compiled}
    print(json.dumps(facts, default=Future.result))


if __name__ == "__main__":
    main(sys.argv[1:])
