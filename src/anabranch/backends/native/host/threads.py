"""Setting up the C thread pool for this process."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

from anabranch import settings
from anabranch.errors import Error

_FORKED_WITHOUT_EXEC = 0x40  # Among the flags in /proc/self/stat.
_IMPORTED_IN = os.getpid()


def configure(pool: ctypes.CDLL) -> None:
    """Give the newly loaded pool its size, the test modes that the environment asks for, and PyTorch's threads."""
    pool.ab_set_threads(settings.get_num_threads())
    seed = os.environ.get("ANABRANCH_SHUFFLE") or "0"
    if not seed.isdecimal():
        raise Error(f"ANABRANCH_SHUFFLE must be a whole number, not {seed!r}")
    pool.ab_set_test_mode(os.environ.get("ANABRANCH_HAND_OFF") == "1", ctypes.c_uint64(int(seed)))
    if (openmp := _openmp()) is not None:
        pool.ab_use_openmp(openmp.GOMP_parallel, openmp.omp_get_max_threads, openmp.omp_get_thread_num)


def _openmp() -> ctypes.CDLL | None:
    """The GNU OpenMP library that PyTorch has loaded. Its threads do not survive a fork."""
    if sys.platform != "linux" or "torch" not in sys.modules:
        return None
    try:
        mapped = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        paths = sorted({line[line.index("/") :] for line in mapped if "/libgomp" in line})
        paths.sort(key=lambda path: "torch" not in path)
        return ctypes.CDLL(paths[0], os.RTLD_NOLOAD) if paths and not _forked() else None
    except OSError:
        return None


def _forked() -> bool:
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC) or os.getpid() != _IMPORTED_IN
