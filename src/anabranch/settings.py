"""Settings of the whole process."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from anabranch import processors
from anabranch.errors import Error

MAX_THREADS = 256
chosen_threads: int | None = None
fast_random = False


def set_num_threads(count: int) -> None:
    """Set how many threads both executors use."""
    global chosen_threads
    if type(count) is not int or not 1 <= count <= MAX_THREADS:
        raise ValueError(f"the number of threads is an int from 1 to {MAX_THREADS}, not {count!r}")
    chosen_threads = count


def get_num_threads() -> int:
    """What `set_num_threads` set, else `ANABRANCH_THREADS`, else what PyTorch and the system allow."""
    if chosen_threads is not None:
        return chosen_threads
    text = os.environ.get("ANABRANCH_THREADS")
    if not text:
        return min(processors.available(), library_thread_limit() or MAX_THREADS, MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise Error(f"ANABRANCH_THREADS must be a number from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


def library_thread_limit() -> int | None:
    """PyTorch's number of threads, which starts from `OMP_NUM_THREADS`. Where PyTorch is not in use, that variable."""
    if ask := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return ask()
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


def set_fast_random(enabled: bool) -> None:
    """Let native code draw from its own generator, which threads can share. Its numbers are not eager's."""
    global fast_random
    if type(enabled) is not bool:
        raise TypeError(f"set_fast_random takes True or False, not {enabled!r}")
    fast_random = enabled


def is_disabled() -> bool:
    """Whether `jit` is to leave its target as it is."""
    return os.environ.get("ANABRANCH_DISABLE", "") not in ("", "0")


def builds_in_background() -> bool:
    """Whether better code is built while calls go on. If not, the call that earns it waits."""
    return os.environ.get("ANABRANCH_BACKGROUND") != "0"


def cache_folder() -> Path:
    """Where compiled code is kept."""
    chosen = os.environ.get("ANABRANCH_CACHE")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "anabranch")).expanduser()
