import itertools
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import qtensor
from qtensor.cli import main, resuming
from qtensor.io import atomic
from qtensor.streaming.journal import Journal
from qtensor.streaming.streamed_model import StreamedModel
from tests.formats.helpers import contents, edit_tensors, flip_bit


@pytest.fixture
def stops(monkeypatch):
    """Run the command until it has written a task's files, `commits` tasks after its start. Return its status."""

    def run(commits, *arguments, error=KeyboardInterrupt):
        commit, count = Journal._commit, itertools.count()

        def commit_or_stop(journal):
            if next(count) == commits:
                raise error
            commit(journal)

        with monkeypatch.context() as patch:
            patch.setattr(Journal, "_commit", commit_or_stop)
            return main(list(map(str, arguments)))

    return run


@pytest.fixture
def command(model_folder, flags):
    return ["quantize", model_folder, *flags, "--max-part-size", "150kB"]


def test_run_that_is_stopped_in_every_task_gives_the_same_bytes(command, stops, succeeds, tmp_path, capsys):
    printed = succeeds(*command, "-o", tmp_path / "whole")
    attempts = 1
    while stops(1, *command) == 130:
        assert not (tmp_path / "out").exists()
        attempts += 1
    assert attempts == 5 + 2 + 1 + 5  # the steps, the parts, their description, and the steps that measure them
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert capsys.readouterr().out.endswith(printed.partition("\n")[2].replace("whole", "out"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "text.txt", "whole"]


def test_finished_blocks_are_not_read_again_after_a_full_disk(command, stops, succeeds, model_folder, monkeypatch):
    assert stops(2, *command, error=OSError("No space left on device")) == 1
    read, names = StreamedModel.read, []

    def watched_read(self, keys):
        names.extend(keys if self.reader.files.folder == model_folder else ())
        return read(self, keys)

    monkeypatch.setattr(StreamedModel, "read", watched_read)
    assert "Resuming" in succeeds(*command)
    assert {name.split(".")[2] for name in names if ".layers." in name} == {"1"}


def other_option(folder):
    return ["--symmetric"]


def other_text(folder):
    (folder / "text.txt").write_text("w7 " + (folder / "text.txt").read_text())


def other_weights(folder):
    edit_tensors(folder / "model", lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(2))


def damaged_piece(folder):
    flip_bit(next(folder.glob(".out.resume/*layers.0*")), 8 * 40_000)


def linked_output(folder):
    (path := folder / ".out.resume" / "output").symlink_to(path.rename(folder / "elsewhere"))


@pytest.mark.parametrize("change", [other_option, other_text, other_weights, damaged_piece, linked_output])
def test_changed_run_starts_afresh(change, model_folder, flags, stops, succeeds, tmp_path):
    command = ["quantize", shutil.copytree(model_folder, tmp_path / "model"), *flags]
    stops(2, *command)
    command += change(tmp_path) or []
    assert "starts afresh" in succeeds(*command)
    succeeds(*command, "-o", tmp_path / "whole")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_log_in_the_source_folder_does_not_restart_the_run(model_folder, stops, succeeds, tmp_path):
    command = ["quantize", shutil.copytree(model_folder, tmp_path / "model"), "-o", tmp_path / "out"]
    stops(2, *command)
    (tmp_path / "model" / "nohup.out").write_text("Killed")
    assert "Resuming" in succeeds(*command)


def test_source_that_changes_during_the_run_is_refused(model_folder, fails, tmp_path, monkeypatch):
    source, commit = shutil.copytree(model_folder, tmp_path / "model"), Journal._commit
    monkeypatch.setattr(Journal, "_commit", lambda journal: (commit(journal), (source / "model.safetensors").touch()))
    assert "model.safetensors changed during the run" in fails("quantize", source, "-o", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_smoothing_strength_of_zero_is_not_taken_for_false(command, succeeds, tmp_path):
    succeeds(*command, "--dynamic", "--smooth", "0")
    assert len(qtensor.from_pretrained(tmp_path / "out").model.layers[0].mlp.up_proj.weight.smoothing.unique()) > 1


@pytest.mark.parametrize("is_killed", [False, True], ids=["Ctrl-C", "kill"])
@pytest.mark.parametrize(
    ("destination", "options"),
    [("new", []), ("old", []), ("out", []), ("out", ["--in-memory", "--format", "compressed-tensors"])],
    ids=["new", "old", "out", "in memory"],
)
def test_stop_at_each_of_the_last_renames_loses_no_work(
    destination, options, is_killed, model_folder, succeeds, tmp_path, monkeypatch
):
    command = ["quantize", model_folder, "--smooth", "false", *options, "--overwrite", "-o", tmp_path / "out"]
    succeeds(*command)
    expected, rename = contents(tmp_path / "out"), Path.rename

    def rename_or_stop(path, target):
        if target.name != destination:
            return rename(path, target)
        patch.undo()
        if is_killed:
            patch.setattr(atomic._StagingArea, "close", lambda area: area._lock.release())
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_or_stop)
        assert main(list(map(str, command))) == 130
    monkeypatch.setattr(StreamedModel, "read", None)
    assert "Resuming" in succeeds(*command)
    assert contents(tmp_path / "out") == expected and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_run_in_memory_resumes_with_its_report_once_it_is_written(command, succeeds, tmp_path, monkeypatch):
    printed = succeeds(*command, "--in-memory", "-o", tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(resuming, "copy_files", Mock(side_effect=KeyboardInterrupt))
        assert main([*map(str, command), "--in-memory"]) == 130
    monkeypatch.setattr(StreamedModel, "loaded", None)
    resumed = succeeds(*command, "--in-memory")
    assert resumed.splitlines()[2:] == printed.replace("whole", "out").splitlines()[2:] and "Perplexity" in resumed
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_output_may_have_the_longest_name(model_folder, stops, succeeds, tmp_path):
    command = ["quantize", model_folder, "--smooth", "false", "-o", tmp_path / ("a" * 255)]
    stops(2, *command)
    assert "Resuming" in succeeds(*command)
    assert [path.name for path in tmp_path.iterdir()] == ["a" * 255]
