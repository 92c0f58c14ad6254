"""The conformance suite under Triton's interpreter, which needs a process of its own.

This folder must have no `__init__.py`: pytest would then import it as `triton`, in place of the real package.
"""

import pytest

from tests.kernels.processes import count_conformance_passes


def test_interpreted_triton_kernels_conform():
    pytest.importorskip("triton")
    files = (f"tests/kernels/triton/test_{name}.py" for name in ("gemm", "triton", "tuning"))
    assert count_conformance_passes("interpreter", *files, TRITON_INTERPRET="1") > 100
