"""An entry of the list of slow tests that names nothing would put its test back in `make test` unnoticed."""

from pathlib import Path

from tests.conftest import SLOW


def exists(entry):
    file, _, function = entry.partition("::")
    path = Path(__file__).parent / file
    return path.is_file() and (not function or f"\ndef {function}(" in path.read_text())


def test_every_slow_entry_names_a_test():
    assert [entry for entry in SLOW if not exists(entry)] == []
