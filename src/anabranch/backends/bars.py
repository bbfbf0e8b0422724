"""The progress bars of the calls that are running. The graph knows each by a number, and sends it messages."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_OPEN: ContextVar[dict[int, Any]] = ContextVar("bars")
_POSITION = "anabranch_position"  # How many items the loop over a bar has finished.


@contextlib.contextmanager
def closing() -> Iterator[None]:
    """Around a call. Its bars end with it, as they do when Python drops them."""
    bars: dict[int, Any] = {}
    token = _OPEN.set(bars)
    try:
        yield
    finally:
        _OPEN.reset(token)
        for bar in reversed(bars.values()):
            bar.close()


def carry_out(handle: Any, action: str, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """The handle is a number, a bar from outside the call, or their class. `file` may be the name of a stream."""
    bars = _OPEN.get()
    if action in ("open", "write") and type(options.get("file")) is str:
        options["file"] = getattr(sys, options["file"])
    if action == "open":
        cls, count, *rest = args
        bars[handle] = cls(None if count is None else range(count), *rest, **options)
        return
    bar = bars.get(handle) if type(handle) is int else handle
    if bar is None:
        return  # It is closed.
    if action == "reach":
        if steps := args[0] - getattr(bar, _POSITION, 0):
            bar.update(steps)
            setattr(bar, _POSITION, args[0])
    elif action == "set":
        setattr(bar, *args)
    else:
        getattr(bar, action)(*args, **options)
    if action == "close":
        bars.pop(handle, None)
