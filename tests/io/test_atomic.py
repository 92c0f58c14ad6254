"""Staging folders, with no model in them. tests/formats and tests/checkpoint kill real saves at every step."""

import errno
import os

import pytest

from qtensor.io.atomic import commit, replacing, replacing_folder, set_aside, staging_folder, write_folder
from qtensor.io.folders import existing_folder

ABANDONED = f".qtensor-partial-{'0' * 32}"


def test_an_overwrite_that_was_killed_between_its_renames_is_undone(tmp_path):
    for name in ("old", "new"):
        (tmp_path / ".out.partial" / name).mkdir(parents=True)
        (tmp_path / ".out.partial" / name / "file").write_text(name)
    with pytest.raises(FileExistsError, match="is not empty"), replacing_folder(tmp_path / "out", overwrite=False):
        pass
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out" / "file").read_text() == "old"


def kill_between_renames(parent):
    for name in ("old", "new"):
        (parent / ".out.partial" / name).mkdir(parents=True)
        (parent / ".out.partial" / name / "file").write_text(name)
    (parent / "out").mkdir()  # as a restarted script does


def fail_to_save(folder):
    with pytest.raises(ZeroDivisionError):
        write_folder(folder, lambda _: 1 / 0, overwrite=True)


def test_the_old_folder_comes_back_over_an_empty_one(tmp_path):
    kill_between_renames(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"earlier folder is intact: move .*\.out\.partial/old back"):
        existing_folder(tmp_path / "out")
    fail_to_save(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out" / "file").read_text() == "old"


def test_the_old_folder_is_kept_beside_one_that_has_new_files(tmp_path):
    kill_between_renames(tmp_path)
    (tmp_path / "out" / "log").touch()
    with pytest.warns(UserWarning, match=r"earlier folder is now .*out\.recovered-"):
        fail_to_save(tmp_path / "out")
    assert [path.read_text() for path in tmp_path.glob("out.recovered-*/file")] == ["old"]
    assert os.listdir(tmp_path / "out") == ["log"]


@pytest.mark.parametrize("exclusive", [True, False])
def test_only_a_committed_folder_remains(exclusive, tmp_path):
    for name in ("dropped", "kept"):
        with staging_folder(tmp_path / name, exclusive=exclusive) as staged:
            (staged / "file").touch()
            if name == "kept":
                commit(staged, tmp_path / name)
    assert os.listdir(tmp_path) == ["kept"] and os.listdir(tmp_path / "kept") == ["file"]


def test_a_link_named_like_a_staging_area_is_not_followed(tmp_path):
    (tmp_path / "mine").mkdir()
    for name in (ABANDONED, ".out.partial"):
        (tmp_path / name).symlink_to(tmp_path / "mine")
    with staging_folder(tmp_path / "out", exclusive=False):
        pass
    with pytest.raises(FileExistsError, match="is a link"), staging_folder(tmp_path / "out", exclusive=True):
        pass
    assert (tmp_path / ABANDONED).is_symlink() and not os.listdir(tmp_path / "mine")


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS], ids=errno.errorcode.get)
def test_unique_areas_work_without_locks_and_leave_each_other_alone(code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with staging_folder(tmp_path / "slow", exclusive=False) as slow:
        with staging_folder(tmp_path / "quick", exclusive=False) as quick:
            commit(quick, tmp_path / "quick")
        commit(slow, tmp_path / "slow")
    assert sorted(os.listdir(tmp_path)) == ["quick", "slow"]


@pytest.mark.parametrize("stem", ["a" * 254, "é" * 127], ids=["ASCII", "two bytes each"])
def test_names_of_the_greatest_length_are_written_side_by_side(stem, tmp_path):
    first, second, file = (tmp_path / f"{stem}{number}" for number in range(3))
    with replacing_folder(first, overwrite=False), replacing_folder(second, overwrite=False), replacing(file) as staged:
        staged.touch()
    assert sorted(tmp_path.iterdir()) == [first, second, file]
    assert set_aside(first, first, "damaged").is_dir()
