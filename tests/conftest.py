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
    "kernels/triton/test_machine_code.py",
    "kernels/triton/test_interpreter.py",
    "checkpoint/async_save/test_failures.py",
    "test_tutorials.py",
    "checkpoint/async_save/test_distributed.py",
    "kernels/cpu/test_targets.py",
    "test_interruptions.py",
    "test_bit_flips.py",
    "checkpoint/async_save/test_ranks_that_differ.py",
    "checkpoint/async_save/test_checkpointer.py::test_the_tutorial_crashes_and_resumes_to_the_same_bits",
    "checkpoint/async_save/test_checkpointer.py::test_twenty_saves_take_one_mirror_and_closing_raises_the_last_ones_error",
    "checkpoint/async_save/test_checkpointer.py::test_a_script_needs_no_file_no_main_guard_and_no_close",
    "checkpoint/async_save/test_manifest.py::test_a_kill_between_any_two_file_operations_leaves_a_complete_checkpoint",
    "checkpoint/async_save/test_model_parts.py::test_interleaved_stages_resume_under_another_split_and_world_size",
    "checkpoint/async_save/test_trainable_only.py::test_a_sharded_int8_base_is_left_out",
    "integrations/trainer/test_resume.py",
    "distributed/test_collectives.py::test_a_tensor_survives_any_distribution",
    "test_package.py::test_a_wheel_built_from_the_sdist_runs_elsewhere_and_imports_quietly",
    "test_package.py::test_a_git_url_installs_every_source_file",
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
