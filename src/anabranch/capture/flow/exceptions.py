"""The statements `raise`, `assert`, `try` and `with`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from anabranch.capture.flow import failures
from anabranch.capture.flow.paths import leave
from anabranch.capture.interpreter import attributes, calls, expressions, operators, statements, variables
from anabranch.capture.interpreter.signals import Exit, Refusal
from anabranch.capture.interpreter.values import DEAD, MISSING, class_of, without

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_NO_EXCEPTION = "exceptions must derive from BaseException"


def _instance(m: Machine, error: Any) -> Any:
    error = calls.call(m, error) if isinstance(error, type) and issubclass(error, BaseException) else error
    return m.each(error, lambda x: x if isinstance(x, BaseException) else m.throw(TypeError, _NO_EXCEPTION))


def raise_value(m: Machine, error: Any, cause: Any = MISSING) -> None:
    def one(error: Any) -> None:
        if cause is not MISSING:
            m.heap.write(error, "__cause__", m.each(cause, lambda x: None if x is None else _instance(m, x)))
            m.heap.write(error, "__suppress_context__", True)
        failures.raise_new(m, error)

    m.each(m.each(error, lambda option: _instance(m, option)), one)


def raise_statement(m: Machine, node: ast.Raise) -> None:
    if node.exc is None and not m.handling:
        m.throw(RuntimeError, "No active exception to reraise")
    error = expressions.evaluate(m, node.exc) if node.exc else m.handling[-1]
    raise_value(m, error, expressions.evaluate(m, node.cause) if node.cause else MISSING)


def assert_statement(m: Machine, node: ast.Assert) -> None:
    def fail() -> None:
        m.throw(AssertionError, *([expressions.evaluate(m, node.msg)] if node.msg else []))

    if __debug__:
        m.fork(expressions.evaluate_test(m, node.test), lambda: None, fail)


@contextmanager
def _protected(m: Machine, handler: failures.Handler) -> Iterator[None]:
    frame = m.frame
    frame.protected += 1
    try:
        with failures.handled_by(m, handler):
            yield
    finally:
        frame.protected -= 1


def _while_handling(m: Machine, error: Any, function: Callable[[], Any]) -> Any:
    m.handling.append(error)
    try:
        return function()
    finally:
        m.handling.pop()


def with_cleanup(m: Machine, body: Callable[[], Any], failed: Callable[[Any], Any], left: Callable[[], Any]) -> None:
    """Run `failed(error)` if the body raises, and `left()` if it ends in any other way but a `yield`."""
    frame = m.frame

    def trial(error: Any) -> Any:
        resuming, frame.resuming = frame.resuming, frozenset()
        try:
            return failed(error)
        finally:
            frame.resuming = resuming

    with _protected(m, failures.Cleanup(m, trial)):
        outcome = m.run(body)
    failures.on_raise(
        m,
        outcome,
        lambda error: _while_handling(m, error, lambda: failed(error)),
        lambda others: after_cleanup(m, others, left),
    )


def after_cleanup(m: Machine, outcome: Any, clean_up: Callable[[], Any]) -> None:
    """Go on with the outcome of a block. The paths that left it, which a `yield` does not, clean up first."""
    condition, suspended, ended = m.partition(outcome, "yield")
    if ended is DEAD:
        raise Exit(suspended)

    def finish() -> None:
        clean_up()
        m.resume(ended)

    m.fork(condition, lambda: m.resume(suspended), finish)


def try_statement(m: Machine, node: ast.Try) -> None:
    if m.frame.resuming and statements.holds_resumption(m, [*node.finalbody, *node.handlers]):
        raise Refusal("a generator yields inside an `except` or `finally` clause", "yield after the `try` statement")
    if not node.finalbody:
        return _try_except(m, node)

    def failed(error: Any) -> None:
        statements.block(m, node.finalbody)
        leave("raise", error)

    with _awaiting_interrupt(m, True):
        with_cleanup(m, lambda: _try_except(m, node), failed, lambda: statements.block(m, node.finalbody))


@contextmanager
def _awaiting_interrupt(m: Machine, responds: bool) -> Iterator[None]:
    """A run that Ctrl-C ends cannot go on into a handler, so it has to say which it has left out."""
    location, loops = m.location, m.graph_loops
    try:
        yield
    finally:
        if responds and location and m.graph_loops > loops and not m.frame.code.is_internal:
            m.report.interrupt_handlers.add(location)


def _classes(m: Machine, clause: ast.ExceptHandler) -> tuple[Any, ...]:
    found = expressions.evaluate(m, clause.type) if clause.type else BaseException
    found = found if isinstance(found, tuple) else (found,)
    if not all(isinstance(kind, type) for kind in found):
        raise Refusal("the classes of this `except` clause are not known at capture time", "name them directly")
    return found


def _try_except(m: Machine, node: ast.Try) -> None:
    if not node.handlers:
        return statements.block(m, node.body)
    if statements.holds_resumption(m, node.orelse):
        return statements.block(m, node.orelse)
    clauses = [(clause, _classes(m, clause)) for clause in node.handlers]
    catches = failures.Catches(tuple(kind for _, kinds in clauses for kind in kinds))
    with _awaiting_interrupt(m, catches.intercepts(KeyboardInterrupt)), _protected(m, catches):
        outcome = m.run(lambda: statements.block(m, node.body))
    named = tuple(kind for clause, kinds in clauses if clause.name for kind in kinds)
    m.handles_own |= any(isinstance(error, named) and failures.is_own(m, error) for error in failures.raised(outcome))

    def handle(error: Any) -> None:
        clause = next((clause for clause, kinds in clauses if isinstance(error, kinds)), None)
        if clause is None:
            leave("raise", error)
        if not clause.name:
            return _while_handling(m, error, lambda: statements.block(m, clause.body))
        variables.store(m, clause.name, error)
        ended = m.run(lambda: _while_handling(m, error, lambda: statements.block(m, clause.body)))
        if ended is not DEAD:
            variables.store(m, clause.name, MISSING)
        m.resume(ended)

    def rest(outcome: Any) -> None:
        m.resume(outcome)
        statements.block(m, node.orelse)

    failures.on_raise(m, outcome, handle, rest)


def with_statement(m: Machine, node: ast.With) -> None:
    frame, (item,) = m.frame, node.items
    if frame.resuming:
        return _managed(m, node, without(m.heap.read(frame, node), MISSING), None)

    def enter(manager: Any) -> None:
        if attributes.lookup(m, class_of(manager), "__exit__") is MISSING:
            m.throw(TypeError, f"'{class_of(manager).__name__}' object does not support the context manager protocol")
        value = operators.special(m, manager, "__enter__")
        if frame.code.is_generator:
            m.heap.write(frame, node, manager)
        target = item.optional_vars
        _managed(m, node, manager, (lambda: statements.assign(m, target, value)) if target else None)

    m.each(expressions.evaluate(m, item.context_expr), enter)


def _managed(m: Machine, node: ast.With, manager: Any, begin: Callable[[], Any] | None) -> None:
    def body() -> None:
        if begin:
            begin()
        statements.block(m, node.body)

    def exit_with(*details: Any) -> Any:
        m.locate(node.lineno)
        return operators.special(m, manager, "__exit__", *details)

    def failed(error: Any) -> None:
        m.fork(operators.truth(m, exit_with(class_of(error), error, None)), lambda: None, lambda: leave("raise", error))

    m.roots.append(manager)
    try:
        with_cleanup(m, body, failed, lambda: exit_with(None, None, None))
    finally:
        m.roots.pop()
