"""Gives the error of a run the frames that it would have had in eager, from the location of the node that failed."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from types import FunctionType, TracebackType

from anabranch.ir import Location

_OWN_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<anabranch")


def _template() -> Iterator[None]:
    """A generator has a frame before it has run, and that frame has no caller and points at no columns."""
    yield


def _file_to_show(file: str) -> str:
    """Whoever prints a traceback opens its files, and a saved program may name any path."""
    return file if file.endswith((".py", ">")) or file in linecache.cache else f"<{file}>"


def _entry(place: Location, inner: TracebackType | None) -> TracebackType:
    line, name = min(max(place.line, 1), 2**30), place.function
    code = _template.__code__.replace(
        co_filename=_file_to_show(place.file), co_name=name, co_qualname=name, co_firstlineno=line
    )
    return TracebackType(inner, FunctionType(code, {})().gi_frame, 0, line)


def through(location: Location | None, traceback: TracebackType | None) -> TracebackType | None:
    """The traceback with the frames of a location in place of the executor's. Those of Python that it called stay."""
    if location is None:
        return traceback
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(_OWN_FILES):
        traceback = traceback.tb_next
    for place in reversed(location.stack()):
        traceback = _entry(place, traceback)
    return traceback
