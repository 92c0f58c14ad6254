"""Explicit SIMD vectors for numba, and the runtime that compiles and launches kernels."""
