"""The conformance suite under Triton's interpreter, which needs a process of its own.

This folder must have no `__init__.py`: pytest would then import it as `triton`, in place of the real package.
"""

import pytest

from tests.kernels.processes import count_conformance_passes


def test_interpreted_triton_kernels_conform():
    pytest.importorskip("triton")
    assert count_conformance_passes("interpreter", "tests/kernels/triton/test_triton.py", TRITON_INTERPRET="1") > 60
