"""Generators. Where one stopped is a field of its frame, so it joins and widens like any other value.

Resuming walks down the statements that hold that `yield`, skipping all before it.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NoReturn

from anabranch.capture.flow import dropping, exceptions, failures, iteration
from anabranch.capture.flow.paths import leave, normal
from anabranch.capture.interpreter import calls, definitions, expressions, statements
from anabranch.capture.interpreter.signals import Exit, Refusal
from anabranch.capture.interpreter.values import (
    DEAD,
    DONE,
    MISSING,
    POSITION,
    Choice,
    Cursor,
    Frame,
    Marker,
    Status,
    without,
)

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

BEGINNING = Marker("beginning")
INTERRUPTED = Marker("interrupted")  # It stands for a built-in iterator, which may go on after an exception.
RESULT = Marker("result")  # What the generator returned, until someone has heard of it.


def start(m: Machine, frame: Frame) -> Frame:
    m.heap.write(frame, POSITION, BEGINNING)
    return frame


def yield_value(m: Machine, node: Any) -> Any:
    """Stop at this statement or, on resuming, give what was sent in."""
    frame = m.frame
    if not frame.resuming:
        _suspend(m, node, expressions.evaluate(m, node.value.value) if node.value.value else None)
    frame.resuming, incoming = frozenset(), frame.incoming
    assert incoming is not None
    if hasattr(node, "delegation") and incoming.parts[0] is not None:
        cursor = without(m.heap.read(frame, node.delegation), MISSING)
        return m.each(cursor, lambda own: m.each(m.heap.read(own, "source"), lambda s: _delegate(m, node, s, incoming)))
    return m.resume(incoming)


def _suspend(m: Machine, node: Any, value: Any) -> NoReturn:
    frame = m.frame
    for name, bit in frame.code.bits.items():
        if not bit & frame.code.live_out[node] and m.heap.read(frame, name) is not MISSING:
            m.heap.write(frame, name, MISSING)
    m.heap.write(frame, POSITION, node)
    dropping.count(m, frame, node, 1)
    leave("yield", value)


def _delegate(m: Machine, node: Any, source: Any, incoming: Status) -> None:
    """Pass what was sent or thrown at a `yield from` on to its iterator."""

    def pass_on(inner: Any) -> None:
        is_closing = incoming.label == "raise" and isinstance(incoming.parts[0], GeneratorExit)
        if type(inner) is Frame and not is_closing:
            m.each(resume(m, inner, incoming), lambda x: leave("break") if x is DONE else _suspend(m, node, x))
        elif type(inner) is Frame:
            close(m, inner)
        elif type(inner) is not Cursor or incoming.label != "raise":
            raise Refusal("a value is sent through `yield from` to an iterator that is no generator")
        raise Exit(incoming)

    m.each(source.parts[0] if type(source) is iteration.Pulled else iteration.over(m, source), pass_on)


def resume(m: Machine, frame: Frame, incoming: Status | None = None) -> Any:
    """The next value, or DONE. `incoming` is what the pending `yield` gives or raises."""
    sent = incoming or normal()
    if frame in m.running:
        m.throw(ValueError, "generator already executing")

    def body() -> None:
        statements.block(m, frame.code.node.body)
        leave("return")

    def escape(error: Any) -> Any:
        if not isinstance(error, StopIteration):
            if frame.code.is_internal and not isinstance(error, GeneratorExit):
                m.heap.write(frame, POSITION, INTERRUPTED)
            leave("raise", error)
        if not frame.code.is_internal:  # Those stand for built-in iterators, which this exception ends.
            exceptions.raise_value(m, calls.call(m, RuntimeError, ("generator raised StopIteration",)), error)
        return DONE

    def ended(status: Status) -> Any:
        if status.label == "yield":
            return status.parts[0]
        m.heap.write(frame, POSITION, DONE)
        if status.label == "raise":
            return m.each(status.parts[0], escape)
        if status.parts[0] is not None:
            m.heap.write(frame, RESULT, status.parts[0])
        return DONE

    def go(position: Any) -> Any:
        if position is INTERRUPTED and sent.label != "raise":
            m.require(False, "a built-in iterator is advanced after it raised", "handle the error where it arises")
            raise Exit(DEAD)
        if position is DONE or (position in (BEGINNING, INTERRUPTED) and sent.label == "raise"):
            take_result(m, frame)
            m.heap.write(frame, POSITION, DONE)
            m.resume(sent)
            return DONE
        if position is BEGINNING:
            refusal = "can't send non-None value to a just-started generator"
            m.each(sent.parts[0], lambda value: value is None or m.throw(TypeError, refusal))
        dropping.count(m, frame, position, -1)
        frame.resuming, frame.incoming = frozenset() if position is BEGINNING else frame.code.around[position], sent
        m.running.append(frame)
        try:
            outcome = m.simplified(definitions.within(m, frame, lambda: m.run(body)))
        finally:
            m.running.pop()
        return m.each(outcome, ended) if isinstance(outcome, (Status, Choice)) else m.resume(outcome)

    return m.each(m.heap.read(frame, POSITION), go)


def take_result(m: Machine, iterator: Any) -> Any:
    """What an iterator that has just ended returned."""
    found = m.heap.read(iterator, RESULT) if type(iterator) is Frame else MISSING
    if found is MISSING:
        return None
    m.heap.write(iterator, RESULT, MISSING)
    return m.each(found, lambda value: None if value is MISSING else value)


def close(m: Machine, frame: Frame) -> Any:
    """`generator.close()`: the pending `finally` clauses and `with` blocks end."""

    def ended(value: Any) -> Any:
        if value is not DONE:
            m.throw(RuntimeError, "generator ignored GeneratorExit")
        result = take_result(m, frame)
        return result if sys.version_info >= (3, 13) else None

    error = Status(m.heap.new(GeneratorExit, {"args": ()}), label="raise")
    return failures.recover(m, lambda: m.each(resume(m, frame, error), ended), GeneratorExit, lambda error: None)
