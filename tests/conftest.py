import gc
import logging
import os
import re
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
    "kernels/triton/test_interpreter.py",
    "kernels/cpu/test_targets.py",
    "test_tutorials.py",
    "integrations/test_compile_generate.py",
    "checkpoint/async_save/test_failures.py",
    "checkpoint/async_save/test_checkpointer.py",
    "test_interruptions.py",
    "kernels/triton/test_machine_code.py",
    "integrations/trainer/test_resume.py",
    "checkpoint/async_save/test_distributed.py",
    "test_package.py::test_a_wheel_built_from_the_sdist_runs_elsewhere_and_imports_quietly",
    "test_package.py::test_a_git_url_installs_every_source_file",
    "checkpoint/async_save/test_manifest.py::test_a_kill_between_any_two_file_operations_leaves_a_complete_checkpoint",
    "kernels/cpu/test_runtime.py",
    "integrations/test_torch_export.py",
    "kernels/triton/test_decoding_machine_code.py",
    "kernels/triton/test_launcher.py",
    "tensors/int8/test_weight.py::test_one_compiled_graph_serves_any_length",
    "tensors/int8/test_weight.py::test_a_transformer_compiles_whole",
    "distributed/test_optimizers.py",
    "checkpoint/async_save/test_ranks_that_differ.py",
    "kernels/triton/test_gpu_benchmark.py",
    "distributed/test_collectives.py::test_a_tensor_survives_any_distribution",
    "optim/test_interrupts.py",
    "checkpoint/async_save/test_model_parts.py",
    "formats/vllm_shards/test_compression.py::test_failed_worker_fails_the_command_and_changes_nothing",
    "integrations/test_wrapping.py::test_the_wraps_hold_wherever_qtensor_is_imported",
    "ops/test_validation.py::test_unusual_tensors_give_pytorchs_result_or_an_error",
    "formats/pretrained/test_saving.py::test_a_new_process_loads_a_folder_after_import_qtensor_and_fails_before",
    "distributed/test_routing.py",
    "test_bit_flips.py",
    "cli/test_resuming.py::test_changed_run_starts_afresh",
    "test_readme.py",
    "integrations/test_offloading.py::test_an_offloaded_model_is_quantized_as_a_resident_one",
    "formats/pretrained/test_one_format.py::test_without_qtensor_a_folder_is_refused_even_if_mismatches_are_ignored",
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


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A borrowed GPU machine lacks some of the dev extra. Files that need it must not stop `pytest -m gpu`."""
    report = yield
    missing = re.search(r"ModuleNotFoundError: .*", report.longreprtext)
    if missing and collector.config.option.markexpr == "gpu":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, missing[0])
    return report


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("huge") and os.environ.get("QTENSOR_HUGE_TESTS") != "1":
        pytest.skip("set QTENSOR_HUGE_TESTS=1")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    logging.getLogger("torch.__trace").handlers.clear()  # given pytest's handlers, PyTorch renders each graph as text


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """The libraries' millions of objects would make each full collection slow, and Trainer asks for many."""
    gc.set_threshold(20_000)
    gc.collect()
    gc.freeze()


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
