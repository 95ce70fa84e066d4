"""The limits that this process's control groups set, under cgroup v1 or v2."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_SELF = Path("/proc/self")
_V1_CPU_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def usable_cores(process: Path = _SELF) -> int:
    """The cores that this process may run on, or its CPU limit if that is fewer."""
    cores = len(os.sched_getaffinity(0))
    for group in _groups("cpu", process):
        limit = _numbers(group, "cpu.max") or _numbers(group, *_V1_CPU_FILES)
        if limit and limit[0] > 0:
            cores = min(cores, math.ceil(limit[0] / limit[1]))
    return cores


def memory_limit(process: Path = _SELF) -> int | None:
    """In bytes. Where there is none, v1 gives a number beyond any machine's memory."""
    limits = [
        limit
        for group in _groups("memory", process)
        for limit in _numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes")
    ]
    return min(limits, default=None)


def _numbers(group: Path, *files: str) -> list[int]:
    """Empty if a file is missing, or says "max"."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for name in files for word in (group / name).read_text().split()]
    return []


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's group and of those above it, whose limits bind it too."""
    paths: dict[str, Path] = {}  # by controller, which is "" for v2
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _lines(process / "mountinfo"):
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2":
            own = paths.get("")
        elif kind == "cgroup" and controller in options.split(","):
            own = paths.get(controller)
        else:
            continue
        # A container sees only its own part of the tree, and may be told its path in the whole.
        below = own.relative_to(root) if own and own.is_relative_to(root) else Path()
        yield from (mount / folder for folder in (below, *below.parents))


def _lines(file: Path) -> list[str]:
    try:
        return os.fsdecode(file.read_bytes()).splitlines()
    except FileNotFoundError:  # the kernel has no control groups
        return []
