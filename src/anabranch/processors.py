"""How many processors this process may keep busy. Exported C has the same rules, in `export/files/processors.c`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def available() -> int:
    """The cores in the process's affinity, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, quota() or cores)


@functools.cache
def quota(root: Path = Path("/")) -> int | None:
    """The tightest CPU quota of this process's control groups and those above them, rounded up to whole cores."""
    found = []
    for words in _quotas_and_periods(root):
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):  # No limit is "max" or -1.
            found.append(-(-int(words[0]) // int(words[1])))
    return min(found, default=None)


def _quotas_and_periods(root: Path) -> Iterator[list[str]]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        group = PurePosixPath(name.lstrip("/"))
        # A container may see its own group at the top of the hierarchy, whatever its name is.
        for level in (group, *group.parents):
            if not controllers:
                yield _text(root / "sys/fs/cgroup" / level / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                folder = root / "sys/fs/cgroup/cpu" / level
                yield [_text(folder / f"cpu.cfs_{part}_us").strip() for part in ("quota", "period")]


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # The system has no control groups, or this one has no such limit.
        return ""
