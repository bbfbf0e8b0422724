"""Generators that lose their last reference inside a `try` or a `with`, which Python then closes.

Capture counts no references. It looks for such generators where values die for certain: the arguments after a call,
the variables after a `return`, and the iterator after a `for`. It also counts the generators that wait for cleaning up,
so a call that loses one in any other way is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from anabranch.capture.flow import failures, generators
from anabranch.capture.flow.paths import leave
from anabranch.capture.interpreter.heap import Moment
from anabranch.capture.interpreter.values import DEAD, DONE, MISSING, POSITION, Choice, Frame, take_apart
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def count(m: Machine, frame: Frame, position: Any, change: int) -> None:
    """A generator stops at this position, or goes on from it."""
    if position in frame.code.protected_yields:
        m.heap.write(m.waiting, "count", m.heap.read(m.waiting, "count") + change)
        m.last_wait = m.location if change > 0 else m.last_wait


def any_wait(m: Machine) -> bool:
    waiting = m.heap.read(m.waiting, "count")
    return type(waiting) is not int or waiting != 0


def _require_none_lost(m: Machine) -> None:
    if any_wait(m):
        m.location = m.last_wait
        m.require(
            ops.apply("eq", m.heap.read(m.waiting, "count"), 0),
            "a generator is dropped while it waits here, and capture cannot tell when its `try` or `with` would end",
            "call its `close()`, or use `contextlib.closing`",
        )


def reached(m: Machine, since: Moment, values: Sequence[Any]) -> Collection[int]:
    """The ids of the objects made since a moment that these values hold."""
    describer = m.describer(since)
    describer.count(list(values))
    return describer.references.keys()


def held(m: Machine, since: Moment, *values: Any) -> Collection[int]:
    """The ids of the objects made since a moment that older ones, or these values, hold."""
    return reached(m, since, [*values, *map(m.heap.get, m.heap.changes(since))])


def needs_closing(m: Machine, objects: Collection[int]) -> bool:
    return any(type(made := m.heap.objects[key]) is Frame and made.code.protected_yields for key in objects)


def release(m: Machine, since: Moment, dying: Sequence[Any], kept: Collection[int], at_once: bool = False) -> None:
    """Close the generators made since a moment that only the dying values hold.

    A generator that has ended let go of its variables then. They count only if that was just now: `at_once`.
    """

    def visit(value: Any, path: frozenset[int]) -> None:
        if id(value) in path or not needs_closing(m, [key for key in reached(m, since, [value]) if key not in kept]):
            return
        if type(value) is Choice:
            m.each(value, lambda option: visit(option, path))
        elif split := take_apart(value):
            for part in split[1]:
                visit(part, path)
        elif id(value) in m.heap.fields:
            m.each(m.heap.get((id(value), POSITION)), lambda position: let_go(value, position, path | {id(value)}))

    def let_go(owner: Any, position: Any, path: frozenset[int]) -> None:
        if position is DONE and not at_once:
            return
        if position is not MISSING and position in owner.code.protected_yields:
            drop(m, owner)
        for value in list(m.heap.fields[id(owner)].values()):
            visit(value, path)

    for value in dying:
        visit(value, frozenset())


def drop(m: Machine, generator: Frame) -> None:
    if generator not in m.running:
        # Python ignores what a generator raises as it is dropped.
        failures.recover(m, lambda: generators.close(m, generator), BaseException, lambda error: None)


class _Abandonment(failures.Cleanup):
    """Notices an exception that ends the call while generators wait, if closing them would show."""

    def __init__(self, m: Machine) -> None:
        super().__init__(m, self._close_all)
        self.wait = m.last_wait

    def intercepts(self, kind: failures.Kind) -> bool:
        if self.wait is not self.m.last_wait:
            self.wait, self.answers = self.m.last_wait, {}
        return any_wait(self.m) and super().intercepts(kind)

    def _close_all(self, error: Any) -> None:
        m = self.m
        release(m, Moment(0, 0), [*m.roots, *m.cursors], ())
        waiting = m.heap.read(m.waiting, "count")
        if type(waiting) is not int or waiting == 0:
            leave("raise", error)


def run_program(m: Machine, program: Callable[[], Any]) -> Any:
    """How the whole call ends. It is refused if it ends, in any way, with a generator that still waits."""

    def run() -> Any:
        with failures.handled_by(m, _Abandonment(m)):
            outcome = m.run(program)
        if outcome is not DEAD:
            _require_none_lost(m)
        return failures.on_raise(m, outcome, lambda error: leave("raise", error))

    return m.run(run)
