"""The tests in this folder have two mock accelerators, "mock:0" and "mock:1".

A device cannot be unregistered, and changes what PyTorch does by default, so they run in one process of their own.
Both processes import their modules, so use the device only in tests and fixtures. To debug in one process:

    python -m pytest -p tests.accelerator.device tests/accelerator --pdb

The mock refuses mixed devices as CUDA does, and `usage.py` counts its kernels, syncs, copies and memory. qtensor runs
its reference kernels on it. It shows nothing of concurrent streams, graphs, IPC, NCCL or speed.
"""

from pathlib import Path

import pytest

from tests.accelerator.worker import PLUGIN, Worker

_WORKER = pytest.StashKey[Worker]()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    config = item.config
    if not item.path.is_relative_to(Path(__file__).parent) or config.pluginmanager.has_plugin(PLUGIN):
        return None
    if _WORKER not in config.stash:
        config.stash[_WORKER] = Worker(config)
        config.add_cleanup(config.stash[_WORKER].close)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    try:
        reports = config.stash[_WORKER].run(item)
    except (EOFError, ConnectionError):
        del config.stash[_WORKER]
        reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", "The mock's process was lost.", "call")]
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.fixture
def reference_kernels(monkeypatch):
    """Give the CPU the mock's kernels, for a comparison between the two. It also spares compiling the CPU's."""
    monkeypatch.setenv("QTENSOR_BACKEND", "reference")


@pytest.fixture
def mesh():
    """A mesh of one rank on "mock:0", for `fully_shard`."""
    import torch.distributed as dist
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("cpu:fake,mock:fake", store=FakeStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("mock", (1,))
    dist.destroy_process_group()
    _clear_sharding_prop_cache()
