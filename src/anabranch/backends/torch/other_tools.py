"""PyTorch's tools that watch or transform each operation. They see none of those that a graph runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anabranch.errors import Error
from anabranch.torchlib import private

hide_from_compile = private.hide_from_dynamo


def refuse(what: str) -> None:
    if tool := private.active_tool():
        raise Error(
            f"{what} cannot run under {tool}\nhint: make the whole call there, of the plain function or its `ab.jit`"
        )


def unless_active(attempt: Callable[[Sequence[Any]], Any]) -> Callable[[Sequence[Any]], Any]:
    """The attempt, which gives None while any of them may be active."""
    a, b, c, d = private.TRANSFORMS, private.TRACING, private.DISPATCH_MODES, private.FUNCTION_MODES
    slots, level = private.FORWARD_MODE
    return lambda inputs: None if a() or b() or c() or d() or slots.get(level, -1) >= 0 else attempt(inputs)
