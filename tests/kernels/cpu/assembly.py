"""Writes the CPU kernels' assembly for a processor into a folder. It runs none of it.

python -m tests.kernels.cpu.assembly PROCESSOR FOLDER KERNEL...
"""

import os
import sys
from pathlib import Path

_AVX2 = "+avx,+avx2,+f16c,+fma,+bmi,+bmi2,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+64bit"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"
FEATURES = {
    "haswell": _AVX2,
    "skylake-avx512": _AVX512,
    "icelake-server": f"{_AVX512},+avx512vnni",
    "sapphirerapids": f"{_AVX512},+avx512vnni,+amx-tile,+amx-int8",
}


def for_arm(portable_ir):
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = binding.parse_assembly(portable_ir)
    module.triple = "aarch64-unknown-linux-gnu"
    machine = binding.Target.from_triple(module.triple).create_target_machine(cpu="neoverse-n1")
    module.data_layout = str(machine.target_data)
    return machine.emit_assembly(module)


def main(processor, folder, *names):
    host = processor if processor in FEATURES else "haswell"
    os.environ |= {"NUMBA_CPU_NAME": host, "NUMBA_CPU_FEATURES": FEATURES[host]}
    from qtensor.kernels.cpu.gemm import backward, linear, microkernels
    from qtensor.kernels.cpu.optim import adam_kernel
    from qtensor.kernels.cpu.simd import vectors

    if processor == "arm":
        vectors.X86 = microkernels.X86 = False
    microkernels._enable_amx = lambda: True
    kernels = {
        "adam": adam_kernel.kernel(0, 0, True, False, False, False),
        "gemv": linear._choose_config(1, 64, 64, 1).kernel,
        "tiled": linear._choose_config(64, 64, 64, 1).kernel,
        "backward": backward.kernel(microkernels.host_tile()),
    }
    for name in names:
        kernel = kernels[name]
        kernel._compile()
        library = kernel._owner._library
        assembly = for_arm(library.get_llvm_str()) if processor == "arm" else library.get_asm_str()
        Path(folder, f"{name}.s").write_text(assembly)


if __name__ == "__main__":
    main(*sys.argv[1:])
