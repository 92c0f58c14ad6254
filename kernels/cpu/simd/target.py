"""The instruction sets and vector width of the CPU that numba compiles for."""

from ...._compat import private

cgutils = private("numba.core:cgutils")
TRIPLE, CPU_NAME, FEATURES = private("numba.core.registry:cpu_target").target_context.codegen().magic_tuple()
_ENABLED = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

X86 = TRIPLE.startswith("x86_64")
AVX512 = {"avx512f", "avx512bw", "avx512vl"} <= _ENABLED
VNNI = ("avx512vnni" if AVX512 else "avxvnni") in _ENABLED
AMX = AVX512 and VNNI and "amx-int8" in _ENABLED  # the operating system must allow it too

# 32-bit elements in a register, and in a vector. Where a vector takes several registers, their instructions
# interleave, and hide each other's latency.
REGISTER_LANES = 16 if AVX512 else 8
LANES = 16

if X86 and not {"avx2", "f16c"} <= _ENABLED:
    raise ImportError(f"the CPU kernels need AVX2 and F16C, which numba's target ({CPU_NAME}) does not list")
