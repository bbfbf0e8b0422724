"""Exceptions at run time.

One that nothing would catch becomes a `check` node, and its path ends. One that a handler would catch, or that a
`finally` clause or a context manager would respond to, stays an exit of the interpreter. So the checks inside an
operation cost nothing unless a handler waits for them: then the operation is first tried in a `probe`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np
import torch

from anabranch.capture.flow import packing
from anabranch.capture.flow.paths import Checkpoint, labels, leave
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import DEAD, MISSING, Marker, Status, Unknown, class_of, options_of
from anabranch.capture.world import patterns
from anabranch.errors import CaptureError, Error
from anabranch.ir import Location, Node, Region, Value, ops, structure
from anabranch.ir.interface.patterns import error_pattern

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

Kind = type[BaseException]
RAISED_AT = Marker("raised at")  # The location where an exception was first raised.
_KINDS: dict[Any, tuple[Kind, ...]] = {
    **dict.fromkeys(
        (ops.select, ops.reduce, ops.arg_reduce, ops.list_get, ops.list_set, ops.list_delete), (IndexError,)
    ),
    ops.scalar: (ZeroDivisionError, OverflowError, ValueError),
    ops.list_cat: (ValueError, RuntimeError),
    ops.index: (IndexError, RuntimeError),
    ops.index_put: (IndexError, RuntimeError),
    ops.opaque: (IndexError, ValueError, TypeError, RuntimeError),
}


class Handler(Protocol):
    def intercepts(self, kind: Kind) -> bool: ...


class Catches:
    def __init__(self, kinds: tuple[Kind, ...]) -> None:
        self.kinds = kinds

    def intercepts(self, kind: Kind) -> bool:
        return issubclass(kind, self.kinds)


class Cleanup:
    """A `finally` clause or an `__exit__`. It intercepts a failure only if running it then would show."""

    def __init__(self, m: Machine, respond: Callable[[Any], Any]) -> None:
        self.m, self.respond = m, respond  # `respond(error)` runs it, and ends as the block would end.
        self.outer, self.frame, self.caller = list(m.handlers), m.frame, m.caller
        self.answers: dict[Kind, tuple[bool, list[Any]]] = {}  # Each with the reads that it depends on.

    def intercepts(self, kind: Kind) -> bool:
        heap = self.m.heap
        if kind not in self.answers or any(heap.read(*read[:2]) is not read[2] for read in self.answers[kind][1]):
            self.answers[kind] = self._trial(kind)
        return self.answers[kind][0]

    def _trial(self, kind: Kind) -> tuple[bool, list[Any]]:
        m, start, writes = self.m, self.m.checkpoint(), self.m.boundary.writes
        saved = m.handlers, m.frame, m.caller, m.location, m.heap.reads, m.boundary.writes, m.work
        m.handlers, m.frame, m.caller = [Catches((BaseException,))], self.frame, self.caller
        reads = m.heap.reads = []
        try:
            m.enter(Region())
            error = _failure(m, kind)
            outcome = m.run(lambda: self.respond(error))
            passed_on = type(outcome) is Status and outcome.label == "raise" and outcome.parts[0] is error
            shows = not passed_on or m.boundary.writes != writes or any(node.has_effect for node in m.region.nodes)
        except Refusal:
            shows = True
        finally:
            m.restore(start)
            m.handlers, m.frame, m.caller, m.location, m.heap.reads, m.boundary.writes, m.work = saved
        first = {(id(owner), key): (owner, key, value) for owner, key, value in reversed(reads)}
        return shows, [read for read in first.values() if not m.heap.is_newer(read[0], start.heap)]


@contextmanager
def handled_by(m: Machine, handler: Handler) -> Iterator[None]:
    m.handlers.append(handler)
    try:
        yield
    finally:
        m.handlers.pop()


@contextmanager
def out_of_reach(m: Machine) -> Iterator[tuple[Kind, ...]]:
    """For a call of Python, whose errors no handler can see. It gives the classes that one would have responded to."""
    named = (kind for handler in m.handlers for kind in getattr(handler, "kinds", ()))
    usual: tuple[Kind, ...] = (Exception, *_KINDS[ops.opaque])
    kinds = (*named, *(kind for kind in usual if m.handlers and is_intercepted(m, kind)))
    outer, m.handlers = m.handlers, []
    try:
        yield kinds
    finally:
        m.handlers = outer


def is_intercepted(m: Machine, kind: Kind) -> bool:
    if m.running and issubclass(kind, StopIteration):  # It does not leave a generator as it is.
        return True
    return any(handler.intercepts(kind) for handler in reversed(m.handlers))


def raise_new(m: Machine, error: Any) -> NoReturn:
    """Raise an exception that is not merely passed on. Its context is the one that is being handled."""
    if m.handling and m.handling[-1] is not error and m.heap.is_fresh(error):
        link = m.handling[-1]
        while m.heap.is_fresh(link):  # As in Python, the chain must not become a ring.
            slot = id(link), "__context__"
            if (link := m.heap.get(slot)) is error:
                m.heap.put(slot, None)
                break
        m.heap.put((id(error), "__context__"), m.handling[-1])
    if m.heap.is_fresh(error) and m.heap.get((id(error), RAISED_AT)) is MISSING:
        m.heap.put((id(error), RAISED_AT), m.location)
    leave("raise", error)


def raised(outcome: Any) -> list[Any]:
    """The exceptions with which some path ends."""
    statuses = [status for _, status in options_of(outcome) if status.label == "raise"]
    return [error for status in statuses for _, error in options_of(status.parts[0])]


def is_own(m: Machine, error: Any) -> bool:
    """Whether the exception can be one whose arguments the graph has."""
    rows = [args for _, args in options_of(m.heap.read(error, "args"))]
    return any(not args or any(type(x) is not Unknown for _, x in options_of(args[0])) for args in rows)


def unhandled(m: Machine, outcome: Any) -> Any:
    if labels(outcome) != {"raise"}:
        return outcome
    if any(is_intercepted(m, class_of(error)) for error in raised(outcome)):
        return outcome
    error, here = m.simplified(outcome).parts[0], m.location
    pattern, leaves = patterns.of_value(m, error, errors=True)
    *others, last = _origins(m, error).items()
    for place, is_from_there in (*others, (last[0], True)):
        m.location = place or here
        ops.check(ops.apply("not", is_from_there), *leaves, error=pattern)
    m.location = here
    return DEAD


def _origins(m: Machine, error: Any) -> dict[Location | None, Any]:
    """The places where an exception may have been raised, each with a bool that says whether it was."""
    found: dict[Location | None, Any] = {}
    for is_this, option in options_of(m.refine(error)):
        places = m.heap.get((id(option), RAISED_AT)) if m.heap.is_fresh(option) else None
        for is_here, place in options_of(m.refine(places)):
            key = place if isinstance(place, Location) else None
            found[key] = ops.apply("or", found.get(key, False), ops.apply("and", is_this, is_here))
    return found or {None: True}


def _failure(m: Machine, kind: Kind) -> Any:
    return m.heap.new(kind, {"args": (Unknown("the message of an error that PyTorch raises at run time is not kept"),)})


def _kinds_of_call(name: str) -> tuple[Kind, ...]:
    if not name.startswith("numpy."):
        return (*_KINDS[ops.opaque], *[torch.linalg.LinAlgError] * ("linalg" in name))
    own = [np.linalg.LinAlgError] * hasattr(np.linalg, name := name.removeprefix("numpy."))
    return (*ops.PROBED_ERRORS[:-1], *own, *[AssertionError] * name.startswith("assert"))


def _kinds(node: Node) -> tuple[Kind, ...]:
    if node.op is ops.check:
        kind = node.attrs["error"].cls.real
        return () if issubclass(kind, Error) else (kind,)  # No handler of the program's may see a refusal.
    if node.op is ops.opaque:
        return _kinds_of_call(node.attrs["name"])
    return _KINDS.get(node.op, (RuntimeError,))


def _may_fail(nodes: Sequence[Node]) -> list[Node]:
    """Whether a `view` fits the strides is checked only after capture, when those are known."""
    return [node for outer in nodes for node in outer.walk() if node.fallible or node.op is ops.view]


def _library_errors(m: Machine) -> list[Kind]:
    """The classes of PyTorch's and NumPy's own that a handler names, such as `LinAlgError`."""
    named = (kind for handler in m.handlers for kind in getattr(handler, "kinds", ()))
    return [kind for kind in named if kind.__module__.partition(".")[0] in ("torch", "numpy")]


def intercepted(m: Machine, nodes: Sequence[Node]) -> list[Kind]:
    """The ways in which these nodes can fail that the program would notice."""
    inner = _may_fail(nodes)
    kinds = [kind for node in inner for kind in _kinds(node)]
    for node in (node for node in inner if node.op is ops.opaque):
        kinds += _library_errors(m)
        if node.attrs["effect"] and (_library_errors(m) or is_intercepted(m, Exception)):
            raise _out_of_reach(node)
    return [kind for kind in dict.fromkeys(kinds) if is_intercepted(m, kind)]


def _out_of_reach(node: Node) -> Refusal:
    return Refusal(f"`{node.attrs['name']}` runs outside the graph, which cannot handle its errors", "move the `try`")


def _would_last(node: Node) -> bool:
    """Whether a probe that passes would have had an effect. Writes do not last in one, but a random draw does."""
    if node.op is ops.if_:
        return any(any(map(_would_last, side.nodes)) for side in node.regions if not _always_fails(side))
    return node.has_effect and node.op is not ops.write


def _always_fails(region: Region) -> bool:
    return any(node.op is ops.check and ops.known(node.operands[0]) is False for node in region.nodes)


def _reporting(node: Node, codes: dict[Kind, Kind], is_last: bool) -> Callable[..., Any]:
    """The function of an opaque node in a probe. For each class of error it raises the one that stands for it."""
    function, count = node.attrs["function"], len(node.results)

    def run(*operands: Any) -> Any:
        try:
            return function(*operands)
        except Exception as error:
            if kind := next((kind for kind in type(error).__mro__ if kind in codes), None):
                raise codes[kind] from error
            if not is_last:
                raise
            return [None] * count  # No handler waits for this error. The call after the probe raises it again.

    return run


def _unhandled(node: Node, awaited: tuple[Kind, ...]) -> Callable[..., Any]:
    """The function of an opaque node that has an effect, and so cannot be tried first."""
    function, cause = node.attrs["function"], f"`{node.attrs['name']}` failed where no handler can see it"

    def run(*operands: Any) -> Any:
        try:
            return function(*operands)
        except awaited as error:
            raise CaptureError(f"{cause}\nhint: move the `try` into a function marked with `ab.eager`") from error

    return run


def emit_effect(m: Machine, emit: Callable[[], Sequence[Value]]) -> list[Value]:
    """An opaque call with an effect. If it fails where a handler waits, that run is refused."""
    with out_of_reach(m) as awaited:
        results = list(m.emit(emit))
    if awaited:
        node = m.region.nodes[-1]
        node.attrs = node.attrs | {"function": _unhandled(node, awaited)}
    return results


def _tell_apart(nodes: Sequence[Node], kinds: Sequence[Kind]) -> dict[Kind, Kind]:
    """A probe knows few classes. Make what raises another, such as `LinAlgError`, raise one that is spare."""
    inner = _may_fail(nodes)
    is_one_call = len(inner) == 1 and inner[0] is nodes[-1] and inner[0].op is ops.opaque
    used = set(kinds) if is_one_call else {kind for node in inner for kind in _kinds(node)}
    spare = [kind for kind in ops.PROBED_ERRORS[:-1] if not any(issubclass(other, kind) for other in used)]
    unknown = [kind for kind in kinds if kind not in ops.PROBED_ERRORS]
    stand_ins: dict[Kind, Kind] = dict(zip(unknown, [*spare, *[Exception] * is_one_call], strict=False))
    for node in inner:
        if node.op is ops.check and (kind := stand_ins.get(node.attrs["error"].cls.real)):
            node.operands, node.attrs = node.operands[:1], {"error": error_pattern(kind, ())[0]}
        elif node.op is ops.opaque and unknown:
            if len(stand_ins) < len(unknown):
                raise _out_of_reach(node)
            codes = {kind: stand_ins.get(kind, kind) for kind in kinds}
            node.attrs = node.attrs | {"function": _reporting(node, codes, is_one_call)}
    return stand_ins


def probe(m: Machine, start: Checkpoint, kinds: list[Kind], function: Callable[[], Any]) -> Any:
    """Try the nodes emitted since `start`; raise in the interpreter if they fail, or else go on with `function`."""
    nodes = m.region.nodes[start.nodes :]
    m.restore(start)
    stop = next((i for i, node in enumerate(nodes) if _would_last(node)), len(nodes))
    stand_ins = _tell_apart(nodes[:stop], kinds)
    code = structure.attempt(Region([], nodes[:stop], []))

    def has_failed_with(kind: Kind) -> Any:
        bases = enumerate(ops.PROBED_ERRORS, 1)
        return code.eq(next(number for number, base in bases if issubclass(stand_ins.get(kind, kind), base)))

    def fail(kind: Kind, *others: Kind) -> Any:
        is_this = has_failed_with(kind) if others else True
        return m.fork(is_this, lambda: raise_new(m, _failure(m, kind)), lambda: fail(*others))

    # What `function` gives need not be a value that a join can hold, so it comes after the branch.
    m.fork(packing.any_of([*map(has_failed_with, kinds)]), lambda: fail(*kinds), lambda: None)
    region, first = m.region, len(m.region.nodes)
    result = function()
    for node in _may_fail(region.nodes[first:]):
        if node.op is ops.opaque and node.attrs["effect"]:
            node.attrs = node.attrs | {"function": _unhandled(node, tuple(kinds))}
    return result


def recover(m: Machine, function: Callable[[], Any], kind: Kind, handle: Callable[[Any], Any]) -> Any:
    """`try: return function()` with `except kind as error: return handle(error)`."""
    with handled_by(m, Catches((kind,))):
        outcome = m.run(function)
    return on_raise(m, outcome, lambda error: handle(error) if isinstance(error, kind) else leave("raise", error))


def on_raise(m: Machine, outcome: Any, handle: Callable[[Any], Any], rest: Callable[[Any], Any] | None = None) -> Any:
    """Give the exception of the paths that raised to `handle`, and the outcome of the others to `rest`."""
    condition, failed, others = m.partition(outcome, "raise")
    go_on = rest or m.resume
    if failed is DEAD:
        return go_on(others)
    return m.fork(condition, lambda: m.each(failed, lambda s: m.each(s.parts[0], handle)), lambda: go_on(others))
