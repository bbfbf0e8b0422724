"""`print` and `warnings.warn`: each becomes an `emit` node."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from anabranch.capture.builtins import text
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.world import patterns
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


class Stream:
    """`sys.stdout` or `sys.stderr`, whichever object that is when the graph runs."""

    def __init__(self, name: str) -> None:
        self.name = name

    def write(self, string: str) -> None:
        print(string, end="", file=self)

    def flush(self) -> None:
        pass


STREAMS = {name: Stream(name) for name in ("stdout", "stderr")}


def emit(m: Machine, channel: str, message: Any) -> None:
    pattern, leaves = patterns.of_value(m, message)
    ops.emit(*leaves, channel=channel, message=pattern)
    m.work += 1


def place_of(m: Machine, level: int = 1) -> tuple[str, int, str]:
    stack = m.location.stack() if m.location else []
    place = stack[max(len(stack) - level, 0)] if stack else None
    return (place.file, place.line, place.function.rpartition(".")[2]) if place else ("<graph>", 0, "")


@builtin(print)
def _print(m: Machine, *values: Any, sep: Any = None, end: Any = None, file: Any = None, flush: Any = False) -> None:
    sep, end, file = m.concrete(sep), m.concrete(end), m.concrete(file)
    if file is not None and not isinstance(file, Stream):
        raise Refusal("`print` writes to a file other than `sys.stdout` and `sys.stderr`")
    pieces = [part for value in values for part in (" " if sep is None else sep, text.formatted(m, value, "s"))]
    emit(m, file.name if file else "stdout", text.joined(m, [*pieces[1:], "\n" if end is None else end]))


@builtin(warnings.warn)
def _warn(m: Machine, message: Any, category: Any = None, stacklevel: int = 1, source: Any = None) -> None:
    message = m.concrete(message)
    warning = message if isinstance(message, Warning) else calls.call(m, category or UserWarning, (message,))
    emit(m, "warn", (warning, *place_of(m, stacklevel)[:2]))
