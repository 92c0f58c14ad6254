import pytest


@pytest.fixture
def device(backend, monkeypatch):
    """The device on which the public API runs on Triton."""
    if backend.name != "triton":
        pytest.skip("needs a GPU, or runs in the interpreter's process")
    monkeypatch.setenv("QTENSOR_BACKEND", "triton")
    return backend.device
