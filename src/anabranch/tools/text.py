"""How the tools name places and lay out their reports."""

from __future__ import annotations

import functools
import importlib.util
import os
import sysconfig
from collections.abc import Sequence

from anabranch.ir import Location

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


@functools.cache
def _own_folders() -> tuple[str, ...]:
    specs = (importlib.util.find_spec(name) for name in ("anabranch", "torch"))
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)


def is_internal(file: str) -> bool:
    """Whether the file belongs to PyTorch or to Anabranch. A line of `nn.Linear` tells a user nothing."""
    return file.startswith(_own_folders())


def is_library(file: str) -> bool:
    """Whether the file is installed code, and not the user's own."""
    return file.startswith(_INSTALLED) or is_internal(file)


@functools.lru_cache(maxsize=4096)
def users_line(location: Location) -> Location:
    """The innermost line of the call chain that is not internal, without its callers."""
    found = next((place for place in reversed(location.stack()) if not is_internal(place.file)), location)
    return Location(found.file, found.line, found.function)


def short(location: Location | None) -> str:
    return f"{os.path.basename(location.file)}:{location.line}" if location else "?"


def table(rows: Sequence[Sequence[str]], numbers: int = 0) -> str:
    """Aligned columns, the first `numbers` of them to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([(x.rjust if at < numbers else x.ljust)(widths[at]) for at, x in enumerate(row)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"
