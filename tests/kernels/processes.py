"""Running Python in a process of its own, for settings that Triton and numba read only when they are imported."""

import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def run_python(*arguments, **variables):
    """What it printed, if it succeeded."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("QTENSOR_BACKEND", "TRITON_INTERPRET")
    }
    process = subprocess.run(
        [sys.executable, *arguments], cwd=_ROOT, env=inherited | variables, capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-6000:]
    return process.stdout
