"""Refusing a run at its start if the machine has too little memory for it."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from ..streaming.footprint import RunFootprint
from .terminal import readable_size

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def check_memory(needed: int, device: torch.device, purpose: str, way_out: str) -> None:
    """Raise `MemoryError` unless `needed` more bytes can be had on `device`."""
    free = available_memory() if device.type == "cpu" else torch.accelerator.get_memory_info(device)[0]
    if needed > free:
        place = "memory" if device.type == "cpu" else f"memory on {device}"
        raise MemoryError(
            f"{purpose} needs {readable_size(needed)} of {place}, and {readable_size(max(0, free))} is free. {way_out}"
        )


def check_steps_fit(footprint: RunFootprint, device: torch.device, *, has_text: bool, smooths: bool = False) -> None:
    way_out = "Free some, or"
    if has_text or smooths:
        way_out = f"Free some, {'lower --sequence-length' if has_text else 'add --smooth false'}, or"
    for each in dict.fromkeys([device, torch.device("cpu")]):  # weights pass through the host
        check_memory(
            footprint.memory, each, f"The largest step, {footprint.largest_step},", f"{way_out} use a larger machine."
        )


def available_memory() -> int:
    """The host memory that this process can still take, within the limits of its container, its job and `ulimit`."""
    import psutil

    process = psutil.Process()
    used, free = process.memory_info(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        free += [limit - (used.rss - used.shared) for limit in _cgroup_limits()]
        limits = (process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data)
        free += [limit - taken for limit, taken in limits if limit != psutil.RLIM_INFINITY]
    return min(free)


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control groups and of their ancestors, in cgroup v2 and v1."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            path = _CGROUPS / controller / folder.relative_to("/") / name
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdecimal():
                yield int(limit)
