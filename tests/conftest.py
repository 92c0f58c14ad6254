import os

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


SLOWEST_FILES = ("test_targets.py", "test_interpreter.py", "test_tutorials.py", "test_machine_code.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)  # so that no process ends on one alone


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
