"""Turns interpreter values into IR patterns, from which a run builds the real Python value."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

from anabranch.capture.flow import abstract, packing, pools
from anabranch.capture.flow.abstract import AbstractValue, Describer, Unifier
from anabranch.capture.interpreter.heap import SERIAL
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    CHAIN,
    CONTAINERS,
    ITEMS,
    ORDER,
    TABLE,
    Array,
    Entity,
    Items,
    Member,
    Method,
    OpenTuple,
    Order,
    Range,
    Text,
    Unknown,
    class_of,
)
from anabranch.capture.pytorch.identity import Address
from anabranch.ir import Region, Value, ops
from anabranch.ir.interface import patterns as p

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


class Snapshot(Describer):
    """Describes objects by their present contents, the outside ones that `opens` picks too."""

    def __init__(self, m: Machine, opens: Callable[[Any], bool], hidden: tuple[str, ...] = ()) -> None:
        super().__init__(m.heap, m.refine, opens)
        self.m, self.hidden = m, hidden  # The attributes that are left out.
        self.spreads = False  # Whether a dict with run-time keys is described, by lists.
        self.numbers = False  # Whether the serial numbers of objects are described.
        self.identities: Mapping[int, int] = {}  # Of the objects that must stay one, by id.
        self.reads_windows = True  # Whether an inner list is described by its row, and not by the list around it.
        self.open_pools: list[pools.Pool] = []

    def __call__(self, value: Any, depth: int = 0) -> AbstractValue:
        from anabranch.capture.builtins import lists

        if type(value := self.refine(value)) is OpenTuple and self.spreads:
            items = self.m.heap.new(list, {ITEMS: lists.resolved(self.m, value, self.conditions)})
            return abstract.Parts(OpenTuple, (self(items, depth),))
        if type(value) is OpenTuple:  # The results of a `Program` have a fixed structure, so its length is pinned.
            value = self.m.operation(functools.partial(lists.static_items, self.m, value))
        found = super().__call__(int(value) if type(value) is Address else value, depth)
        return found if depth else self._by_value(found, True, depth)

    def _object(self, value: Any, depth: int) -> AbstractValue:
        """An identity is part of the kind, so that no other object is unified with this one."""
        found: Any = super()._object(value, depth)
        identity = self.identities.get(id(value))
        return dataclasses.replace(found, kind=(*found.kind, identity)) if identity else found

    def _is_reference(self, shape: AbstractValue) -> bool:
        if isinstance(shape, abstract.Same):
            return self.opens(shape.value)
        return bool(abstract.pool_of(shape)) or _is_window(shape)

    def _by_value(self, shape: Any, when: Any, depth: int) -> AbstractValue:
        """With their present contents for handles, and for the older objects that graph lists name by identity.

        The leaves are defined only if the bool `when` holds. Without it, only the structure is wanted.
        """
        if not any(map(self._is_reference, abstract.walk(shape))):
            return shape
        if isinstance(shape, abstract.Same):
            return self._by_value(self(shape.value, depth + 1), when, depth + 1)
        if pool := abstract.pool_of(shape):
            return self._pooled(pool, shape.parts[0].value, when, depth + 1)
        if _is_window(shape):
            return self._by_value(self._row(shape, when, depth + 1), when, depth + 1)
        if isinstance(shape, abstract.Parts):
            return dataclasses.replace(shape, parts=tuple(self._by_value(x, when, depth + 1) for x in shape.parts))
        if isinstance(shape, abstract.OneOf):
            whens = itertools.repeat(None) if when is None else [ops.apply("and", when, x) for x in shape.conditions]
            return dataclasses.replace(
                shape, options=tuple(map(self._by_value, shape.options, whens, itertools.repeat(depth)))
            )
        item = Unifier().item(self._by_value(shape.item, None, depth + 1))
        if when is None:
            return abstract.Many(item)
        return abstract.Many(item, tuple(packing.converted(shape, item, lambda x: self._by_value(x, True, depth + 1))))

    def _row(self, window: AbstractValue, when: Any, depth: int) -> AbstractValue:
        """The contents of the row that a window shows. For the structure alone, a made-up one is read and dropped."""
        from anabranch.capture.builtins import lists

        m, start = self.m, self.m.checkpoint()
        if when is None:
            m.enter(Region())
            window = packing.fill(window, (ops.undefined(type=type_) for type_ in packing.leaf_types(window)))
        inner = m.heap.new(list, {ITEMS: packing.realise(m.heap, window)})
        found = self(lists.resolved(m, inner, [] if when is None else [when]), depth)
        if when is None:
            m.restore(start)
        return found

    def _pooled(self, pool: pools.Pool, row: Any, when: Any, depth: int) -> AbstractValue:
        if pool in self.open_pools:
            cause = f"a `{type(pool.model).__name__}` leaves the graph, and it is linked to any number of its like"
            raise Refusal(cause, "pass on the values that it holds")
        self.open_pools.append(pool)
        found = self._by_value(pool.copy(row, when, self.numbers), when, depth)
        self.open_pools.pop()
        return found

    def contents(self, owner: Any) -> dict[Any, Any]:
        from anabranch.capture.builtins import dicts, lists

        m = self.m
        if isinstance(owner, Entity):
            raise Refusal(
                f"a {owner.stands_for.__name__} object cannot leave the graph", "pass on the values that it gives"
            )
        found: dict[Any, Any] = {name: m.heap.read(owner, name) for name in dicts.attribute_names(m, owner)}
        table = m.refine(m.heap.read(owner, TABLE)) if isinstance(owner, dict) and m.heap.is_fresh(owner) else p.MISSING
        if table is not p.MISSING:
            if not self.spreads or not m.heap.is_fresh(table):
                raise _has_run_time_keys()
            found[ITEMS] = Items(*(m.heap.read(table, name) for name in ("keys", "values", "present")))
        elif isinstance(owner, dict):
            keys = dicts.possible_keys(m, owner)
            found |= {(key,): m.heap.read(owner, (key,)) for key in keys}
            found[ORDER] = m.heap.read(owner, ORDER) if m.heap.is_fresh(owner) else Order(tuple(keys))
        elif isinstance(owner, CONTAINERS):
            found[ITEMS] = (
                lists.resolved(m, owner, self.conditions) if self.reads_windows else m.heap.read(owner, ITEMS)
            )
        for cls, name in ((collections.deque, "maxlen"), (collections.defaultdict, "default_factory")):
            if self.spreads and isinstance(owner, cls):
                found[name] = m.heap.read(owner, name)
        if self.numbers and m.heap.is_fresh(owner):
            found[SERIAL] = m.heap.get((id(owner), SERIAL))
        return {key: value for key, value in found.items() if value is not p.MISSING and key not in self.hidden}


def _is_window(shape: AbstractValue) -> bool:
    return isinstance(shape, abstract.Parts) and shape.kind == (Member, None)


def _has_run_time_keys() -> Refusal:
    return Refusal("a dict with run-time keys cannot leave the graph in this way", "use `list(d.items())`")


def count_references(m: Machine, values: list[Any], opens: Callable[[Any], bool]) -> collections.Counter[int]:
    """How often these values reach each object that `opens` picks, by id. A graph list may hold one many times."""
    snapshot = Snapshot(m, opens)
    snapshot.spreads = True
    snapshot.reads_windows = False
    snapshot.count(list(values))
    pools.reached(snapshot)
    return snapshot.references + collections.Counter(list(snapshot.kept))


def is_data(m: Machine, value: Any) -> bool:
    """Whether a run needs the contents of this object, and not the object."""
    return (
        m.heap.is_fresh(value)
        or isinstance(value, CONTAINERS)
        or m.boundary.is_changed(value)
        or (m.outside.is_argument(value) and dataclasses.is_dataclass(value))
    )


def _unknown_in(shape: AbstractValue) -> Unknown | None:
    return next(
        (s.value for s in abstract.walk(shape) if isinstance(s, abstract.Same) and type(s.value) is Unknown), None
    )


def _require_known(m: Machine, described: Any, reached: Any) -> None:
    """Refuse the paths on which a described value holds one that the graph does not have."""
    if (unknown := _unknown_in(described)) is None:
        return
    if not m.refuses_late or isinstance(described, abstract.Many):
        raise Refusal(unknown.reason)
    if isinstance(described, abstract.OneOf):
        for when, option in zip(described.conditions, described.options, strict=True):
            _require_known(m, option, ops.apply("and", reached, when))
    elif isinstance(described, abstract.Parts):
        for part in described.parts:
            _require_known(m, part, reached)
    else:
        m.require(ops.apply("not", reached), unknown.reason)


def of_value(
    m: Machine,
    value: Any,
    opens: Callable[[Any], bool] | None = None,
    errors: bool = False,
    others: Callable[[Any], p.Pattern] | None = None,
    hidden: tuple[str, ...] = (),
    identities: Mapping[int, int] | None = None,
) -> tuple[p.Pattern, list[Value]]:
    """A pattern for the value as it is now, and the leaves that it reads."""
    snapshot = Snapshot(m, opens or functools.partial(is_data, m), hidden)
    snapshot.identities, snapshot.spreads = identities or {}, not m.plan.portable
    snapshot.numbers = identities is not None
    described = snapshot(value)
    if not errors:
        _require_known(m, described, True)
    shape = Unifier(abstract.MAX_ALTERNATIVES)(described)
    leaves = packing.defined(packing.flatten(shape, described, True), packing.leaf_types(shape, True))

    def constant(value: Any) -> p.Pattern:
        if isinstance(value, Unknown):
            return p.Const("an operation failed at run time")
        if others is None:
            m.outside.identify(value)
        return (others or p.Const)(value)

    return of_shape(shape, itertools.count(), constant, snapshot.spreads), leaves


def of_shape(
    shape: AbstractValue, numbers: Iterator[int], constant: Callable[[Any], p.Pattern] = p.Const, spreads: bool = False
) -> p.Pattern:
    """The pattern of tagged flat values, whose leaves have these positions. With `spreads` it is only ever built."""
    match shape:
        case abstract.Leaf():
            return p.Leaf(next(numbers))
        case abstract.Same(value):
            return constant(value)
        case abstract.OneOf(options):
            return p.Choice(next(numbers), tuple(of_shape(option, numbers, constant, spreads) for option in options))
        case abstract.Many(item):
            pattern = of_shape(item, numbers, constant, spreads)
            return p.Repeated(pattern if p.leaves(pattern) else p.Choice(next(numbers), (pattern,)))
        case abstract.Parts(kind, parts, model, keys):
            inner = [of_shape(part, numbers, constant, spreads) for part in parts]
            if model is None:
                return p.Object(p.BOUND_METHOD, tuple(inner)) if _is_python_method(shape) else _group(kind, inner)
            fields = dict(zip(keys, inner, strict=True))
            made, identity = _object(model, fields, spreads), kind[3:]  # type: ignore[index]
            if identity:
                made = _options(made, lambda form: dataclasses.replace(form, identity=identity[0]))
            return p.Object(p.NUMBERED, (fields[SERIAL], made)) if SERIAL in fields else made
    return p.Const(None)


def _group(kind: Any, parts: list[p.Pattern]) -> p.Pattern:
    if kind is OpenTuple:
        return p.Object(p.OPEN_TUPLE, tuple(parts))
    if type(kind) is not tuple:
        return p.sequence(kind, parts)
    if kind[0] is Text:
        return substitute(kind[1], parts)
    if kind[0] is Array:
        return p.Object(p.ClassRef.of(kind[1]), tuple(parts))
    if kind[0] in (Items, Range):
        return p.sequence(list if kind[0] is Items else range, parts)
    raise Refusal(f"a `{kind[0].stands_for.__name__}` object cannot leave the graph", "turn it into a list or a tuple")


def _is_python_method(shape: abstract.Parts) -> bool:
    """Those of built-in classes are bound in another way."""
    if type(shape.kind) is not tuple or shape.kind[0] is not Method:
        return False
    return all(isinstance(getattr(x, "value", None), FunctionType) for x in abstract.alternatives(shape.parts[0]))


def _options(pattern: p.Pattern, change: Callable[[Any], p.Pattern]) -> p.Pattern:
    if isinstance(pattern, p.Choice):
        return p.Choice(pattern.tag, tuple(_options(option, change) for option in pattern.options))
    return change(pattern)


def _object(model: Any, fields: dict[Any, p.Pattern], spreads: bool) -> p.Pattern:
    cls = type(model)
    if TABLE in fields and isinstance(model, dict):
        raise _has_run_time_keys()
    if cls is list:
        return fields[ITEMS]
    if cls is OpenTuple and spreads:
        return p.Object(p.OPEN_TUPLE, (fields[ITEMS],))
    if isinstance(model, (functools.partial, Entity)):
        raise Refusal(f"a `{cls.__name__}` that the program made cannot leave the graph", "use a plain list or dict")
    given = fields.pop("args", None) if isinstance(model, BaseException) else fields.get(ITEMS)
    names = [key for key in fields if type(key) is str and key not in (*CHAIN, "__traceback__")]
    names += [key for key in CHAIN if key in fields]
    attributes = tuple((name, fields[name]) for name in names)

    def with_items(items: Any) -> p.Pattern:
        is_open_set = isinstance(model, set) and isinstance(items, p.Repeated)
        if (spreads and is_open_set) or (isinstance(model, collections.deque) and "maxlen" in fields):
            return p.Object(p.ClassRef.of(cls), (items,), attributes)
        if isinstance(items, p.Repeated):
            raise Refusal(
                f"a `{class_of(model).__name__}` of run-time length cannot leave the graph", "turn it into a list"
            )
        return p.Object(p.ClassRef.of(cls), items.items if items else (), attributes)

    def with_entries(order: Any) -> p.Pattern:
        keys = order.value.keys if order else ()
        entries = [part for key in keys if (key,) in fields for part in (p.Const(_real_key(key)), fields[key,])]
        return with_items(p.sequence(list, entries))

    has_entries = isinstance(model, dict) and given is None
    return _options(fields.get(ORDER), with_entries) if has_entries else _options(given, with_items)  # type: ignore[arg-type]


def _real_key(key: Any) -> Any:
    if type(key) is Value:
        raise Refusal("a dict whose keys are tensors cannot leave the graph", "use a list of pairs")
    if type(key) is tuple:
        return tuple(map(_real_key, key))
    return int(key) if type(key) is Address else key


def substitute(pattern: p.Pattern, leaves: Any) -> p.Pattern:
    """Put `leaves[index]`, a `Leaf` or a `Const`, for each leaf."""
    match pattern:
        case p.Leaf(index):
            return leaves[index]
        case p.Choice(tag, options):
            if isinstance(leaves[tag], p.Const):
                return substitute(options[leaves[tag].value or 0], leaves)
            return p.Choice(leaves[tag].index, tuple(substitute(option, leaves) for option in options))
        case p.Object(cls, items, attributes, identity):
            new = tuple((name, substitute(value, leaves)) for name, value in attributes)
            return p.Object(cls, tuple(substitute(item, leaves) for item in items), new, identity)
        case p.Repeated(item, identity):
            return p.Repeated(substitute(item, leaves), identity)
        case p.Formatted(value, conversion, spec):
            return p.Formatted(substitute(value, leaves), conversion, spec)
        case p.Text(parts):
            return p.Text(tuple(substitute(part, leaves) for part in parts))
    return pattern
