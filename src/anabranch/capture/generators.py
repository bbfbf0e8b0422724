"""Generators. Where one stopped is a field of its frame, so it joins and widens like any other value.

Resuming walks down the statements that hold that `yield`, skipping all before it.
"""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, Any

from anabranch.capture import definitions, expressions, failures, statements
from anabranch.capture.paths import leave, normal
from anabranch.capture.signals import Exit
from anabranch.capture.values import DONE, MISSING, Choice, Frame, Marker, Status

if TYPE_CHECKING:
    from anabranch.capture.machine import Machine

POSITION, BEGINNING = Marker("position"), Marker("beginning")


def start(m: Machine, frame: Frame) -> Frame:
    m.heap.write(frame, POSITION, BEGINNING)
    return frame


def yield_value(m: Machine, node: Any) -> Any:
    """Stop at this statement or, on resuming, give what was sent in."""
    frame = m.frame
    if frame.resuming:
        assert frame.incoming is not None
        frame.resuming = frozenset()
        return m.resume(frame.incoming)
    value = expressions.evaluate(m, node.value.value) if node.value.value else None
    for name, bit in frame.code.bits.items():
        if not bit & frame.code.live_out[node] and m.heap.read(frame, name) is not MISSING:
            m.heap.write(frame, name, MISSING)
    m.heap.write(frame, POSITION, node)
    leave("yield", value)


def resume(m: Machine, frame: Frame, incoming: Status | None = None) -> Any:
    """The next value, or DONE. `incoming` is what the pending `yield` gives or raises."""
    sent = incoming or normal()

    def body() -> None:
        statements.block(m, frame.code.node.body)
        leave("return")

    def ended(status: Status) -> Any:
        if status.label == "yield":
            return status.parts[0]
        m.heap.write(frame, POSITION, DONE)
        if status.label == "raise":
            raise Exit(status)
        return DONE

    def go(position: Any) -> Any:
        if position is DONE or (position is BEGINNING and sent.label == "raise"):
            return ended(sent)
        frame.resuming, frame.incoming = frozenset() if position is BEGINNING else frame.code.around[position], sent
        outcome = m.simplified(definitions.within(m, frame, lambda: m.run(body)))
        return m.each(outcome, ended) if isinstance(outcome, (Status, Choice)) else m.resume(outcome)

    return m.each(m.heap.read(frame, POSITION), go)


def close(m: Machine, frame: Frame) -> None:
    """What dropping the last reference does: the pending `finally` clauses and `with` blocks end."""
    if any(isinstance(node, (ast.Try, ast.With)) for node in frame.code.around):
        error = Status(m.heap.new(GeneratorExit, {"args": ()}), label="raise")
        failures.recover(m, lambda: resume(m, frame, error), GeneratorExit, lambda error: None)
