"""Lists. A list's contents are `Items` while its length is known, and `Rows` once it is not.

`Rows` hold values, not references. A list that is put in them becomes a `Member`, a window on its row, for as long as
no row moves. Any other mutable object is copied, and may not change afterwards. Where neither will do, the
object goes into a pool, and the row holds its position there.
"""

from __future__ import annotations

import collections
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from anabranch import torchlib
from anabranch.capture import intrinsics
from anabranch.capture.builtins import lookups, numbers
from anabranch.capture.builtins.registry import DECLINED, builtin, methods
from anabranch.capture.flow import abstract, copies, iteration, loops, mutation, packing
from anabranch.capture.flow.abstract import Describer, Unifier
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.heap import SERIAL
from anabranch.capture.interpreter.signals import Exit, Refusal, Restart
from anabranch.capture.interpreter.values import (
    COPIED,
    DEAD,
    ITEMS,
    MISSING,
    STAMP,
    VERSION,
    Choice,
    Items,
    Marker,
    Member,
    OpenTuple,
    Rows,
    Stamp,
    choose,
    options_of,
)
from anabranch.capture.plan import site_of
from anabranch.ir import Value, ops, structure, types

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

SHARES = Marker("shares")  # The inner lists of this one are also items of another.
_MARKS = (COPIED, STAMP, SHARES, VERSION)
BOTH = (list, collections.deque)
MAX_PICKED_LISTS = 16


def new(m: Machine, items: Iterable[Any], label: Any = None) -> Any:
    return m.heap.new(list, {ITEMS: Items(*items)}, label)


def _own(m: Machine, owner: Any) -> Any:
    return m.heap.read(owner, ITEMS)


def _one_object(m: Machine, value: Any) -> Any:
    """A value that goes into rows. If it may be a mutable object, it must be clear which."""
    return m.concrete(value) if any(m.heap.is_fresh(option) for _, option in options_of(m.refine(value))) else value


def _parent(m: Machine, inner: Any, member: Member) -> tuple[Any, Any]:
    parent, position, stamp = map(m.concrete, member.parts)
    now = m.heap.get((id(parent), STAMP))
    if stamp is not m.concrete(now):
        cause = "an inner list is used after the list of run-time length around it was rearranged"
        m.pools.request([inner])
        if type(now) is not Choice:
            raise Refusal(cause, "read it again")
        m.require(False, cause, "read it again")  # Perhaps no run takes this path.
        raise Exit(DEAD)
    return parent, position


def contents(m: Machine, owner: Any, windows: tuple[int, ...] = ()) -> Items | Rows:
    """`windows` has the ids of the lists that have led to this one."""
    found = m.concrete(_own(m, owner))
    if type(found) is not Member:
        return found
    parent, position = _parent(m, owner, found)
    row = m.concrete(_entry(m, _rows_of(m, parent), position))
    windows = (*windows, id(owner))
    # Other rows may hold other things, and on other paths this very list. No run gets here for this one.
    if type(row) is not list or id(row) in windows:
        m.require(False, "an inner list is used after something else took its place", "read it again")
        raise Exit(DEAD)
    return contents(m, row, windows)


def resolved(m: Machine, owner: Any, conditions: Sequence[Any] = ()) -> Any:
    """The contents, which may be a choice. The list exists only in runs in which all the conditions hold."""
    found = m.refine(_own(m, owner))
    if not any(type(option) is Member for _, option in options_of(found)):
        return found
    exists = functools.reduce(functools.partial(ops.apply, "and"), conditions, True)
    return m.fork(exists, lambda: m.operation(lambda: contents(m, owner)), lambda: DEAD)


def holds_lists(rows: Any) -> bool:
    return type(rows) is Rows and any(type(getattr(s, "model", None)) is list for s in abstract.alternatives(rows.item))


def _serial_of(m: Machine, owner: Any) -> dict[Any, Any]:
    return {key: value for key, value in m.heap.fields[id(owner)].items() if key is SERIAL}


def store(m: Machine, owner: Any, new: Items | Rows, moves: bool = True) -> None:
    """Replace the contents. `moves` says that the old positions no longer hold the old items."""
    old = m.concrete(_own(m, owner))
    if type(old) is Member:
        parent, position = _parent(m, owner, old)
        cause = "an inner list changes while two lists of run-time length hold it"
        m.heap.forbid((id(parent), SHARES), owner, cause, "copy the inner lists")
        copy = m.heap.twin(owner)
        m.heap.fields[id(copy)] = {**_serial_of(m, owner), ITEMS: new}
        return store(m, parent, _put(m, _rows_of(m, parent), copy, lambda c, v: ops.list_set(c, position, v)), False)
    if mutation.is_watched(m, owner):
        mutation.advance(m, owner, ops.apply("ne", _count(m, old), _count(m, new)))
    if moves and holds_lists(old):
        m.heap.put((id(owner), STAMP), Stamp())
    m.heap.write(owner, ITEMS, new)


class _Copier(Describer):
    def __init__(self, m: Machine) -> None:
        super().__init__(m.heap, m.refine, m.is_transient)
        self.m = m

    def __call__(self, value: Any, depth: int = 0) -> abstract.AbstractValue:
        if depth > abstract.MAX_DEPTH:  # Some of these hold themselves.
            self.m.pools.request(self.opened[-1:])
        return super().__call__(value, depth)

    def contents(self, owner: Any) -> dict[Any, Any]:
        found = {key: value for key, value in super().contents(owner).items() if key not in _MARKS}
        return found | {ITEMS: resolved(self.m, owner, self.conditions)} if ITEMS in found else found


def _freeze(m: Machine, copied: Iterable[Any]) -> None:
    for owner in (owner for owner in copied if not m.heap.row(owner)):
        m.heap.put((id(owner), COPIED), True)
        windows = [x for _, x in options_of(m.refine(m.heap.get((id(owner), ITEMS)))) if type(x) is Member]
        for _, parent in (option for window in windows for option in options_of(window.parts[0])):
            m.heap.put((id(parent), SHARES), True)  # No other window on the row may change it either.


def _note_doubling(m: Machine, copier: _Copier) -> None:
    seen = Counter(map(id, copier.opened))
    copies.note_doubling(m, {type(x) for x in copier.opened if seen[id(x)] > 1 or copies.is_copy(m, x)})


def as_rows(m: Machine, found: Items | Rows, *others: abstract.AbstractValue) -> Rows:
    """The contents as rows whose items can also have the other shapes."""
    copier = _Copier(m)
    described: Any = copier(found)
    item = Unifier().item(*([described.item] if type(found) is Rows else described.parts), *others)
    _note_doubling(m, copier)
    _freeze(m, copier.opened)
    return Rows(item, tuple(packing.flatten(abstract.Many(item), described)))


def _rows_of(m: Machine, owner: Any) -> Rows:
    return as_rows(m, contents(m, owner))


def _put(m: Machine, found: Any, value: Any, change: Callable[[Value, Value], Value]) -> Rows:
    m.pools.admit(value)
    rows, leaves = _new_row(m, found, value, value if type(value) is list else None)
    return Rows(rows.item, m.emit(lambda: tuple(map(change, rows.columns, leaves))))


def with_copy(m: Machine, found: Any, value: Any, change: Callable[[Value, Value], Value]) -> Rows:
    """For a change that cannot fail, and that makes no window of the value."""
    rows, leaves = _new_row(m, found, value)
    return Rows(rows.item, tuple(map(change, rows.columns, leaves)))


def _new_row(m: Machine, found: Any, value: Any, window: Any = None) -> tuple[Rows, list[Value]]:
    """The contents as rows that can take the value too, and its leaves."""
    copier = _Copier(m)
    described = copier(value)
    rows = as_rows(m, found, described)
    _note_doubling(m, copier)
    _freeze(m, [owner for owner in copier.opened if owner is not window])
    return rows, packing.item_row(rows.item, described)


def _window(m: Machine, inner: Any, owner: Any, position: Any) -> Member | None:
    if type(inner) is not list or not m.heap.is_fresh(inner) or type(m.refine(_own(m, owner))) is Member:
        return None
    if m.heap.row(inner) or m.heap.row(owner):
        return None
    at = ops.apply("where", position < 0, position + length(m, owner), position)
    return Member(owner, at, m.heap.get((id(owner), STAMP)))


def _adopt(m: Machine, owner: Any, value: Any, position: Any) -> None:
    """A list that has just become a row is, from now on, a window on that row."""
    if type(value) is not list or not m.is_transient(value):
        return
    earlier, window = m.concrete(_own(m, value)), _window(m, value, owner, position)
    if type(earlier) is Member:
        _share(m, owner, m.concrete(earlier.parts[0]))
    elif window:
        m.heap.put((id(value), ITEMS), window)
    else:
        _freeze(m, [value])


def _share(m: Machine, *owners: Any) -> None:
    if type(found := contents(m, owners[0])) is Rows:
        copies.note_doubling(m, copies.classes_in(found.item))
    if any(holds_lists(contents(m, owner)) for owner in owners):
        for owner in owners:
            m.heap.put((id(owner), SHARES), True)


def _entry(m: Machine, rows: Rows, position: Any, copied: bool = True) -> Any:
    leaves = m.emit(lambda: [ops.list_get(column, position) for column in rows.columns])
    return packing.realise(m.heap, packing.fill(rows.item, iter(leaves), True), copied=copied)


def _count(m: Machine, found: Any) -> Any:
    if type(found) is Items:
        return len(found.parts)
    first = found.columns[0]
    known = m.recall(("length", first))
    return m.remember(("length", first), ops.list_len(first)) if known is None else known


def length(m: Machine, owner: Any) -> Any:
    return m.operation(lambda: _count(m, contents(m, owner)))


def is_open(m: Machine, value: Any) -> bool:
    """Whether this is a list, a deque or a set whose length may be known only at run time."""
    return isinstance(value, (*BOTH, set)) and any(type(x) is Rows for _, x in options_of(m.refine(_own(m, value))))


def static_items(m: Machine, owner: Any) -> tuple[Any, ...]:
    found = contents(m, owner)
    if isinstance(found, Items):
        return found.parts
    return tuple(get(m, owner, place) for place in range(m.pin(length(m, owner))))


def are_alike(items: Sequence[Any]) -> bool:
    """Whether one IR list can hold them."""
    kinds = {types.erase(x.type) if type(x) is Value else abstract.number_type(x) for x in items}
    return len(kinds) == 1 and None not in kinds


def _are_records(m: Machine, items: Sequence[Any]) -> bool:
    """Whether a list of run-time length suits them."""
    are_data = len(m.scopes) > 1 and all(type(x) is tuple or m.heap.is_fresh(x) for x in items)
    return are_alike(items) or (are_data and len(set(map(type, items))) == 1)


def _make_in_graph(m: Machine, rows: Sequence[Any]) -> None:
    """Start again with a graph loop for the rows of a matrix. Then an index into it is no branch for each row."""
    sites = {site_of(maker[0]) for row in rows if (maker := m.heap.makers.get(id(row)))}
    if sites - m.plan.row_sites and not m.plan.unroll:
        m.plan.row_sites |= sites
        raise Restart


def pick(m: Machine, items: Sequence[Any], position: Any, what: str = "tuple") -> Any:
    """`items[position]`. With a run-time position, unlike items give a choice."""
    position, count = ops.known(position), len(items)
    if isinstance(position, int) or not count:
        if not count or not -count <= position < count:
            m.throw(IndexError, f"{what} index out of range")
        return items[position]
    if (found := lookups.pick(m, items, position)) is not MISSING:
        return found
    if are_alike(items):
        values = packing.defined(list(items), [types.INT] * count)
        return m.emit(lambda: ops.list_get(ops.list_new(*values, item=values[0].type), position))
    loops.prefer_constant(m, position)
    most = abstract.MAX_ALTERNATIVES if m.plan.portable else MAX_PICKED_LISTS  # ONNX has no lists of lists.
    if count > most and all(type(item) is list and m.heap.is_fresh(item) for item in items):
        _make_in_graph(m, items)
    if count > abstract.MAX_ALTERNATIVES:
        raise Refusal(f"a run-time position picks among more than {abstract.MAX_ALTERNATIVES} unlike items")
    inside = (position < count) & (position >= -count)
    m.emit(lambda: structure.require(inside, IndexError, f"{what} index out of range"))
    at = ops.apply("where", position < 0, position + count, position)
    return m.simplified(choose((ops.apply("eq", at, place), value) for place, value in enumerate(items)))


def slice_bounds(m: Machine, key: slice) -> slice:
    parts = (m.concrete(part) for part in (key.start, key.stop, key.step))
    return slice(*(None if part is None else numbers.index(m, part) for part in parts))


def _is_known(key: slice) -> bool:
    return not any(isinstance(part, Value) for part in (key.start, key.stop, key.step))


def pinned_slice(m: Machine, key: slice) -> slice:
    return slice(*(m.pin(part) if isinstance(part, Value) else part for part in (key.start, key.stop, key.step)))


def _span(m: Machine, key: slice, count: Any) -> iteration.Steps:
    step = 1 if key.step is None else key.step
    if m.decide(ops.apply("eq", step, 0)):
        m.throw(ValueError, "slice step cannot be zero")
    low, high = (0, count) if m.decide(ops.apply("lt", 0, step)) else (-1, count - 1)

    def clamped(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        bound = ops.apply("where", bound < 0, bound + count, bound)
        return ops.apply("minimum", ops.apply("maximum", bound, low), high)

    first, last = (low, high) if low == 0 else (high, low)
    return iteration.steps(clamped(key.start, first), clamped(key.stop, last), step)


def _sliced(m: Machine, owner: Any, key: slice) -> Any:
    found, key = contents(m, owner), slice_bounds(m, key)
    if isinstance(found, Items) and not found.parts and not isinstance(key.step, Value) and key.step != 0:
        return new(m, ())
    if isinstance(found, Items) and (_is_known(key) or not _are_records(m, found.parts)) and key.step != 0:
        return new(m, found.parts[pinned_slice(m, key)])
    start, step, count = _span(m, key, length(m, owner)).parts
    rows = as_rows(m, found)
    columns = tuple(ops.list_slice(column, ops.apply("maximum", start, 0), count, step) for column in rows.columns)
    made = m.heap.new(OpenTuple if type(owner) is OpenTuple else list, {ITEMS: Rows(rows.item, columns)})
    _share(m, made, owner)
    return made


@builtin(*methods("__getitem__", *BOTH))
def get(m: Machine, owner: Any, key: Any) -> Any:
    key = m.concrete(key)
    if type(key) is slice:
        if isinstance(owner, collections.deque):
            m.throw(TypeError, "sequence index must be integer, not 'slice'")
        return _sliced(m, owner, key)
    found, position, before = contents(m, owner), numbers.index(m, key), m.heap.now()
    if isinstance(found, Items):
        return pick(m, found.parts, position, "list")
    value = _entry(m, found, position)
    m.assume(ops.apply("ne", _count(m, found), 0), True)  # Code for an empty list would meet types that no run has.
    for _, inner in options_of(value):
        if m.heap.is_newer(inner, before) and (window := _window(m, inner, owner, position)):
            m.heap.fields[id(inner)] = {**_serial_of(m, inner), ITEMS: window}
    return value


def _place(m: Machine, found: Items, position: int, message: str) -> int:
    if not -len(found.parts) <= position < len(found.parts):
        m.throw(IndexError, message)
    return position % len(found.parts)


def _is_fixed(m: Machine, found: Any, position: Any) -> bool:
    """Whether a change at this position leaves the length and the items known."""
    if isinstance(found, Items) and isinstance(position, Value) and not are_alike(found.parts):
        loops.prefer_constant(m, position)
    return isinstance(found, Items) and isinstance(position, int)


def _splice(m: Machine, owner: Any, key: slice, values: Any) -> Any:
    """Replace a slice, or with MISSING delete it. The general case is in the prelude."""
    found, key = contents(m, owner), slice_bounds(m, key)
    if not isinstance(found, Items) or not _is_known(key):
        return DECLINED
    parts = list(found.parts)
    if key.step == 0:
        m.throw(ValueError, "slice step cannot be zero")
    if values is MISSING:
        del parts[key]
        return store(m, owner, Items(*parts))
    given, room = m.concrete(iteration.as_tuple(m, values)), len(parts[key])
    if key.step not in (None, 1) and len(given) != room:
        m.throw(ValueError, f"attempt to assign sequence of size {len(given)} to extended slice of size {room}")
    parts[key] = given
    return store(m, owner, Items(*parts))


@builtin(*methods("__setitem__", *BOTH))
def _set(m: Machine, owner: Any, key: Any, value: Any) -> Any:
    key = m.concrete(key)
    if type(key) is slice:
        return _splice(m, owner, key, value)
    found: Any = contents(m, owner)
    position = numbers.index(m, key)
    if _is_fixed(m, found, position):
        at = _place(m, found, position, "list assignment index out of range")
        return store(m, owner, Items(*found.parts[:at], value, *found.parts[at + 1 :]))
    value = _one_object(m, value)
    store(m, owner, _put(m, found, value, lambda column, leaf: ops.list_set(column, position, leaf)))
    return _adopt(m, owner, value, position)


@builtin(list.append)
def append(m: Machine, owner: Any, value: Any) -> None:
    owner = m.boundary.appended_to(owner)
    found = contents(m, owner)
    if isinstance(found, Items):
        return store(m, owner, Items(*found.parts, value))
    value = _one_object(m, value)
    store(m, owner, _put(m, found, value, ops.list_append), moves=False)
    _adopt(m, owner, value, -1)


@builtin(collections.deque.append)
def _append_to_deque(m: Machine, owner: Any, value: Any) -> Any:
    """The general case, which minds `maxlen`, is in the prelude."""
    return DECLINED if m.boundary.appended_to(owner) is owner else append(m, owner, value)


@builtin(list.insert)
def _insert(m: Machine, owner: Any, key: Any, value: Any) -> None:
    found: Any = contents(m, owner)
    position = numbers.index(m, m.concrete(key))
    if _is_fixed(m, found, position):
        return store(m, owner, Items(*found.parts[:position], value, *found.parts[position:]))
    value = _one_object(m, value)
    store(m, owner, _put(m, found, value, lambda column, leaf: ops.list_insert(column, position, leaf)))
    _freeze(m, [value] if m.is_transient(value) else [])


@builtin(list.pop)
def _pop(m: Machine, owner: Any, key: Any = -1) -> Any:
    found: Any = contents(m, owner)
    position = numbers.index(m, m.concrete(key))
    if _is_fixed(m, found, position) or (isinstance(found, Items) and not found.parts):
        at = _place(
            m, found, position if found.parts else 0, "pop index out of range" if found.parts else "pop from empty list"
        )
        store(m, owner, Items(*found.parts[:at], *found.parts[at + 1 :]))
        return found.parts[at]
    rows = as_rows(m, found)
    is_shared = m.heap.get((id(owner), SHARES)) is not MISSING or copies.may_be_held_elsewhere(m, rows.item)
    value = _entry(m, rows, position, copied=is_shared)
    store(m, owner, Rows(rows.item, tuple(ops.list_delete(column, position) for column in rows.columns)))
    return value


@builtin(collections.deque.pop)
def _pop_from_deque(m: Machine, owner: Any, *args: Any) -> Any:
    return m.throw(TypeError, "deque.pop() takes no arguments") if args else _pop(m, owner)


@builtin(*methods("__delitem__", *BOTH))
def _delete(m: Machine, owner: Any, key: Any) -> Any:
    key = m.concrete(key)
    if type(key) is slice:
        return _splice(m, owner, key, MISSING)
    _pop(m, owner, key)
    return None


@builtin(list.extend)
def _extend(m: Machine, owner: Any, values: Any) -> Any:
    values = m.concrete(values)
    if type(values) not in (list, OpenTuple, tuple, torchlib.Size):
        return DECLINED
    owner = m.boundary.appended_to(owner) if type(owner) is not collections.deque else owner
    found, more = contents(m, owner), contents(m, values) if isinstance(values, list) else Items(*values)
    if isinstance(more, Items):
        if isinstance(found, Items):
            return store(m, owner, Items(*found.parts, *more.parts))
        for value in more.parts:
            append(m, owner, value)
        return None
    if isinstance(found, Items) and not found.parts:
        store(m, owner, more)
    else:
        first = as_rows(m, found, more.item)
        added = packing.flatten(abstract.Many(first.item), abstract.Many(more.item, more.columns))
        columns = map(ops.list_concat, first.columns, added)
        store(m, owner, Rows(first.item, tuple(columns)), moves=False)
    return _share(m, owner, values)


@builtin(intrinsics.sift)
def _sift(m: Machine, kept: Any, *others: Any) -> None:
    owners = [m.concrete(owner) for owner in (kept, *others)]
    lists = [_rows_of(m, owner) for owner in owners]
    columns = [column for rows in lists for column in rows.columns]

    def step(position: Value, *made: Value) -> list[Value]:
        def append() -> list[Value]:
            return [ops.list_append(new, ops.list_get(old, position)) for new, old in zip(made, columns, strict=True)]

        return structure.branch(ops.list_get(columns[0], position), append, lambda: made)

    empty = [column for rows in lists for column in packing.flatten(abstract.Many(rows.item), None)]
    sifted = iter(structure.count_up(ops.list_len(columns[0]), empty, step))
    for owner, rows in zip(owners, lists, strict=True):
        store(m, owner, Rows(rows.item, tuple(next(sifted) for _ in rows.columns)))


@builtin(*methods("clear", *BOTH))
def _clear(m: Machine, owner: Any) -> None:
    store(m, owner, Items())


builtin(*methods("__len__", *BOTH, set))(length)


@builtin(list)
def from_values(m: Machine, values: Any = ()) -> Any:
    made = new(m, (), m.calling)
    calls.call(m, list.extend, (made, values))
    return made


@builtin(list.__mul__, list.__rmul__)
def _repeat(m: Machine, owner: Any, count: Any) -> Any:
    count = numbers.index(m, m.concrete(count))
    found = contents(m, owner)
    return new(m, found.parts * count) if isinstance(found, Items) and isinstance(count, int) else DECLINED
