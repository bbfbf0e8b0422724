"""`logging`. A message becomes an `emit` node, or a call of Python if the program's own logging code could tell."""

from __future__ import annotations

import logging
import types
from typing import TYPE_CHECKING, Any

from anabranch.capture import prelude
from anabranch.capture.builtins import messages, text
from anabranch.capture.builtins.registry import builtin, inspects
from anabranch.capture.interpreter import authorship, calls
from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.interpreter.values import CONTENTS, Choice, class_of
from anabranch.capture.python import reach
from anabranch.capture.python.marked import Marked
from anabranch.ir.interface.slots import read_slot

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

inspects(logging.getLogger)
_PLAIN = (str, int, float, bool, type(None))  # A record gets these as they are, and Python formats them.


def log(logger: logging.Logger, level: int, msg: Any, args: Any, file: str, line: int, function: str) -> None:
    if logger.isEnabledFor(level):
        logger.handle(logger.makeRecord(logger.name, level, file, line, msg, args, None, function))


_IN_PYTHON = Marked(log)


def _own_hooks(logger: logging.Logger) -> list[Any]:
    """What a record passes through that is not the standard library's."""
    found: list[Any] = [logger, *logger.filters, logging.getLogRecordFactory()]
    each: logging.Logger | None = logger
    while each:
        found += [hook for handler in each.handlers for hook in (handler, handler.formatter, *handler.filters)]
        each = each.parent if each.propagate else None
    return [x for x in found if authorship.is_own(type(x)) or (callable(x) and x is not logging.LogRecord)]


def _reads_the_message(hook: Any) -> bool:
    """In a method, or in a function that it holds, directly or in a closure."""
    owners = (hook, *filter(authorship.is_own, type(hook).__mro__))
    members = [
        getattr(hook, "__func__", hook),
        *(x for owner in owners for x in getattr(owner, "__dict__", {}).values()),
    ]
    functions = [x for x in members if type(x) is types.FunctionType]
    for function in functions:
        held = (read_slot(cell, CONTENTS) for cell in function.__closure__ or ())
        functions += [x for x in held if type(x) is types.FunctionType and x not in functions]
    return any(not {"msg", "args", "__dict__", "vars"}.isdisjoint(reach.names_in(x.__code__)) for x in functions)


def finish(m: Machine) -> None:
    """Once the graph is whole. An `emit` has the message as text, and comes before the state is written back."""
    hooks = [hook for logger in dict.fromkeys(m.loggers) for hook in m.outside.answer(_own_hooks, logger)]
    if hooks and (any(map(_reads_the_message, hooks)) or reach.has_program_in_reach(m, hooks)):
        m.plan.logs_in_python = True
        raise Restart


def _formatted(m: Machine, msg: Any, args: tuple[Any, ...]) -> Any:
    message = text.formatted(m, msg, "s")
    if args:
        is_mapping = len(args) == 1 and issubclass(class_of(m.concrete(args[0])), dict)
        message = text.binary(m, "mod", m.concrete(message), m.concrete(args[0]) if is_mapping else args)
    if message is NotImplemented:
        raise Refusal("the format of a log message is made at run time")
    return message


@builtin(logging.Logger.log)
def _log(m: Machine, logger: logging.Logger, level: Any, msg: Any, *args: Any, **options: Any) -> None:
    if options.keys() - {"stacklevel"}:
        raise Refusal(f"logging with `{min(options)}` is not supported")
    if authorship.defines(logger, "_log"):
        raise Refusal(f"`{type(logger).__name__}` has its own `_log`", "log from a function marked with `ab.eager`")
    m.outside.identify(logger)
    place = messages.place_of(m, options.get("stacklevel", 1))
    if m.plan.logs_in_python:
        calls.call(m, prelude.caches.fill, (_IN_PYTHON, logger, level, msg, args, *place))
        return
    m.loggers.append(logger)
    is_named = logger is logging.root or logging.root.manager.loggerDict.get(logger.name) is logger
    name = logger.name if is_named else logger
    if not m.plan.portable and all(type(x) is not Choice and class_of(x) in _PLAIN for x in (msg, *args)):
        messages.emit(m, "log", (name, level, msg, *place, args))
    elif m.plan.portable or type(level) is not int or _is_enabled(m, logger, level):
        messages.emit(m, "log", (name, level, _formatted(m, msg, args), *place))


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
