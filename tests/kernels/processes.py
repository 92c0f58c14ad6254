"""Running Python in a process of its own, for settings that Triton and numba read only when they are imported."""

import os
import re
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_CONFORMANCE = sorted(map(str, Path(__file__).parent.glob("test_*.py")))


def run_python(*arguments, **variables):
    """Run Python, assert that it succeeds, and return its output."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("QTENSOR_BACKEND", "TRITON_INTERPRET")
    }
    process = subprocess.run(
        [sys.executable, *arguments], cwd=_ROOT, env=inherited | variables, capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-6000:]
    return process.stdout


def count_conformance_passes(selection, *more_files, **variables):
    """Run the conformance tests that `-k selection` picks, and return how many passed."""
    options = "-q", "-p", "no:cacheprovider", "-k", selection
    report = run_python("-m", "pytest", *options, *_CONFORMANCE, *more_files, **variables)
    return int(re.search(r"(\d+) passed", report)[1])
