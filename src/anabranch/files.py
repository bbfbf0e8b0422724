"""Writing files where the user may already have one."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from anabranch.errors import ExportError

_RECORD = ".exported"  # The digest and name of each file that an export wrote, as `sha256sum` lists them.
_ENTRY = re.compile(r"^([0-9a-f]{64})  ((?:src/)?\w[\w.]*)$", re.MULTILINE)

Contents = Sequence[bytes | memoryview]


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


def update_folder(folder: Path, contents: Mapping[str, Contents], starting_points: Collection[str]) -> None:
    """Put an export into a folder that may hold an earlier one, and the user's own work.

    Only files that are as an export left them are replaced or removed. If another is in the way, nothing is written,
    unless it is one of the `starting_points`, which then just stays.
    """
    record = folder / _RECORD
    ours = set(_ENTRY.findall(record.read_text(errors="replace"))) if record.exists() else set()
    wanted = {name: _digest(parts) for name, parts in contents.items()}
    names = [*wanted, *sorted({name for _, name in ours} - wanted.keys())]
    found = {name: _digest_of_file(folder / name) for name in names if (folder / name).exists()}
    changed = [name for name in wanted if found.get(name) != wanted[name]]  # So that make rebuilds nothing else.
    users = [name for name in changed if name in found and (found[name], name) not in ours]
    if taken := [name for name in users if not (ours and name in starting_points)]:
        raise ExportError(
            f"{', '.join(str(folder / name) for name in taken)}: edited, or not part of an earlier export\n"
            "hint: move or delete what is in the way, or choose another folder"
        )
    written = {(digest, name) for name, digest in wanted.items()}
    (folder / "src").mkdir(parents=True, exist_ok=True)
    _write_record(record, ours | written)  # An export that is cut short leaves files of both.
    for name in changed:
        if name not in users:
            with replacing(folder / name) as file:
                file.writelines(contents[name])
    for name in found.keys() - wanted.keys():
        if (found[name], name) in ours:
            (folder / name).unlink()
    _write_record(record, written)


def _digest(parts: Contents) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _digest_of_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_record(path: Path, entries: Iterable[tuple[str, str]]) -> None:
    write(path, "".join(f"{digest}  {name}\n" for digest, name in sorted(entries, key=lambda e: e[::-1])).encode())
