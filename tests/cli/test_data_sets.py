from pathlib import Path

import datasets
import pytest

from qtensor.cli import limits
from qtensor.cli.documents import Chat
from qtensor.cli.text_files import read_documents

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}]
IDS = [[number, number + 1] for number in range(100)]


@pytest.fixture
def hub(monkeypatch):
    """A hub with one data set, which streams. The list gets each request."""
    requests = []

    def load_dataset(name, subset, *, split, streaming):
        requests.append((name, subset, split))
        if name != "someone/ids-2.5":
            raise ConnectionError("no such data set")
        stream = datasets.Dataset.from_dict({"input_ids": IDS}, split="train").to_iterable_dataset()
        stream._split = "train"
        stream.info.splits = datasets.SplitDict()
        stream.info.splits.add(datasets.SplitInfo("train", num_bytes=2000))
        return stream if split else datasets.IterableDatasetDict(test=None, train_sft=stream)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return requests


def test_saved_folder_is_read_in_any_format_that_it_was_given(tmp_path):
    datasets.Dataset.from_dict({"input_ids": IDS, "image": [b"\0"] * 100}).with_format("torch").save_to_disk(tmp_path)
    assert list(read_documents(tmp_path)) == IDS
    assert list(read_documents(next(tmp_path.glob("*.arrow")))) == IDS


def test_saved_splits_give_the_training_one(tmp_path):
    splits = {"test": {"text": ["no"]}, "train": {"messages": [MESSAGES]}}
    datasets.DatasetDict({name: datasets.Dataset.from_dict(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path
    )
    assert list(read_documents(tmp_path)) == [Chat(MESSAGES, {})]


def test_clone_of_a_repository_gives_its_training_files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name, text in {"README.md": "# Ours", "train.jsonl": '{"text": "a"}', "test.jsonl": '{"text": "b"}'}.items():
        (tmp_path / name).write_text(text)
    assert list(read_documents(tmp_path)) == ["a"]


@pytest.mark.parametrize(("suffix", "asked"), [("", (None, None)), (":en", ("en", None)), ("::test", (None, "test"))])
def test_hub_name_is_streamed_with_its_subset_and_split(suffix, asked, hub):
    assert list(read_documents(Path(f"someone/ids-2.5{suffix}"))) == IDS
    assert hub == [("someone/ids-2.5", *asked)]


def test_hub_data_set_past_the_limit_is_refused_before_any_record(hub, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1999)
    with pytest.raises(ValueError, match="over the limit"):
        next(read_documents(Path("someone/ids-2.5")))


def test_only_what_could_be_a_name_is_asked_of_the_hub(hub):
    for path in ("data/absent.jsonl", "absent.txt.gz", "/data/absent", "../absent"):
        with pytest.raises(FileNotFoundError, match="is not a file"):
            next(read_documents(Path(path)))
    with pytest.raises(ValueError, match=r"not a file, and cannot be opened as a data set .*no such data set"):
        next(read_documents(Path("someone/absent")))
    assert len(hub) == 1
