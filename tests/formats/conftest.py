import shutil
from pathlib import Path

import pytest
import torch

import qtensor
from tests.formats.helpers import quantized


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("originals"), quantized()
    qtensor.save(model, folder / "qtensor")
    shutil.copytree(Path(__file__).with_name("golden") / "model-v2", folder / "tree")
    qtensor.save(model, folder / "parts", max_part_size=100_000)
    qtensor.export(model, folder / "compressed-tensors")
    qtensor.export(model, folder / "ascend", "ascend", torch.float16)
    qtensor.export(model, folder / "indexed", max_part_size=100_000)
    return folder


@pytest.fixture
def copy_of(originals, tmp_path):
    """Return a function that copies one of the `originals`, for a test to modify."""
    return lambda name: shutil.copytree(originals / name, tmp_path / name)
