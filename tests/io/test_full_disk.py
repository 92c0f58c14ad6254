import errno
import os
import tempfile

import pytest
import torch

from qtensor.io.atomic import replacing, staging_folder, update_folder, write_folder
from qtensor.io.full_disk import naming_full_disk

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")


def in_a_file(path, write):
    with replacing(path) as staged:
        write(staged)


def in_a_staging_folder(path, write):
    with staging_folder(path, exclusive=False) as staged:
        write(staged)


def save_through_python(_):
    with open("/dev/full", "wb", buffering=0) as file:
        torch.save(torch.ones(9), file)


@pytest.mark.parametrize(
    "writer",
    [
        in_a_file,
        in_a_staging_folder,
        lambda path, write: write_folder(path, write, overwrite=False),
        lambda path, write: update_folder(path, write, ()),
    ],
)
def test_every_writer_names_the_full_disk_and_the_target(writer, tmp_path):
    with pytest.raises(OSError, match=rf"No space.*: the disk at /\S* is too full for {tmp_path}/out\.") as raised:
        writer(tmp_path / "out", save_through_python)
    assert raised.value.errno == errno.ENOSPC


def test_native_writer_is_blamed_on_the_disk_only_if_that_is_full(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError), naming_full_disk(tmp_path / "out"):
        torch.save(torch.ones(2**16), "/dev/full")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(OSError, match="too full"), naming_full_disk(tmp_path / "out"):
        torch.save(torch.ones(2**16), "/dev/full")
    with pytest.raises(ValueError, match="bad input"), naming_full_disk(tmp_path / "out"):
        raise ValueError("bad input")
