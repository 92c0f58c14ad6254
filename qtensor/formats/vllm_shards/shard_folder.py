"""A folder of per-rank shards: its names, its manifest, and `load_shard`."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...io import checksums
from ...io.checksums import FileRecords
from ...io.folders import DAMAGE_HINT, existing_folder, parsing, write_json
from ...io.safetensors_reader import TensorFiles, TensorSpec
from ...io.safetensors_writer import PartWriter
from ..reader import StoredFolder

FORMAT, VERSION, MANIFEST = "qtensor.shards", 2, "qtensor_shards.json"


def part_name(rank: int | str, part: int | str) -> str:
    return f"model-rank-{rank}-part-{part}.safetensors"


def has_shards(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(part_name("*", "*")))


def rank_writer(folder: Path, rank: int, specs: dict[str, TensorSpec], max_part_size: int) -> PartWriter:
    return PartWriter(folder, lambda part, _: part_name(rank, part), specs, max_part_size)


def load_shard(folder: str | os.PathLike[str], rank: int, world_size: int) -> dict[str, Tensor]:
    """Read one rank's tensors from the output of `qtensor shard`. No other rank's file is opened.

    Args:
        folder: The folder of shards.
        rank: The tensor-parallel rank.
        world_size: The number of ranks, which must be the one that the folder was sharded for.

    Returns:
        The rank's state dict, under vLLM's names.
    """
    shards = ShardFolder(existing_folder(folder))
    if world_size != shards.world_size:
        raise ValueError(
            f"{shards.folder} holds shards for {shards.world_size} ranks, not {world_size!r}. "
            f"Shard the model again with --tensor-parallel-size {world_size}."
        )
    if not isinstance(rank, int) or not 0 <= rank < world_size:
        raise ValueError(f"rank={rank!r} is not one of {world_size} ranks. Use 0 to {world_size - 1}.")
    files = shards.files_of(rank)
    return {key: files.read(key) for key in files.specs}


class ShardFolder(StoredFolder):
    """A folder of shards. Each rank's files are verified when they are opened. `files` are those of rank 0."""

    world_size: int

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        if has_shards(folder) and not (folder / MANIFEST).exists():  # another tool's
            raise self.not_whole_error(folder)
        manifest = checksums.read_manifest(folder, MANIFEST, VERSION)
        with parsing(folder / MANIFEST):
            self.version = manifest["version"]
            self.source_format = manifest["source_format"]
            self.format = f"{self.source_format} shards"
            self._configs: dict[str, str] = {**manifest.get("configs", {})}
            self._schemes: dict[str, int] = {**manifest["int8_layers"]}
            self._ranks: list[FileRecords] = [{**records} for records in manifest["ranks"]]
        if not self._ranks:
            raise ValueError(f"{folder / MANIFEST} lists no ranks. {DAMAGE_HINT}")
        self.world_size = len(self._ranks)

    @staticmethod
    def not_whole_error(folder: Path) -> ValueError:
        return ValueError(
            f"{folder} holds per-rank shards, not a whole model. Use the checkpoint that they were made from, "
            "or read a rank of those that `qtensor shard` wrote with qtensor.load_shard."
        )

    @functools.cached_property
    def files(self) -> TensorFiles:  # type: ignore[override]
        return self.files_of(0)

    def verify(self) -> list[str]:
        self.verify_configs()
        for rank in range(1, self.world_size):
            self.files_of(rank)
        return ["checksums"]

    def weight_paths(self) -> list[Path]:
        return [self.folder / name for records in self._ranks for name in records]

    def scheme_counts(self) -> Mapping[str, int]:
        return self._schemes

    def verify_configs(self) -> None:
        """Verify the files that an engine builds the model from. Version 1 has no checksums of them."""
        checksums.check_configs(self.folder, self._configs, "edit the unsharded checkpoint, and shard it again")

    def files_of(self, rank: int) -> TensorFiles:
        for path in self.folder.glob(part_name(rank, "*")):
            if path.name not in self._ranks[rank]:
                raise ValueError(f"{path} is not in {MANIFEST}, yet vLLM would load it. Move it away.")
        with parsing(self.folder / MANIFEST):
            return TensorFiles.verified(self.folder, self._ranks[rank])


def write_manifest(
    folder: Path, source: str, schemes: dict[str, int], ranks: list[FileRecords], configs: dict[str, dict[str, Any]]
) -> None:
    """Write the manifest, and then the JSON files in `configs`."""
    contents = {"format": FORMAT, "version": VERSION, "source_format": source, "int8_layers": schemes, "ranks": ranks}
    contents["configs"] = {name: checksums.json_checksum(config) for name, config in configs.items()}
    checksums.write_manifest(folder / MANIFEST, contents)
    for name, config in configs.items():
        write_json(folder / name, config)
