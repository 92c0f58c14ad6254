"""Gathering each rank's result, so that an error on one rank is raised on all and none hangs."""

import builtins
import contextlib
import io
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F

from .._compat import private

object_collective_device = private("torch.distributed.distributed_c10d:_get_object_coll_device")

T = TypeVar("T")


class RankFailure(Exception):
    """An error of the lowest rank that failed.

    Args:
        rank: That rank, within the group.
        description: The error's class name and message.
        base: The name of its nearest built-in class.
        arguments: What to construct `base` with: the errno and its text, or else the message.
    """

    def __init__(self, rank: int, description: str, base: str, arguments: tuple[Any, ...]) -> None:
        super().__init__(f"rank {rank}, with {description}")
        self.rank = rank
        self._base = base
        self._arguments = arguments

    def rebuild(self) -> Exception:
        """Recreate an `OSError` with its built-in class, errno and message. Any other error is a `RuntimeError`."""
        base = getattr(builtins, self._base)
        return (base if issubclass(base, OSError) else RuntimeError)(*self._arguments)


def on_every_rank(function: Callable[[], T], group: dist.ProcessGroup | None, task: str = "Calibration") -> list[T]:
    """Run a step of `task` and gather its results. A rank that fails raises its own error, and the others name it."""
    try:
        result = function()
    except Exception as error:
        with contextlib.suppress(RankFailure):
            gather_results(error, group)
        raise
    try:
        return gather_results(result, group)
    except RankFailure as failure:
        raise RuntimeError(f"{task} failed on {failure}") from None


def gather_results(result: T | Exception, group: dist.ProcessGroup | None = None) -> list[T]:
    """All-gather tensors and plain containers. If any rank passes an exception, all ranks raise `RankFailure`."""
    replies = _all_gather((None, _describe(result)) if isinstance(result, Exception) else (result, None), group)
    for rank, (_, error) in enumerate(replies):
        if error:
            raise RankFailure(rank, *error)
    return [value for value, _ in replies]


def _describe(error: Exception) -> tuple[str, str, tuple[Any, ...]]:
    """Reduce an error to the plain values that `RankFailure` takes."""
    base = next(cls for cls in type(error).__mro__ if getattr(builtins, cls.__name__, None) is cls)
    arguments: tuple[Any, ...] = (str(error),)
    if isinstance(error, OSError) and isinstance(error.errno, int):
        arguments = int(error.errno), str(error.strerror)
    return f"{type(error).__name__}: {error}", base.__name__, arguments


def _all_gather(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Like `all_gather_object`, but unpickles with `weights_only=True`, and needs no process group."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return [value]
    device = object_collective_device(group)
    file = io.BytesIO()
    torch.save(value, file)
    data = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8).to(device)
    lengths = [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(dist.get_world_size(group))]
    dist.all_gather(lengths, torch.tensor([len(data)], device=device), group)
    parts = [data.new_empty(int(max(lengths))) for _ in lengths]
    dist.all_gather(parts, F.pad(data, (0, len(parts[0]) - len(data))), group)
    payloads = (part[: int(length)].cpu().numpy().tobytes() for part, length in zip(parts, lengths, strict=True))
    return [torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True) for payload in payloads]
