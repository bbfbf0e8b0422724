"""`print`, `warnings.warn` and `logging`: each becomes an `emit` node."""

from __future__ import annotations

import logging
import warnings
from typing import TYPE_CHECKING, Any

from anabranch.capture.builtins import text
from anabranch.capture.builtins.registry import builtin, inspects
from anabranch.capture.interpreter import authorship, calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import class_of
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
inspects(logging.getLogger)


def _emit(m: Machine, channel: str, message: Any) -> None:
    pattern, leaves = patterns.of_value(m, message)
    ops.emit(*leaves, channel=channel, message=pattern)
    m.work += 1


def _place(m: Machine, level: int = 1) -> tuple[str, int, str]:
    stack = m.location.stack() if m.location else []
    place = stack[max(len(stack) - level, 0)] if stack else None
    return (place.file, place.line, place.function.rpartition(".")[2]) if place else ("<graph>", 0, "")


@builtin(print)
def _print(m: Machine, *values: Any, sep: Any = None, end: Any = None, file: Any = None, flush: Any = False) -> None:
    sep, end, file = m.concrete(sep), m.concrete(end), m.concrete(file)
    if file is not None and not isinstance(file, Stream):
        raise Refusal("`print` writes to a file other than `sys.stdout` and `sys.stderr`")
    pieces = [part for value in values for part in (" " if sep is None else sep, text.formatted(m, value, "s"))]
    _emit(m, file.name if file else "stdout", text.joined(m, [*pieces[1:], "\n" if end is None else end]))


@builtin(warnings.warn)
def _warn(m: Machine, message: Any, category: Any = None, stacklevel: int = 1, source: Any = None) -> None:
    message = m.concrete(message)
    warning = message if isinstance(message, Warning) else calls.call(m, category or UserWarning, (message,))
    _emit(m, "warn", (warning, *_place(m, stacklevel)[:2]))


@builtin(logging.Logger.log)
def _log(m: Machine, logger: logging.Logger, level: Any, msg: Any, *args: Any, **options: Any) -> None:
    if options.keys() - {"stacklevel"}:
        raise Refusal(f"logging with `{min(options)}` is not supported")
    if authorship.defines(logger, "_log"):
        raise Refusal(f"`{type(logger).__name__}` has its own `_log`", "log from a function marked with `ab.eager`")
    m.outside.identify(logger)
    message = text.formatted(m, msg, "s")
    if args:
        is_mapping = len(args) == 1 and issubclass(class_of(m.concrete(args[0])), dict)
        message = text.binary(m, "mod", m.concrete(message), m.concrete(args[0]) if is_mapping else args)
    if message is NotImplemented:
        raise Refusal("the format of a log message is made at run time")
    is_named = logger is logging.root or logging.root.manager.loggerDict.get(logger.name) is logger
    _emit(m, "log", (logger.name if is_named else logger, level, message, *_place(m, options.get("stacklevel", 1))))


def _log_to_root(m: Machine, level: Any, /, *args: Any, **options: Any) -> None:
    if not logging.root.handlers:
        logging.basicConfig()  # As the first eager call would.
    _log(m, logging.root, level, *args, **options)


builtin(logging.log)(_log_to_root)
for _name in ("debug", "info", "warning", "error", "critical"):
    _level = getattr(logging, _name.upper())
    builtin(getattr(logging.Logger, _name))(lambda m, logger, *a, _level=_level, **k: _log(m, logger, _level, *a, **k))
    builtin(getattr(logging, _name))(lambda m, *a, _level=_level, **k: _log_to_root(m, _level, *a, **k))


@builtin(logging.Logger.isEnabledFor)
def _is_enabled(m: Machine, logger: logging.Logger, level: int) -> Any:
    m.outside.identify(logger)
    source = m.outside.call(logger.isEnabledFor, level, label=f"the level of the logger {logger.name!r}")
    return m.outside.adopt(logger.isEnabledFor(level), source)
