"""Recording static attention scales inside a serving engine, whose ranks communicate only through files."""

import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from ..io.atomic import replacing
from ..quantization.attention_scales import SMALLEST_SCALE
from .scale_files import heads_of_rank, write_scales

_RUN_VERSION = 1  # of a run's folder. Recorders never join one of another version.

_log = logging.getLogger("qtensor.recorder")
_liveness_locks: dict[Path, BaseFileLock] = {}  # held until this process ends, however it ends


class ScaleRecorder:
    """Records the running maximum of what one layer caches on one tensor-parallel rank.

    Every `every` updates it writes its maximum to a part file. Once all layers and ranks of the run have written one,
    the parts are merged into the file at `path`. Recording is off if there is no path, and once that file exists.

    Args:
        layer: This layer's index.
        layers: The number of layers that record, or their indices if those have gaps.
        rank: This process's tensor-parallel rank.
        world_size: The number of tensor-parallel ranks.
        kv_heads: The model's number of KV heads. It is needed only if there are fewer than ranks.
        path: The file to write. Defaults to `$QTENSOR_SCALES_PATH`. The format is safetensors if the name ends in
            `.safetensors`, and `torch.save` otherwise.
        every: The number of updates between writes.
        run_id: A string that is the same on all ranks, and new for each run. Defaults to `$QTENSOR_RUN_ID`. Without
            one, a run is the ranks that are alive at the same time.

    Attributes:
        enabled: Whether this recorder is still recording.
    """

    def __init__(
        self,
        layer: int,
        layers: int | Sequence[int],
        *,
        rank: int = 0,
        world_size: int = 1,
        kv_heads: int | None = None,
        path: str | os.PathLike[str] | None = None,
        every: int = 100,
        run_id: str | None = None,
    ) -> None:
        self._layers = list(range(layers) if isinstance(layers, int) else layers)
        if layer not in self._layers:
            raise ValueError(f"layer={layer} is not among the layers that record, {self._layers}. List it in layers=.")
        if every < 1:
            raise ValueError(f"every={every} must be a number of updates, 1 or more.")
        heads_of_rank(kv_heads or world_size, rank, world_size)  # validates all three
        self._layer, self._rank, self._world_size, self._kv_heads = layer, rank, world_size, kv_heads
        self._every = every
        self._updates = 0
        self._peak: Tensor | None = None

        path = path or os.environ.get("QTENSOR_SCALES_PATH")
        self._path = Path(path or "").expanduser().absolute()
        if path and self._path.is_dir():
            raise IsADirectoryError(f"{self._path} is a folder. Give the path of the scale file to write.")
        self.enabled = bool(path) and not self._path.exists()
        if self.enabled:
            runs = self._path.with_name(f"{self._path.name}.parts")
            runs.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(runs / "lock")
            with self._lock:
                run_id = run_id or os.environ.get("QTENSOR_RUN_ID") or None
                self._parts = _join_run(runs, f"{layer}-{rank}", (self._layers, world_size), run_id)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Update the running maximum. Infinities and NaNs are ignored.

        Args:
            values: A `[..., heads, head size]` tensor of this rank's heads.
        """
        if not self.enabled or not values.numel():
            return
        if values.ndim < 2 or (self._peak is not None and values.shape[-2:] != self._peak.shape):
            shape = "heads, head size" if self._peak is None else ", ".join(map(str, self._peak.shape))
            raise ValueError(f"Layer {self._layer} records tensors of shape [..., {shape}], not {list(values.shape)}.")
        peak = values.reshape(-1, *values.shape[-2:]).abs().nan_to_num(0.0, 0.0).amax(dim=0).float()
        self._peak = peak if self._peak is None else torch.maximum(self._peak, peak)
        self._updates += 1
        if self._updates % self._every == 0:
            self.flush()

    def flush(self) -> None:
        """Write this recorder's part file now, and merge all parts if it was the last one missing."""
        if not self.enabled or self._peak is None:
            return
        peak = self._peak.cpu().contiguous()
        with self._lock:
            if self._path.exists():
                self.enabled = False
                return
            with replacing(self._part(self._layer, self._rank)) as staged:
                safetensors.torch.save_file({"peak": peak}, staged)
            written = len(list(self._parts.glob("layer-*")))
            expected = len(self._layers) * self._world_size
            progress = self._layer, self._rank, self._updates, written, expected
            _log.info("Layer %d, rank %d: %d updates. %d of %d parts are written.", *progress)
            if written == expected:
                self._merge()

    def _merge(self) -> None:
        scales = {}
        for layer in self._layers:
            parts = [safetensors.torch.load_file(self._part(layer, rank))["peak"] for rank in range(self._world_size)]
            if len({part.shape for part in parts}) > 1:
                shapes = [list(part.shape) for part in parts]
                raise ValueError(f"The ranks of layer {layer} recorded the shapes {shapes}. Pass only local heads.")
            peak = torch.cat(parts)
            if self._kv_heads is not None:
                if len(peak) != max(self._kv_heads, self._world_size):
                    raise ValueError(f"Layer {layer} recorded {len(peak)} heads in all, but kv_heads={self._kv_heads}.")
                peak = peak.unflatten(0, (self._kv_heads, -1)).amax(dim=1)
            scales[layer] = (peak / 127).clamp(min=SMALLEST_SCALE)
        write_scales(self._path, scales)
        shutil.rmtree(self._parts, ignore_errors=True)
        self.enabled = False
        _log.info("Wrote the scales of %d layers to %s.", len(scales), self._path)

    def _part(self, layer: int, rank: int) -> Path:
        return self._parts / f"layer-{layer}-rank-{rank}.safetensors"


def _join_run(runs: Path, slot: str, setup: object, run_id: str | None) -> Path:
    """Return this run's folder. Call this under a lock that all recorders share.

    Without a `run_id`, a run is the ranks that are alive together. A new one begins when none of them is left, or
    when a second recorder joins for the same `slot`, which names a layer and a rank.
    """
    stem = f"v{_RUN_VERSION}-{hashlib.sha256(repr((setup, run_id)).encode()).hexdigest()[:16]}"
    if run_id is not None:
        (runs / stem).mkdir(exist_ok=True)
        return runs / stem
    run = next((folder for folder in runs.glob(f"{stem}-*") if (folder / "open").exists()), None)
    if run is not None and ((run / f"{slot}.joined").exists() or not any(map(_is_held, run.glob("*.alive")))):
        (run / "open").unlink()
        shutil.rmtree(run, ignore_errors=True)
        run = None
    if run is None:
        run = runs / f"{stem}-{uuid.uuid4().hex[:8]}"
        run.mkdir()
        (run / "open").touch()
    (run / f"{slot}.joined").touch()
    if run not in {path.parent for path in _own_locks()}:
        lock = run / f"{os.getpid()}-{slot}.alive"
        _liveness_locks[lock] = FileLock(lock, thread_local=False)
        _liveness_locks[lock].acquire()
    return run


def _own_locks() -> list[Path]:
    """The locks that this process took. After a fork, the table also lists the parent's."""
    return [path for path in _liveness_locks if path.name.startswith(f"{os.getpid()}-")]


def _is_held(lock: Path) -> bool:
    if lock in _own_locks():
        return True
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True
