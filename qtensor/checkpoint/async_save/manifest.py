"""The manifest that marks a folder as a checkpoint, and verifying a folder against it."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...io import checksums
from ...io.atomic import is_temporary
from ...io.checksums import FileRecords
from ...io.dcp_reader import DcpFolder
from ...io.folders import parsing

MANIFEST = "qtensor.json"
MANIFEST_VERSION = 3
BLOCK_BYTES = 64 * 2**20  # each has a checksum, so that ranks can share the one large file of a DDP run


class Contents(NamedTuple):
    """What a manifest says beside the list of files, since version 3."""

    run: list[str]  # the ids of the launches that led to this checkpoint. The last one wrote it.
    world_size: int | None = None
    base: dict[str, str | None] | None = None  # under trainable_only, the digest of each parameter that is left out
    extra: dict[str, int | None] | None = None  # the rank whose file outlines each entry. None if each has its own.


class CheckpointInfo(NamedTuple):
    """A checkpoint folder as its manifest describes it. Instances sort from oldest to newest."""

    sequence: int  # counts up within the parent folder, independent of names and clocks
    is_original: bool  # not renamed, a copy or a symlink
    folder: Path
    version: int
    files: FileRecords
    contents: Contents

    @property
    def ancestry(self) -> list[str]:
        """The earlier launches of a run that goes on from this checkpoint."""
        *earlier, launch = self.contents.run
        return [*earlier, f"{launch}@{self.sequence}"]

    def belongs_to(self, run: Sequence[str]) -> bool:
        launches = (launch.partition("@") for launch in run)
        writer = self.contents.run[-1]
        return any(name == writer and (not last or self.sequence <= int(last)) for name, _, last in launches)

    def check_sizes(self) -> None:
        with parsing(self.folder / MANIFEST):
            for name, record in self.files.items():
                checksums.file_of_size(self.folder, name, record)

    def check_contents(self, share: slice = slice(None), *, cached: bool = False) -> None:
        """Verify a share of the blocks. With `cached`, each is read only once while its file is not modified."""
        if self.version == 1:
            self.check_sizes()
            DcpFolder(self.folder).verify(share)
            return
        checksum = _cached_checksum if cached else checksums.file_checksum
        with parsing(self.folder / MANIFEST):
            for path, start, stop, expected in checksums.file_blocks(self.folder, self.files)[share]:
                if checksum(path, start, stop) != expected:
                    raise checksums.checksum_error(path)


def file_record(path: Path) -> dict[str, Any]:
    return checksums.file_record(path, BLOCK_BYTES)


def write_manifest(staged: Path, folder: Path, contents: Contents, known: FileRecords | None = None) -> None:
    """Record the files in `staged`, which is about to be committed as `folder`. Those in `known` are not read."""
    checkpoints, _ = list_checkpoints(folder.parent)
    manifest = {
        "version": MANIFEST_VERSION,
        "name": folder.name,
        "sequence": 1 + max((info.sequence for info in checkpoints), default=0),
        **contents._asdict(),
        "files": {path.name: (known or {}).get(path.name) or file_record(path) for path in sorted(staged.iterdir())},
    }
    checksums.write_manifest(staged / MANIFEST, manifest)


def read_manifest(folder: Path) -> CheckpointInfo:
    manifest = checksums.read_manifest(folder, MANIFEST, MANIFEST_VERSION)
    with parsing(folder / MANIFEST):
        version = manifest["version"]
        files = {**manifest["files"]}
        records = {name: {"size": size} for name, size in files.items()} if version == 1 else files
        is_original = manifest["name"] == folder.name and not folder.is_symlink()
        return CheckpointInfo(int(manifest["sequence"]), is_original, folder, version, records, _contents(manifest))


def _contents(manifest: dict[str, Any]) -> Contents:
    if manifest["version"] < 3:  # nothing says which others are of its run, so it is a launch of its own
        return Contents([checksums.json_checksum(manifest)])
    *earlier, launch = manifest["run"] or [None]
    base, extra = (None if manifest[key] is None else {**manifest[key]} for key in ("base", "extra"))
    return Contents([*map(str, earlier), str(launch)], manifest["world_size"], base, extra)


def verify_folder(folder: Path) -> None:
    read_manifest(folder).check_contents()


def list_checkpoints(parent: Path) -> tuple[list[CheckpointInfo], dict[str, str]]:
    """Return a folder's checkpoints from newest to oldest, and the error of each damaged manifest by folder name."""
    checkpoints, damaged = [], {}
    for folder in sorted(parent.iterdir()) if parent.exists() else ():
        try:
            if not is_temporary(folder):
                checkpoints.append(read_manifest(folder))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        except checksums.LaterVersionError:  # passing over it would resume from an older one
            raise
        except ValueError as error:
            damaged[folder.name] = str(error)
    return sorted(checkpoints, reverse=True), damaged


def _cached_checksum(path: Path, start: int, stop: int) -> str:
    status = path.stat()
    return _checksum_as_of(path, start, stop, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


@functools.lru_cache(maxsize=2**16)
def _checksum_as_of(path: Path, start: int, stop: int, _stamp: tuple[int, ...]) -> str:
    return checksums.file_checksum(path, start, stop)
