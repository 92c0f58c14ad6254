"""Output folders are written atomically, and existing files are never lost."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import qtensor
from qtensor.cli.inspect import inspect
from qtensor.formats.vllm_shards.writer import shard
from qtensor.io.atomic import replacing_folder
from tests.formats.helpers import contents
from tests.tiny_models import mlp


def test_folder_with_files_needs_overwrite_and_is_then_replaced_entirely(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "stale.safetensors").touch()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        qtensor.save(mlp(), tmp_path / "out")
    qtensor.save(mlp(), tmp_path / "out", overwrite=True)
    assert set(contents(tmp_path)) == {"out/qtensor_state.json", "out/qtensor_state.safetensors"}


@pytest.mark.parametrize("output", ["ascend", "ascend/../ascend", "link", "."])
def test_input_is_never_the_output(output, copy_of, tmp_path):
    source = copy_of("ascend")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(ValueError, match="is, or holds, the input"):
        shard(source, tmp_path / output, 2, overwrite=True)


@pytest.mark.parametrize(
    ("output", "message"), [(".", "working or home"), ("file", "not a folder"), ("file/out", "cannot be made")]
)
def test_path_that_cannot_become_a_folder_is_refused(output, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("mine")
    with pytest.raises((ValueError, OSError), match=message):
        qtensor.save(mlp(), output, overwrite=True)
    assert contents(tmp_path) == {"file": b"mine"}


def test_output_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "disk" / "out")
    qtensor.save(mlp(), tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "disk" / "out" / "qtensor_state.json").exists()


def test_lack_of_space_is_found_first(originals, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"needs 0\.2 MB, and its disk has 0\.1 MB free"):
        shard(originals / "ascend", tmp_path / "out", 2)
    assert not list(tmp_path.iterdir())


def test_second_writer_is_refused_and_does_not_disturb_the_first(tmp_path):
    with replacing_folder(tmp_path / "out", overwrite=True) as staged:
        (staged / "first").touch()
        with pytest.raises(FileExistsError, match="Another process is writing"):
            qtensor.save(mlp(), tmp_path / "out")
    assert set(contents(tmp_path)) == {"out/first"}


def test_failure_halfway_leaves_the_old_folder(tmp_path):
    qtensor.save(mlp(), tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt), replacing_folder(tmp_path / "out", overwrite=True) as staged:
        (staged / "half").touch()
        raise KeyboardInterrupt
    assert contents(tmp_path) == before


def survives(step, action):
    """Run `action` in a child that gets SIGKILL just before its `step`th use of the file system."""
    if not (child := os.fork()):
        steps = itertools.count()

        def kill_at_step(event, arguments):
            is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if (
                event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
                and not is_read
                and next(steps) == step
            ):
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(kill_at_step)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


def looks_complete(folder):
    try:
        return bool(inspect(folder))
    except (ValueError, OSError):
        return False


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sigkill_at_any_step_leaves_the_old_or_the_new_and_a_rerun_recovers(originals, tmp_path):
    source, output = originals / "ascend", tmp_path / "place" / "out"
    shard(source, tmp_path / "old", 1)
    shard(source, tmp_path / "new", 2)
    old, new, seen = contents(tmp_path / "old"), contents(tmp_path / "new"), []
    for step in itertools.count():
        shutil.rmtree(output.parent, ignore_errors=True)
        shutil.copytree(tmp_path / "old", output)
        if survives(step, lambda: (torch.set_num_threads(1), shard(source, output, 2, overwrite=True))):
            break
        for folder in filter(looks_complete, filter(Path.is_dir, output.parent.rglob("*"))):
            assert contents(folder) in (old, new)
        with pytest.raises(KeyboardInterrupt), replacing_folder(output, overwrite=True):
            raise KeyboardInterrupt
        assert list(output.parent.iterdir()) == [output]
        seen.append([old, new].index(contents(output)))
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_url_is_refused_rather_than_made_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        qtensor.save(mlp(), "s3://bucket/model")
    assert not os.listdir()
    qtensor.save(mlp(), "run-12:30/model")
