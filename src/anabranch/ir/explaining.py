"""The text of a refusal: its cause, the calls that led there, and a remedy that is in the user's reach."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
import traceback

from anabranch.ir.graph import Location

EAGER_REMEDY = "move this into a function marked with `ab.eager`"
_FALLBACK = "pass `fallback=True` to `ab.jit`"
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](\w+)")
_OWN_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, sysconfig.get_path("stdlib") + os.sep, "<frozen")


class FromOutside(str):
    """A remedy that needs no change to the code that is refused."""


def _package(file: str) -> str | None:
    """The installed package that has this file."""
    found = _INSTALLED.match(file)
    return found and found[1]


def is_in_library(location: Location | None) -> bool:
    return location is not None and _package(location.file) is not None


def _is_users(file: str) -> bool:
    return not _package(file) and not file.startswith(_OWN_FILES)


def _call_from_python() -> Location | None:
    """The user's line that is running while the capture is made."""
    frames = traceback.walk_stack(sys._getframe())
    return next((Location(f.f_code.co_filename, line) for f, line in frames if _is_users(f.f_code.co_filename)), None)


def _around_library(stack: list[Location], can_fall_back: bool) -> str | None:
    """A remedy if the refused code is a library's. PyTorch and Python count as part of the line that calls them."""
    start = max((depth + 1 for depth, place in enumerate(stack) if _is_users(place.file)), default=0)
    package = next((name for place in stack[start:] if (name := _package(place.file)) not in (None, "torch")), None)
    if package is None:
        return None
    call = stack[start - 1] if start else _call_from_python()
    where = f"this is inside `{package}`" + (f", which you call at {call}" if call else "")
    if start:
        remedy = "make that call through `ab.eager`, as in `ab.eager(function)(...)`"
    else:
        remedy = "compile only the parts of it that do not get here, such as its submodules"
    return f"{where}; {remedy}" + (f", or {_FALLBACK}" if can_fall_back else "")


def _hint(remedy: str, stack: list[Location], can_fall_back: bool) -> str:
    if isinstance(remedy, FromOutside):
        return remedy
    if around := _around_library(stack, can_fall_back):
        return around
    if remedy != EAGER_REMEDY:
        return remedy
    if not stack:  # It is an argument or the result, and so there is no line to move.
        remedy = "pass and return only tensors, numbers, strings and containers of them"
    return f"{remedy}, or {_FALLBACK}" if can_fall_back else remedy


def explain(cause: str, remedy: str, location: Location | None, can_fall_back: bool = False) -> str:
    """Only `jit` can fall back to eager calls, and only before the graph runs."""
    lines, stack = [cause], location.stack() if location else []
    for place in stack if len(stack) <= 24 else stack[:8] + stack[-16:]:
        lines.append(f"  {place}, in {place.function}")
        if text := linecache.getline(place.file, place.line).strip():
            lines.append(f"    {place.line} | {text}")
    return "\n".join([*lines, f"hint: {_hint(remedy, stack, can_fall_back)}"])
