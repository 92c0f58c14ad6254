import threading
import warnings

import pytest

from qtensor.checkpoint.async_save import checkpointer, writer


@pytest.fixture
def disk(monkeypatch):
    """Do the worker's part on the checkpointer's thread, since a worker takes seconds to start.

    Writing waits while `disk.ready` is clear, and raises `disk.error` if there is one.
    """

    class Disk:
        ready, error = threading.Event(), None

        def __init__(self, rendezvous):
            pass

        def write(self, job):
            assert self.ready.wait(60), "training waits for a save"
            if failure := self.error or writer.write(job):
                raise failure

        def stop(self):
            pass

    Disk.ready.set()
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    monkeypatch.setattr(checkpointer, "Worker", Disk)
    yield Disk
    Disk.ready.set()
