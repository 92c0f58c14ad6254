"""The stages of `python -m benchmarks.gpu` that run whole models set themselves up on a device, with right results."""

import importlib

import pytest

from benchmarks.gpu.table import _SIZES


@pytest.mark.parametrize("stage", ["lora", "moe", "cache"])
def test_each_row_is_right_and_can_be_repeated(stage):
    pytest.importorskip("peft")
    _, toy_sizes = _SIZES[stage]
    (task,) = importlib.import_module(f"benchmarks.gpu.{stage}").tasks(*toy_sizes, "mock")
    for implementation in task.implementations:
        trial = implementation.set_up()
        trial.call()
        assert trial.error < 0.05 and trial.bytes_moved
        assert trial.error > 0 or not implementation.name.startswith("qtensor")
