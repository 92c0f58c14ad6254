import os
from pathlib import Path

# Tests run side by side, and spinning threads would take each other's cores. OpenMP reads this when torch loads it.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

from qtensor.ops.launch_cache import is_traced
from tests.ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# What `make test` leaves to `make test-slow`: whole files, or `file::function`, under tests/.
# The longest come first, and run in this order, so that no process ends on one alone.
SLOW = (
    "kernels/cpu/test_targets.py",
    "kernels/triton/test_interpreter.py",
    "test_tutorials.py",
    "kernels/triton/test_machine_code.py",
)


def slow_position(item):
    """The position of the entry of SLOW that covers this test, or else the one after the last."""
    file = item.path.relative_to(Path(__file__).parent).as_posix()
    names = file, f"{file}::{item.originalname}"
    return min((SLOW.index(name) for name in names if name in SLOW), default=len(SLOW))


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(items):
    first_position = {}
    for item in items:
        position = slow_position(item)
        if position < len(SLOW):
            item.add_marker(pytest.mark.slow)
        first_position[item.path] = min(position, first_position.get(item.path, position))
    items.sort(key=lambda item: (first_position[item.path], item.path))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("huge") and os.environ.get("QTENSOR_HUGE_TESTS") != "1":
        pytest.skip("set QTENSOR_HUGE_TESTS=1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_mode_is_left_on():
    yield
    assert not is_traced() and not torch.overrides.has_torch_function((torch.empty(0),))
    assert torch._C._is_torch_function_enabled() and torch.is_grad_enabled()


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()
