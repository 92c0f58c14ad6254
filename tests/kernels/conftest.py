"""The conformance suite: a test that takes `backend` runs on each backend that this process can use."""

from unittest import mock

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


@pytest.fixture(scope="session", autouse=INTERPRETED)
def quick_device_functions():
    """The interpreter patches all of `triton.language` anew for each call of a device function. Once is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call, called = InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function in called:
            return function.rewrite()(*arguments, **options)
        called.add(function)
        return patch_and_call(function, *arguments, **options)

    with mock.patch.object(InterpretedFunction, "__call__", call):
        yield


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    """On a GPU, each of the many random shapes would otherwise compile and time all candidates."""
    monkeypatch.setenv("QTENSOR_AUTOTUNE", "0")
