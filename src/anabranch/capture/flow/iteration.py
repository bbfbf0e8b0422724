"""Iteration. What has a length and can be indexed is walked by a counter; the rest is asked for its next item."""

from __future__ import annotations

import ast
import collections
import enum
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.capture import prelude
from anabranch.capture.builtins import bars, dicts, lists, sets, tables
from anabranch.capture.flow import abstract, failures, generators, mutation
from anabranch.capture.flow.mutation import Watched
from anabranch.capture.interpreter import attributes, calls, constants, operators
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    DONE,
    ITEMS,
    MISSING,
    Array,
    Cursor,
    Frame,
    Items,
    Range,
    Record,
    View,
    class_of,
    is_heap_type,
    is_tensor,
    options_of,
    without,
)
from anabranch.capture.pytorch import tensors
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_LISTS = (list, collections.deque)
_BEYOND = 2**62  # The position of an iterator that has ended, and that no growth of its list may revive.


class Steps(Record):
    """Parts: the first number, the step and the count."""


class Zipped(Record):
    """Parts: the sources."""


class Counted(Record):
    """Parts: a source, and the first count."""


class Reversed(Record):
    """Parts: a source, and its length when it was reversed."""


class Entries(Record):
    """Label: (a kind of view, the keys). Part: the dict."""


class Shown(Record):
    """Parts: a source, and the handle of the progress bar that follows it."""


class Pulled(Record):
    """Part: an iterator that is no cursor. The cursor's "item" holds the item that it gave last."""


def is_iterator(value: Any) -> bool:
    return isinstance(value, (Cursor, Frame))


def steps(start: Any, stop: Any, step: Any) -> Steps:
    forward = ops.apply("lt", 0, step)
    span, stride = ops.apply("where", forward, stop - start, start - stop), abs(step)
    return Steps(start, step, ops.apply("maximum", (span + stride - 1) // ops.apply("maximum", stride, 1), 0))


def source_of(m: Machine, value: Any) -> Any:
    """What a cursor can walk for this iterable, or None. Call it inside an operation."""
    if is_tensor(value):
        if value.rank == 0:
            m.throw(TypeError, "iteration over a 0-d tensor")
        return value
    if type(value) is Array:
        source_of(m, m.concrete(value.parts[0]))  # It raises if there is no axis.
        return value
    if type(value) is range:
        return Steps(value.start, value.step, len(value))
    if type(value) is Range:
        return steps(*value.parts)
    if isinstance(value, enum.EnumMeta) or (constants.is_frozen(value) and hasattr(value, "__iter__")):
        return constants.adopt(m, tuple(value))
    if type(value) is View:
        table = m.concrete(value.parts[0])
        if tables.table_of(m, table) is not None:
            return None
        keys = tuple(dicts.keys(m, table))
        return mutation.watch(m, Entries(table, label=(value.label, keys)), table, len(keys))
    base = getattr(attributes.lookup(m, class_of(value), "__iter__"), "__objclass__", None)
    return base and builtin_source(m, value, base)


def builtin_source(m: Machine, value: Any, base: type) -> Any:
    if base is collections.deque:
        return mutation.watch(m, value, value, None)
    if base in (tuple, list):
        return tuple(value) if isinstance(value, tuple) else value
    if issubclass(base, dict):
        return source_of(m, View(value, label="keys"))
    if base is str:
        return calls.call(m, prelude.strings.characters, (value,))
    if base is not set or tables.table_of(m, value) is not None:
        return None
    return mutation.watch(m, sets.in_order(m, value), value, lists.length(m, value))


def over(m: Machine, source: Any) -> Cursor:
    return m.heap.new(Cursor, {"source": source, "index": 0})


def iterator(m: Machine, iterable: Any) -> Any:
    """`iter(iterable)`."""

    def make() -> Any:
        value = m.concrete(iterable)
        if is_iterator(value):
            return value
        if (source := source_of(m, value)) is not None:
            return over(m, source)
        cls = class_of(value)
        if attributes.lookup(m, cls, "__iter__") is not MISSING:
            return operators.special(m, value, "__iter__")
        if attributes.lookup(m, cls, "__getitem__") is MISSING or isinstance(value, np.generic):
            m.throw(TypeError, f"'{cls.__name__}' object is not iterable")
        return calls.call(m, prelude.iterables.by_index, (value,))

    return m.operation(make)


def private_source(m: Machine, iterable: Any) -> tuple[Any, Any]:
    """A source for an iterable whose position nobody else can see, or None and an iterator."""
    before = m.heap.now()
    found = m.concrete(iterator(m, m.concrete(iterable)))
    unshared = type(found) is Cursor and (m.heap.is_newer(found, before) or id(found) in m.temporaries)
    if unshared and m.heap.read(found, "index") == 0:
        return m.concrete(m.heap.read(found, "source")), found
    return None, found


def cursor(m: Machine, iterable: Any) -> Any:
    found = iterator(m, iterable)
    return m.each(found, lambda it: it if type(it) is Cursor else over(m, Pulled(it)))


def length(m: Machine, source: Any) -> Any:
    match source := m.concrete(source):
        case tuple():
            return len(source)
        case Steps():
            return source.parts[2]
        case Reversed():
            return source.parts[1]
        case Counted() | Watched() | Shown() | Array():
            return length(m, source.parts[0])
        case Entries():
            return len(source.label[1])
        case Zipped():
            shortest = length(m, source.parts[0])
            for part in source.parts[1:]:
                shortest = ops.apply("minimum", shortest, length(m, part))
            return shortest
    return source.size(0) if is_tensor(source) else lists.length(m, source)


def item(m: Machine, source: Any, position: Any) -> Any:
    match source := m.concrete(source):
        case tuple():
            return lists.pick(m, source, position)
        case Steps():
            return source.parts[0] + position * source.parts[1]
        case Reversed():
            return item(m, source.parts[0], source.parts[1] - 1 - position)
        case Counted():
            return source.parts[1] + position, item(m, source.parts[0], position)
        case Watched() | Shown():
            return item(m, source.parts[0], position)
        case Array():
            return operators.get_item(m, source, position)
        case Zipped():
            return tuple(item(m, part, position) for part in source.parts)
        case Entries():
            kind, keys = source.label
            if len(keys) <= (position if isinstance(position, int) else 0):  # No run has these keys and comes here.
                m.throw(IndexError, "dict position out of range")
            places = [position] if isinstance(position, int) else range(len(keys))
            key = keys[next((at for at in places[:-1] if m.decide(position.eq(at))), places[-1])]
            value = None if kind == "keys" else without(dicts.fetch(m, m.concrete(source.parts[0]), key), MISSING)
            return key if kind == "keys" else value if kind == "values" else (key, value)
    return tensors.row(m, source, position) if is_tensor(source) else lists.get(m, source, position)


def _bound(m: Machine, source: Any) -> tuple[int | None, bool]:
    source = m.refine(source)
    if isinstance(source, _LISTS):
        contents = m.refine(m.heap.read(source, ITEMS))
        source = contents.parts if type(contents) is Items else None
    if isinstance(source, (tuple, Entries)):
        count = length(m, source)
        long_and_plain = isinstance(source, tuple) and count > 64 and lists.are_alike(source[:: count // 8])
        return count, not long_and_plain
    if isinstance(source, (Zipped, Counted, Reversed, Watched, Shown, Array)):
        found = [_bound(m, part) for part in (source.parts if type(source) is Zipped else source.parts[:1])]
        counts = [count for count, _ in found if count is not None]
        return min(counts, default=None), any(fixed for _, fixed in found)
    if type(source) is Pulled and type(generator := m.refine(source.parts[0])) is Frame:
        return _bound_of_generator(m, generator)
    count = source.type.shape[0] if is_tensor(source) else source.parts[2] if type(source) is Steps else None
    return count if isinstance(count, int) else None, False


def _bound_of_generator(m: Machine, generator: Frame) -> tuple[int | None, bool]:
    """One that yields once for each of some known items, such as modules, is unrolled as a loop over those would be."""
    match generator.code.node.body:
        case [ast.For(body=[ast.Expr(ast.Yield())], orelse=[]) as loop]:
            cursor = without(m.refine(m.heap.read(generator, loop)), MISSING)
            count, prefers_constants = outlook(m, cursor)
            return (count, True) if prefers_constants and (count or 0) <= abstract.MAX_ALTERNATIVES else (None, False)
    return None, False


def outlook(m: Machine, walker: Any) -> tuple[int | None, bool]:
    """A bound on the count of items, if one is known, and whether they are better taken as the constants they are."""
    if type(walker) is not Cursor or not isinstance(m.heap.read(walker, "index"), int):
        return None, False
    return _bound(m, m.heap.read(walker, "source"))


def _notice_changes(m: Machine, source: Any, position: Any, earlier: tuple[Any, ...] = ()) -> Any:
    """Respond to what has changed under a cursor. False if that ends it. `zip` asks the `earlier` sources first."""
    goes_on = True
    match source := m.concrete(source):
        case Watched() if (changed := mutation.has_changed(m, source)) is not False:
            for other in earlier:
                changed = ops.apply("and", changed, ops.apply("lt", position, length(m, other)))
            if m.decide(changed):
                mutation.complain(m, source, position)
        case Reversed() if isinstance(items := m.concrete(source.parts[0]), list):
            if (now := lists.length(m, items)) is not source.parts[1]:
                goes_on = ops.apply("le", source.parts[1] - position, now)
        case Shown():
            goes_on = _notice_changes(m, source.parts[0], position, earlier)
            bars.reach(m, source, position)
        case Counted() | Reversed():
            goes_on = _notice_changes(m, source.parts[0], position, earlier)
        case Zipped():
            for place, part in enumerate(source.parts):
                found = _notice_changes(m, part, position, (*earlier, *source.parts[:place]))
                goes_on = ops.apply("and", goes_on, found)
    return goes_on


def has_next(m: Machine, walker: Any) -> Any:
    def test() -> Any:
        own = m.concrete(walker)
        source = m.concrete(m.heap.read(own, "source"))
        if type(source) is not Pulled:
            position, bound = m.heap.read(own, "index"), _bound(m, source)[0]
            goes_on = _notice_changes(m, source, position)
            is_beyond = isinstance(position, int) and bound is not None and position >= bound
            goes_on = not is_beyond and ops.apply("and", goes_on, ops.apply("lt", position, length(m, source)))
            if m.heap.read(own, "stays_ended") is True:
                m.heap.write(own, "index", ops.apply("where", goes_on, position, _BEYOND))
            return goes_on
        found = next_item(m, source.parts[0])
        m.heap.write(own, "item", found)
        done = [when for when, option in options_of(m.refine(found)) if option is DONE]
        return ops.apply("not", done[0]) if done else True

    return m.operation(test)


def take(m: Machine, walker: Any) -> Any:
    def step() -> Any:
        own = m.concrete(walker)
        source, position = m.concrete(m.heap.read(own, "source")), m.heap.read(own, "index")
        if type(source) is Pulled:
            return without(m.refine(m.heap.read(own, "item")), DONE, MISSING)
        m.heap.write(own, "index", position + 1)
        return item(m, source, position)

    return m.operation(step)


def next_item(m: Machine, it: Any) -> Any:
    """The next item, or DONE."""

    def advance(it: Any) -> Any:
        if type(it) is Frame:
            return generators.resume(m, it)
        if type(it) is Cursor:
            return m.fork(has_next(m, it), lambda: take(m, it), lambda: DONE)
        if not m.heap.is_fresh(it) and not is_heap_type(type(it)):
            raise Refusal(f"an iterator ({type(it).__name__}) that was made outside the compiled code is advanced")
        return failures.recover(m, lambda: operators.special(m, it, "__next__"), StopIteration, lambda error: DONE)

    return m.each(it, advance)


def as_tuple(m: Machine, iterable: Any) -> Any:
    """All the items, of which there must be a known number on each path."""
    if isinstance(iterable, tuple) and not type(iterable).__dictoffset__:
        return tuple(iterable)

    def gather() -> Any:
        source, it = private_source(m, iterable)
        if source is None:
            collected = calls.call(m, prelude.iterables.collect, (it,))
            return m.operation(lambda: lists.static_items(m, collected))
        if isinstance(source, list):
            return lists.static_items(m, source)
        count = length(m, source)
        return tuple(item(m, source, place) for place in range(count if isinstance(count, int) else m.pin(count)))

    return m.operation(gather)


def unpack(m: Machine, value: Any, count: int, star: int | None) -> Any:
    """The values for `count` targets, of which the one at `star` takes a list."""
    fixed = count - (star is not None)

    def wrong(have: Any) -> None:
        if m.decide(ops.apply("lt", have, fixed)):
            m.throw(ValueError, f"not enough values to unpack (expected {fixed})")
        m.throw(ValueError, f"too many values to unpack (expected {fixed})")

    def gather() -> Any:
        source, it = private_source(m, value)
        if source is not None:
            return source
        if star is None and is_iterator(m.concrete(value)):  # It keeps what Python does not take from it.
            return calls.call(m, prelude.iterables.first_items, (it, count + 1))
        return calls.call(m, prelude.iterables.collect, (it,))

    gathered = value if type(value) is tuple else m.operation(gather)

    def split() -> Any:
        if isinstance(source := m.concrete(gathered), list):
            lists.contents(m, source)  # Each of its lengths is a path of its own.
        have = length(m, source)
        if not m.decide(ops.apply("eq", have, count) if star is None else ops.apply("le", fixed, have)):
            wrong(have)
        if star is None:
            return tuple(item(m, source, place) for place in range(count))
        after = count - star - 1
        everything = lists.new(m, source) if type(source) is tuple else calls.call(m, list, (over(m, source),))
        middle = operators.get_item(m, everything, slice(star, -after or None))
        ends = [item(m, source, place) for place in (*range(star), *(have - after + k for k in range(after)))]
        return (*ends[:star], middle, *ends[star:])

    return m.operation(split)
