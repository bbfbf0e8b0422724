"""Objects that the graph holds by reference.

A list of run-time length, a loop and a recursive call hold copies of the objects that they are given. Where a copy will
not do, because the object changes, is a key, or is a link of a chain that grows, capture starts again and keeps all
objects of that origin in a *pool*: a graph list for each field, with a row for each object. The interpreter's object is
then a *handle*, whose only field is its row. Many handles may have one row, and a row lasts until the call ends.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

from anabranch.capture.builtins import lists
from anabranch.capture.flow import abstract, copies, packing
from anabranch.capture.flow.abstract import AbstractState, AbstractValue
from anabranch.capture.interpreter.heap import SERIAL, Moment
from anabranch.capture.interpreter.signals import Exit, Refusal, Restart
from anabranch.capture.interpreter.values import (
    CONTAINERS,
    DEAD,
    ITEMS,
    MISSING,
    ORDER,
    ROW,
    TABLE,
    VERSION,
    Cell,
    Frame,
    Items,
    Marker,
    Rows,
    options_of,
)
from anabranch.capture.plan import Pooling
from anabranch.ir import INT, Value, ops, structure

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

FEW_TRIPS = 16  # A loop with no more is unrolled, rather than given a pool.
MAX_GENERATOR_DEPTH = 4
_COUNT = Marker("count")


class Pool:
    def __init__(self, m: Machine, model: Any, keys: list[Any]) -> None:
        self.m, self.model, self.keys, self.ordinal = m, model, keys, len(m.pools.pools)
        with m.heap.before_the_call():
            self.fields = m.heap.new(Cell, {_COUNT: 0, **dict.fromkeys(keys, Items())})
        del m.heap.sites[id(self.fields)]  # Like an outside object, it is the same one in every pass of a loop.

    def rows(self, key: Any) -> Any:
        return self.m.heap.get((id(self.fields), key))

    def contents(self) -> list[Any]:
        return [self.rows(key) for key in self.keys]

    def number(self, row: Any) -> Any:
        """Tells the object from all others. It is odd, which no address and no serial number is."""
        return (self.ordinal * 2**40 + row) * 16 + 1

    def require_keys(self, keys: Iterable[Any]) -> None:
        if new := [key for key in keys if key not in self.keys]:
            self.keys += new
            raise Restart

    def entry(self, key: Any, row: Any, when: Any = True) -> AbstractValue:
        """A field of an object, if the bool holds. If not, the row may be undefined."""
        m, rows = self.m, self.rows(key)

        def get(column: Value) -> Value:  # A second read gives the same values, of which the path may know more.
            known = m.recall(("entry", column, row))
            return m.remember(("entry", column, row), ops.list_get(column, row)) if known is None else known

        if type(rows) is not Rows:
            return None
        leaves = _only_if(when, lambda: list(map(get, rows.columns)), lambda: packing.item_row(rows.item, None))
        return packing.fill(rows.item, iter(leaves), True)

    def change(self, key: Any, value: Any, change: Callable[[Value, Value], Value]) -> None:
        self.m.heap.put((id(self.fields), key), lists.with_copy(self.m, self.rows(key), value, change))

    def copy(self, row: Any, when: Any, is_numbered: bool) -> abstract.Parts:
        """The description of an object by its fields. Without `when`, it is only that of their structure."""
        keys = [key for key in self.keys if key is not VERSION]
        parts = [getattr(self.rows(key), "item", None) if when is None else self.entry(key, row, when) for key in keys]
        if is_numbered:
            (serial,) = [None] if when is None else _only_if(when, lambda: [self.number(row)], lambda: [0])
            keys, parts = [*keys, SERIAL], [*parts, abstract.Leaf(INT, serial)]
        kind: tuple[Any, ...] = type(self.model), None, tuple(keys)
        return abstract.Parts(kind, tuple(parts), self.model, tuple(keys))


def _only_if(when: Any, then: Callable[[], list[Any]], otherwise: Callable[[], list[Any]]) -> list[Any]:
    return then() if ops.known(when) is True else structure.branch(when, then, otherwise)


class Pools:
    """Reads and writes the fields of handles, for the heap."""

    def __init__(self, m: Machine) -> None:
        self.m = m
        self.pools: dict[tuple[type, Hashable], Pool] = {}

    def read(self, pool: Pool, row: Any, key: Any) -> Any:
        value = packing.realise(self.m.heap, pool.entry(key, row), copied=True) if key in pool.keys else MISSING
        if value is DEAD:  # An early pass of a fixed point has the handle, and not yet the row.
            self.m.require(False, "an object is used before it is made")
            raise Exit(DEAD)
        return value

    def write(self, pool: Pool, row: Any, key: Any, value: Any) -> None:
        pool.require_keys([key])
        self.admit(value)
        pool.change(key, value, lambda column, leaf: ops.list_set(column, row, leaf))

    def request(self, objects: Iterable[Any]) -> None:
        """Start again with pools for these objects, if that is a change."""
        m, is_change = self.m, False
        if not m.plan.allows_pools or any(x.can_unroll and 0 < (x.iterations or 0) <= FEW_TRIPS for x in m.loops):
            return
        for origin, made in {m.heap.origin(made): made for made in objects}.items():
            pooling = m.plan.pooled.get(origin)
            if origin is not None and pooling is None:
                m.plan.pooled[origin], is_change = Pooling([]), True
            elif pooling and not (pooling.is_early or isinstance(made, CONTAINERS)):
                pooling.is_early = is_change = True
        if is_change:
            raise Restart

    def notice_growth(self, before: AbstractState, after: AbstractState) -> None:
        """A fixed point is not in sight. Objects of which a value holds ever more may be the links of a chain."""
        if max(map(_generator_depth, after.values())) > MAX_GENERATOR_DEPTH:
            raise Refusal("a generator calls itself to a depth that is known only at run time", "collect in a list")
        origin = self.m.heap.origin
        old, new = _census(before, origin), _census(after, origin)
        more = {name for key in old.keys() & new.keys() for name in new[key] - old[key] if name and old[key][name]}
        growing = [made for shape in after.values() for made in _objects(shape) if origin(made) in more]
        self.request([made for made in growing if not isinstance(made, CONTAINERS)] or growing)

    def _is_due(self, value: Any) -> bool:
        """Whether this object belongs in a pool, and is not in it yet."""
        m = self.m
        return m.heap.origin(value) in m.plan.pooled and not m.heap.row(value) and not copies.is_copy(m, value)

    def allocated(self, made: Any) -> None:
        if self._is_due(made) and self.m.plan.pooled[self.m.heap.origin(made)].is_early:
            self._enter([made])

    def evaluated(self, value: Any, since: Moment) -> None:
        """An object enters its pool when the expression that makes it ends, and so it has all its fields."""
        if any(self.m.heap.is_newer(option, since) and self._is_due(option) for _, option in options_of(value)):
            self.admit(value, since)

    def admit(self, value: Any, since: Moment | None = None) -> None:
        """Put what the value reaches into the pools. One that is still being built has to be there from its start."""
        heap = self.m.heap
        if self.m.plan.pooled:
            describer = self.m.describer(Moment(0, 0))
            describer.count([value])
            due = [made for key in describer.references if self._is_due(made := heap.objects[key])]
            self.request(made for made in due if not (since and heap.is_newer(made, since)))
            self._enter(due)

    def _pool_for(self, made: Any, keys: Iterable[Any]) -> Pool:
        kind = type(made), self.m.heap.origin(made)
        if kind not in self.pools:
            known = self.m.plan.pooled[kind[1]].keys
            known += [key for key in keys if key not in known]
            self.pools[kind] = Pool(self.m, made, known)
        self.pools[kind].require_keys(keys)
        return self.pools[kind]

    def _enter(self, objects: list[Any]) -> None:
        heap, entries = self.m.heap, []
        for made in objects:  # They may refer to each other, so all have rows before any is copied.
            fields = {key: value for key, value in heap.fields[id(made)].items() if _is_field(key)}
            pool = self._pool_for(made, fields)
            for key in fields:
                heap.put((id(made), key), MISSING)
            row = heap.get((id(pool.fields), _COUNT))
            heap.put((id(pool.fields), _COUNT), row + 1)
            heap.put((id(made), ROW), (pool, row))
            entries.append((pool, {VERSION: 0} | fields))
        for pool, fields in entries:
            for key in pool.keys:
                pool.change(key, fields.get(key, MISSING), ops.list_append)


def _is_field(key: Any) -> bool:
    return type(key) in (str, tuple) or key in (ITEMS, ORDER, TABLE, VERSION)


def _objects(shape: AbstractValue) -> list[Any]:
    found = (getattr(part, "model", getattr(part, "value", None)) for part in abstract.walk(shape))
    return [made for made in found if made is not None]


def _census(state: AbstractState, origin: Callable[[Any], Hashable]) -> dict[Any, Counter[Hashable]]:
    """How many objects of each origin each value may hold at once, or names. Shared ones are counted together."""

    def count(shape: AbstractValue) -> Counter[Hashable]:
        match shape:
            case abstract.Same(value):
                return Counter([origin(value)])
            case abstract.Parts(_, parts, model):
                return sum(map(count, parts), Counter([origin(model)]))
            case abstract.OneOf(options):
                named = [option for option in options if isinstance(option, abstract.Same)]
                return functools.reduce(operator.or_, map(count, options), sum(map(count, named), Counter()))
            case abstract.Many(item):
                return count(item)
        return Counter()

    found: dict[Any, Counter[Hashable]] = defaultdict(Counter)
    for key, shape in state.items():
        found[abstract.Shared if isinstance(key, abstract.Shared) else key] += count(shape)
    return found


def _generator_depth(shape: AbstractValue, outer: tuple[Any, ...] = ()) -> int:
    """How many waiting generators of one function are inside one another."""
    model = getattr(shape, "model", None)
    path = (*outer, model.code) if type(model) is Frame and not model.code.is_internal else outer
    inner = getattr(shape, "parts", None) or getattr(shape, "options", ())
    return max([path.count(path[-1]) if path else 0, *(_generator_depth(part, path) for part in inner)])


def reached(describer: abstract.Describer) -> list[Any]:
    """Count on through the pools of the handles that the describer has counted. Gives their contents."""
    seen: list[Pool] = []
    while new := [pool for pool in describer.pools if pool not in seen]:
        seen += new
        describer.count([rows for pool in new for rows in pool.contents()])
    return [rows for pool in seen for rows in pool.contents()]
