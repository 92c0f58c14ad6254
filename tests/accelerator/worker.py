"""A second pytest, which has the mock device, and runs the tests that the first one sends it."""

import atexit
import multiprocessing
import os
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

PLUGIN = "tests.accelerator.device"
TIMEOUT_SECONDS = 600


class Worker:
    def __init__(self, config):
        self._config = config
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        options = [f"--rootdir={config.rootpath}", f"--tb={config.option.tbstyle}"]
        self._process = context.Process(target=_serve, args=(theirs, options))
        self._process.start()
        theirs.close()

    def run(self, item):
        """Return the reports of a test's setup, call and teardown. Raises EOFError if the process is lost."""
        self._pipe.send((item.path, item.nodeid))
        if not self._pipe.poll(TIMEOUT_SECONDS):
            self._process.kill()
        restore = self._config.hook.pytest_report_from_serializable
        return [restore(config=self._config, data=data) for data in self._pipe.recv()]

    def close(self):
        self._pipe.close()
        self._process.join(TIMEOUT_SECONDS)
        self._process.kill()


def _serve(pipe, options):
    os.environ.pop("PYTEST_ADDOPTS", None)
    plugins = ["-p", PLUGIN, "-p", "no:cacheprovider"]
    pytest.main([str(Path(__file__).parent), "-qq", "--no-summary", *plugins, *options], plugins=[_Server(pipe)])
    atexit._run_exitfuncs()
    os._exit(0)  # PyTorch holds the kernels past Python's end, and other libraries would report that as their leak


class _Server:
    def __init__(self, pipe):
        self._pipe = pipe

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        previous = None
        while True:
            try:
                path, nodeid = self._pipe.recv()
            except EOFError:
                return True
            if previous is not None and previous.path != path:
                session._setupstate.teardown_exact(items[nodeid])
            previous = items[nodeid]
            # Naming its file as what comes next keeps the module's fixtures.
            reports = runtestprotocol(previous, log=False, nextitem=previous.getparent(pytest.Module))
            serialize = session.config.hook.pytest_report_to_serializable
            self._pipe.send([serialize(config=session.config, report=report) for report in reports])
