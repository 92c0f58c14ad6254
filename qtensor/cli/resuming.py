"""What `quantize` and `export` share: a run that goes on after a kill, and commits its result atomically."""

import argparse
import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..formats.ascend.schema import description_name
from ..formats.native.reader import MANIFEST
from ..formats.side_files import copy_files, left_out, side_files
from ..io.atomic import check_output_folder
from ..io.folders import CONFIG
from ..models.hf.model import GENERATION_CONFIG
from ..streaming.journal import Journal, open_journal
from ..streaming.streamed_model import StreamedModel
from .info import version
from .terminal import printable

_PACKAGE = Path(__file__).parent.parent
_IRRELEVANT = ("output", "overwrite", "model", "folder", "calibration")  # the last three count by what they hold


@contextlib.contextmanager
def resumable(arguments: argparse.Namespace, source: StreamedModel, disk: int, text: Any = None) -> Iterator[Journal]:
    """Open the journal of a run that needs `disk` bytes. On exit, commit its output and the source's other files."""
    output, overwrite, folder = arguments.output, arguments.overwrite, source.reader.folder
    states = _source_states(source)
    check_output_folder(output, overwrite=overwrite, inputs=[folder])
    with open_journal(output, _identity(arguments, source, text), overwrite=overwrite) as journal:
        name = printable(str(output))
        if journal.restart_reason:
            print(f"An unfinished run for {name} {journal.restart_reason}, so this one starts afresh.", flush=True)
        elif journal.nbytes:
            print(f"Resuming the unfinished run for {name} from its last finished block.", flush=True)
        check_output_folder(output, overwrite=overwrite, size=disk + source.inventory.nbytes - journal.nbytes)
        yield journal
        changed = [path for path, state in _source_states(source).items() if state != states[path]]
        if changed:
            raise ValueError(
                f"{changed[0]} changed during the run, so the result could mix two models, and was not kept. "
                "Run it again."
            )
        check_output_folder(output, overwrite=overwrite)  # while a failure still loses no work
        copy_files(folder, side_files(folder), journal.output)
    names = printable(", ".join(left_out(folder)))
    if names:
        print(f"Left out, as other copies of the weights, training state or hidden files: {names}")


def _source_paths(source: StreamedModel) -> list[Path]:
    """The weights, configs and code. A tokenizer counts by its tokens, and a log in the same folder not at all."""
    folder = source.reader.folder
    configs = (CONFIG, GENERATION_CONFIG, MANIFEST, description_name(folder))
    code = [name for name in side_files(folder) if name.endswith(".py")]
    others = [folder / name for name in (*configs, *code) if name]
    return [*source.reader.files.paths, *filter(Path.exists, others)]


def _source_states(source: StreamedModel) -> dict[Path, tuple[int, int]]:
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in source.reader.files.paths}


def _identity(arguments: argparse.Namespace, source: StreamedModel, text: Any) -> str:
    """A digest of all that the output depends on. qtensor counts by its code, which may change within a version."""
    stats = [(path.resolve(), path.stat()) for path in _source_paths(source)]
    parts = {
        "options": {name: value for name, value in vars(arguments).items() if name not in _IRRELEVANT},
        "files": [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats],
        "text": text,
        "versions": [torch.__version__, version("transformers")],
        "code": [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(_PACKAGE.rglob("*.py"))],
    }
    return hashlib.sha256(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()
