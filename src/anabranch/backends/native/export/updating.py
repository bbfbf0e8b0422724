"""Puts an export into a folder that may hold an earlier one, and the user's own work."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from anabranch import files
from anabranch.errors import ExportError

RECORD = ".exported"  # The digest and the name of each file that an export wrote, as `sha256sum` lists them.
_ENTRY = re.compile(r"^([0-9a-f]{64})  ((?:src/)?\w[\w.]*)$", re.MULTILINE)
_STARTING_POINTS = ("example.c",)  # Users make these their own, and they suit any export.

Contents = Sequence[bytes | memoryview]


def update(folder: Path, contents: Mapping[str, Contents]) -> None:
    """Replace or remove only the files that are as an export left them. Nothing is written if another is in the way."""
    record = folder / RECORD
    ours = set(_ENTRY.findall(record.read_text(errors="replace"))) if record.exists() else set()
    wanted = {name: _digest(parts) for name, parts in contents.items()}
    names = [*wanted, *sorted({name for _, name in ours} - wanted.keys())]
    found = {name: _digest_of_file(folder / name) for name in names if (folder / name).exists()}
    changed = [name for name in wanted if found.get(name) != wanted[name]]  # So that make rebuilds nothing else.
    users = [name for name in changed if name in found and (found[name], name) not in ours]
    if taken := [name for name in users if not (ours and name in _STARTING_POINTS)]:
        raise ExportError(
            f"{', '.join(str(folder / name) for name in taken)}: edited, or not part of an earlier export\n"
            "hint: move or delete what is in the way, or choose another folder"
        )
    written = {(digest, name) for name, digest in wanted.items()}
    (folder / "src").mkdir(parents=True, exist_ok=True)
    _write_record(record, ours | written)  # An export that is cut short leaves files of both.
    for name in changed:
        if name not in users:
            with files.replacing(folder / name) as file:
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
    files.write(
        path, "".join(f"{digest}  {name}\n" for digest, name in sorted(entries, key=lambda e: e[::-1])).encode()
    )
