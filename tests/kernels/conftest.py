"""The conformance suite: a test that takes `backend` runs on each backend that this process can use."""

import pytest

from tests.kernels.backends import INTERPRETED, Backend


def _backends():
    if INTERPRETED:
        # numpy warns of the overflows that the tests ask for.
        quiet = pytest.mark.filterwarnings("ignore::RuntimeWarning")
        return [pytest.param(("triton", "cpu"), id="interpreter", marks=quiet)]
    return [pytest.param(("cpu", "cpu"), id="numba"), pytest.param(("triton", "cuda"), id="gpu", marks=pytest.mark.gpu)]


@pytest.fixture(scope="session", params=_backends())
def backend(request):
    return Backend(*request.param)


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    """On a GPU, each of the many random shapes would otherwise compile and time all candidates."""
    monkeypatch.setenv("QTENSOR_AUTOTUNE", "0")
