"""Writing files where the user may already have one."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def write(path: str | os.PathLike[str], contents: bytes) -> None:
    with replacing(path) as file:
        file.write(contents)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A seekable file whose contents become those of `path`, once all of them have been written.

    As after `open(path, "wb")`, what is there keeps its mode, owner, attributes and links, and must be writable.
    It is replaced by a rename where that keeps all those, so that readers see the old contents or the new.
    """
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):  # Such as a pipe or a device.
        with open(path, "wb") as stream, tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            shutil.copyfileobj(file, stream)
        return
    exists = os.path.lexists(target)
    if exists:
        open(path, "r+b").close()
    folder = Path(tempfile.gettempdir()) if exists and not os.access(target.parent, os.W_OK) else target.parent
    draft = folder / f".{target.name[:50]}.{secrets.token_hex(8)}.tmp"
    try:
        new = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if exists else 0o666))
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with new:
            yield new
            new.flush()
            os.fsync(new.fileno())
        if not exists:
            os.replace(draft, target)
        elif not _has_taken_the_place(draft, target):
            _overwrite(target, draft)
    finally:
        draft.unlink(missing_ok=True)


def _has_taken_the_place(draft: Path, target: Path) -> bool:
    old, new = target.stat(), draft.stat()
    if old.st_nlink > 1 or draft.parent != target.parent:
        return False
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
        shutil.copystat(target, draft)
        os.utime(draft)
        os.replace(draft, target)
    except OSError:  # The file has an owner that this user cannot give, or is a mount point.
        return False
    return True


def _overwrite(target: Path, draft: Path) -> None:
    """The part that makes the file longer goes first, so that a full disk leaves the old contents."""
    length = target.stat().st_size
    with open(draft, "rb") as source:
        try:
            with open(target, "ab") as file:
                source.seek(length)
                shutil.copyfileobj(source, file)
        except BaseException:
            os.truncate(target, length)
            raise
        with open(target, "r+b") as file:
            source.seek(0)
            shutil.copyfileobj(source, file)
            file.truncate()
            os.fsync(file.fileno())
