import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("huge") and os.environ.get("QTENSOR_HUGE_TESTS") != "1":
        pytest.skip("set QTENSOR_HUGE_TESTS=1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()
