import errno
import gc
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from qtensor import fuse_, latest_checkpoint
from qtensor.checkpoint.async_save.history import prune
from qtensor.checkpoint.async_save.manifest import Contents, write_manifest
from qtensor.io.atomic import commit, staging_folder
from tests.checkpoint.helpers import build, names_in, save_in_process
from tests.formats.helpers import edit_manifest, flip_bit

GOLDEN = Path(__file__).parent.parent / "golden"
RUN = ["a launch"]
CONTENT = {".metadata": b"meta", "__0_0.distcp": b"data"}


def publish(folder, keep=None):
    """Do rank 0's part of a save, with placeholder files."""
    with staging_folder(folder, exclusive=False) as staged:
        for name, data in CONTENT.items():
            (staged / name).write_bytes(data)
        write_manifest(staged, folder, Contents(RUN))
        commit(staged, folder)
    if keep:
        prune(folder.parent, keep, RUN)
    return folder


def test_the_latest_is_the_last_written_whatever_the_names_and_the_clock_say(tmp_path):
    assert latest_checkpoint(tmp_path / "absent") is None and latest_checkpoint(tmp_path) is None
    for name in ("z", "step-10", "step-9"):
        publish(tmp_path / name)
    os.utime(tmp_path / "step-9", (0, 0))
    assert latest_checkpoint(str(tmp_path)) == tmp_path / "step-9"


@pytest.mark.parametrize("name", [*CONTENT, "qtensor.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 2)], ids=["missing", "truncated"])
def test_a_damaged_checkpoint_is_not_the_latest(name, damage, tmp_path):
    publish(tmp_path / "a")
    damage(publish(tmp_path / "b") / name)
    with pytest.warns(match="Passing over"):
        assert latest_checkpoint(tmp_path, verify=False) == tmp_path / "a"


def test_a_flipped_bit_is_passed_over_unless_verification_is_skipped(tmp_path):
    publish(tmp_path / "a")
    flip_bit(publish(tmp_path / "b") / "__0_0.distcp", 3)
    with pytest.warns(UserWarning, match=r"b/__0_0\.distcp does not match its checksum"):
        assert latest_checkpoint(tmp_path) == tmp_path / "a"
    assert latest_checkpoint(tmp_path, verify=False) == tmp_path / "b"


@pytest.mark.filterwarnings("ignore:Passing over")
def test_no_flip_in_the_manifest_turns_checking_off_or_stops_the_search(tmp_path):
    publish(tmp_path / "a")
    flip_bit(publish(tmp_path / "b") / "__0_0.distcp", 3)
    manifest = tmp_path / "b" / "qtensor.json"
    text = manifest.read_text()
    for field in ('"version": 3', '"checksum"', '"crc32"', '"block_size"'):
        for bit in range(8 * text.rindex(field), 8 * (text.rindex(field) + len(field))):
            flip_bit(manifest, bit)
            assert latest_checkpoint(tmp_path) == tmp_path / "a"
            flip_bit(manifest, bit)


def test_a_released_checkpoint_is_verified_by_its_archives_checksums(tmp_path):
    folder = shutil.copytree(GOLDEN / "checkpoint-v1", tmp_path / "a")
    assert latest_checkpoint(tmp_path) == folder
    flip_bit(folder / "__0_0.distcp", 8 * (folder / "__0_0.distcp").read_bytes().index(b"_rebuild_tensor"))
    with pytest.warns(UserWarning, match="does not match its checksum"):
        assert latest_checkpoint(tmp_path) is None


def test_checkpoint_v2_is_found_and_loads():
    state = {"model": {"weight": torch.zeros(1, 2)}, "extra": {"step": 0}}
    dcp.load(state, checkpoint_id=latest_checkpoint(GOLDEN / "v2"))
    assert (state["model"]["weight"].tolist(), state["extra"]) == ([[0.5, -2]], {"step": 7})


def test_keep_counts_only_intact_checkpoints(tmp_path):
    publish(tmp_path / "1")
    flip_bit(publish(tmp_path / "2") / "__0_0.distcp", 3)
    with pytest.warns(UserWarning, match="2 does not count towards keep"):
        prune(tmp_path, 1, RUN)
        publish(tmp_path / "3", keep=2)
        assert names_in(tmp_path) == ["1", "2", "3"]
    publish(tmp_path / "4", keep=2)
    assert names_in(tmp_path) == ["3", "4"]


def test_a_resumed_run_can_save_under_the_name_of_the_checkpoint_that_it_passed_over(tmp_path):
    buffer = fuse_(*build())
    flip_bit(save_in_process(buffer, tmp_path / "a") / "__0_0.distcp", 3)
    with pytest.warns(UserWarning, match=r"a was damaged, and is now .*a\.damaged-"):
        save_in_process(buffer, tmp_path / "a")
    assert latest_checkpoint(tmp_path) == tmp_path / "a" and len(names_in(tmp_path)) == 2


def test_a_checkpoint_from_a_later_version_is_not_passed_over(tmp_path):
    publish(tmp_path / "a")
    manifest = publish(tmp_path / "b") / "qtensor.json"
    edit_manifest(manifest, lambda content: content.update(version=4))
    with pytest.raises(ValueError, match=r"version 4.*Upgrade qtensor"):
        latest_checkpoint(tmp_path)


def test_keep_deletes_only_what_is_ours(tmp_path):
    shutil.copytree(publish(tmp_path / "1"), tmp_path / "copied")
    publish(tmp_path / "2").rename(tmp_path / "renamed")
    (publish(tmp_path / "3") / "notes.txt").write_text("mine")
    (tmp_path / "stock").mkdir()
    (tmp_path / "stock" / ".metadata").touch()
    (tmp_path / "log.txt").touch()
    (tmp_path / "link").symlink_to(publish(tmp_path / "4"))
    publish(tmp_path / "5", keep=2)
    assert names_in(tmp_path) == ["3", "4", "5", "copied", "link", "log.txt", "renamed", "stock"]
    assert names_in(tmp_path / "3") == ["notes.txt"]


def test_an_incomplete_checkpoint_does_not_count_towards_keep(tmp_path):
    publish(tmp_path / "1")
    (publish(tmp_path / "2") / ".metadata").unlink()
    with pytest.warns(UserWarning, match="is missing"):
        publish(tmp_path / "3", keep=2)
    assert "1" in names_in(tmp_path)


def test_a_save_takes_an_empty_folder_and_never_overwrites(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    buffer = fuse_(*build())
    save_in_process(buffer, tmp_path / "empty")
    for name in ("empty", "file"):
        with pytest.raises(FileExistsError, match="never overwrites"):
            save_in_process(buffer, tmp_path / name)
    assert latest_checkpoint(tmp_path) == tmp_path / "empty"


def test_a_live_writers_folder_is_left_alone(tmp_path):
    with staging_folder(tmp_path / "slow", exclusive=False) as staged:
        publish(tmp_path / "quick", keep=1)
        assert staged.is_dir()


def test_a_partial_folder_from_an_earlier_release_is_ignored_and_then_deleted(tmp_path):
    publish(tmp_path / "a")
    publish(tmp_path / "b").rename(tmp_path / f".qtensor-partial-{'0' * 32}")  # its files were at the top level
    assert latest_checkpoint(tmp_path) == tmp_path / "a"
    publish(tmp_path / "c")
    assert names_in(tmp_path) == ["a", "c"]


def die_at_call(number, folder):
    """Publish in a child that is killed at its `number`th system call. Return whether the save finished."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    gc.disable()  # an earlier test's process group would wait for threads that a child does not have
    calls = itertools.count()

    def count(frame, event, function):
        if event == "c_call" and function.__module__ in ("posix", "io", "_io") and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.setprofile(count)
        publish(folder, keep=1)
    finally:
        os._exit(0)


def die_at_every_call(root):
    outcomes = []
    for number in itertools.count(step=2):
        parent = root / str(number)
        publish(parent / "old")
        finished = die_at_call(number, parent / "new")
        outcomes.append(latest_checkpoint(parent).name)
        for visible in parent.glob("[!.]*"):
            assert {name: (visible / name).read_bytes() for name in CONTENT} == CONTENT
        publish(parent / "next", keep=1)
        assert names_in(parent) == ["next"]
        if finished:
            return outcomes


def test_a_kill_between_any_two_file_operations_leaves_a_complete_checkpoint(ranks, tmp_path):
    (outcomes,) = ranks.run(1, die_at_every_call, tmp_path)
    assert len(outcomes) > 20 and [name for name, _ in itertools.groupby(outcomes)] == ["old", "new"]


def test_everything_is_synced_before_the_folder_appears(tmp_path, monkeypatch):
    folder, synced = tmp_path / "a", {}
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.update({os.fstat(descriptor).st_ino: folder.exists()}))
    save_in_process(fuse_(*build()), folder)
    expected = {path.stat().st_ino: False for path in (folder, *folder.iterdir())}
    assert synced == expected | {tmp_path.stat().st_ino: True}


@pytest.mark.parametrize("failing_call", range(6))
def test_a_disk_that_reports_being_full_at_a_sync_publishes_and_deletes_nothing(failing_call, tmp_path, monkeypatch):
    buffer, calls = fuse_(*build()), itertools.count()
    save_in_process(buffer, tmp_path / "old")

    def fsync(descriptor):
        if next(calls) == failing_call:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"Cannot save .*new: No space left on device"):
        save_in_process(buffer, tmp_path / "new", keep=1)
    assert names_in(tmp_path) == ["old"]
