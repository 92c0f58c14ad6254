import os
from pathlib import Path

import pytest

from qtensor.io.atomic import replacing


def test_file_is_synced_before_its_rename_and_its_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "scales", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    with replacing(path) as staged:
        staged.write_text("new")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_url_is_refused_rather_than_made_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"), replacing(Path("gs://bucket/scales")):
        pass
    assert not os.listdir()
