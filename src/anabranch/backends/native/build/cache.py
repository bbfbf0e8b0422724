"""Compiled code on disk, by key.

An entry is one file that starts with the digest of its contents and appears by an atomic rename. So processes need no
locks, and a damaged entry is just a miss. The cache is only ever an aid: when it cannot be used, builds still work.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from anabranch import forks, settings
from anabranch.backends.native.build import compiler
from anabranch.errors import Error

DEFAULT_MEGABYTES = 512
WORK_PREFIX = "anabranch-work-"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 24 * 3600
_refused: set[Path] = set()


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    used: float  # Seconds since the epoch.


def limit() -> int:
    """The most bytes that the entries may take together."""
    text = os.environ.get("ANABRANCH_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise Error(f"ANABRANCH_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


def folder(create: bool = True) -> Path | None:
    """Where the entries are, or None if there is no such place that only this user can write to."""
    if not compiler.IS_SUPPORTED:
        return None
    try:
        path = settings.cache_folder() / "native"
        if create:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except (OSError, RuntimeError):  # The latter when the user has no home.
        return None
    if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
        return path
    if path not in _refused:
        _refused.add(path)
        warnings.warn(f"compiled code is not cached, because other users can write to {path}", stacklevel=2)
    return None


@contextlib.contextmanager
def work_folder(place: Path | None) -> Iterator[Path]:
    """A temporary folder. Unlike `tempfile.TemporaryDirectory`, it is not removed when a forked child exits."""
    with forks.no_fork:  # `tempfile` has a lock.
        path, owner = Path(tempfile.mkdtemp(prefix=WORK_PREFIX, dir=place)).absolute(), os.getpid()
    try:
        yield path
    finally:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def get(key: str) -> bytes | None:
    """What was put under this key, a SHA-256 digest in hexadecimal, if it is still there and whole."""
    if (place := folder()) is None:
        return None
    try:
        stored = (place / key).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(place / key)
    contents = stored[_DIGEST_BYTES:]
    return contents if stored[:_DIGEST_BYTES] == _digest(key, contents) else None


def put(key: str, contents: bytes) -> None:
    if (place := folder()) is None:
        return
    with contextlib.suppress(OSError), work_folder(place) as work:
        with open(work / key, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(_digest(key, contents) + contents)
        os.replace(file.name, place / key)


def entries() -> list[Entry]:
    """The entries, from the least to the most recently used."""
    place, found = folder(create=False), []
    for path in place.iterdir() if place else ():
        if _ENTRY_NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):  # Another process may have removed it.
                status = path.stat()
                found.append(Entry(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def trim(size: int | None = None) -> list[Entry]:
    """Remove the least recently used entries until the rest fit in `size` bytes, by default the limit. Gives them."""
    found, removed = entries(), []
    excess = sum(entry.size for entry in found) - (limit() if size is None else size)
    for entry in found:
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            entry.path.unlink()
            removed.append(entry)
        excess -= entry.size
    place = folder(create=False)
    for work in place.glob(f"{WORK_PREFIX}*") if place else ():  # Left by processes that were killed.
        with contextlib.suppress(OSError):
            if time.time() - work.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(work)
    return removed


def clear() -> list[Entry]:
    """Remove every entry, and give them. Programs that are loaded keep running."""
    return trim(-1)
