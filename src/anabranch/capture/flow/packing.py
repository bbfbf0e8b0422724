"""Turns described values into flat lists of IR values, and back.

Among flat values, None stands for an undefined one. Conditions, tags and lists are never undefined, since the code
that unflattens reads them for every alternative. If `tagged`, a choice has one int instead of a bool per option.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from anabranch.capture.builtins import lookups
from anabranch.capture.flow.abstract import (
    ANY_STAMP,
    AbstractState,
    AbstractValue,
    Leaf,
    Many,
    OneOf,
    Parts,
    Same,
    Shared,
    alternatives,
    kind,
    outline,
    pool_of,
)
from anabranch.capture.interpreter.heap import Heap
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import COPIED, DEAD, Rows, Stamp, choose, put_together
from anabranch.ir import BOOL, INT, ListType, Region, ScalarType, Type, Value, as_value, ops, structure

Row = list[Any]


def leaf_types(abstract: AbstractValue, tagged: bool = False) -> list[Type]:
    match abstract:
        case Leaf(type_):
            return [type_]
        case Parts(_, parts):
            return [type_ for part in parts for type_ in leaf_types(part, tagged)]
        case OneOf(options):
            own: list[Type] = [INT] if tagged else [BOOL] * len(options)
            return own + [type_ for option in options for type_ in leaf_types(option, tagged)]
        case Many(item):
            return [ListType(type_) for type_ in leaf_types(item, True) or [INT]]
    return []


def types_in(abstract: AbstractValue, value: AbstractValue) -> list[Type | None]:
    """The types of the leaves of a described value, laid out for `abstract`. None where they are not plain to see."""
    like = [option for option in alternatives(value) if kind(option) == kind(abstract)]
    match abstract, like:
        case OneOf(options), _:
            return [None] * len(options) + [type_ for option in options for type_ in types_in(option, value)]
        case Leaf(), [Leaf(type_)]:
            return [type_]
        case Leaf(), [Same(int(number))] if type(number) is int:
            return [ScalarType(int, number)]
        case Parts(_, parts), [Parts(_, others)]:
            return [type_ for pair in zip(parts, others, strict=True) for type_ in types_in(*pair)]
    return [None] * len(leaf_types(abstract))


def defined(flat: Row, types: Sequence[Type]) -> list[Value]:
    return [ops.undefined(type=t) if leaf is None else as_value(leaf) for leaf, t in zip(flat, types, strict=True)]


def item_row(item: AbstractValue, value: AbstractValue) -> list[Value]:
    """One entry for each column of a graph list. Items with no leaves have a column of zeros, for their count."""
    return defined(flatten(item, value, True), leaf_types(item, True)) or [as_value(0)]


def _held_elsewhere() -> Refusal:
    return Refusal("an object that is also held elsewhere goes into a list of run-time length", "append a copy")


def flatten(abstract: AbstractValue, value: Any, tagged: bool = False) -> Row:
    """The leaves of the described `value`, laid out for `abstract`, which holds it."""
    if abstract is None or isinstance(abstract, (Same, Shared)):
        return []
    if isinstance(abstract, OneOf):
        return _flatten_choice(abstract, value, tagged)
    if isinstance(value, OneOf):
        return _flatten_any(abstract, list(zip(value.conditions, value.options, strict=True)), tagged)
    if isinstance(value, Shared):
        raise _held_elsewhere()
    if isinstance(abstract, Leaf):
        return [None if value is None else value.value]
    if isinstance(abstract, Parts):
        parts = [None] * len(abstract.parts) if value is None else value.parts
        return [leaf for pair in zip(abstract.parts, parts, strict=True) for leaf in flatten(*pair, tagged)]
    return _columns(abstract, value)


def _columns(abstract: Many, value: Any) -> Row:
    if isinstance(value, Many):
        return list(value.columns) if outline(value.item) == outline(abstract.item) else converted(value, abstract.item)
    if isinstance(value, Parts) and isinstance(abstract.item, Leaf):
        column = lookups.column([item.value if isinstance(item, Same) else None for item in value.parts])
        if column is not None:
            return [column]
    rows = [item_row(abstract.item, item) for item in value.parts] if isinstance(value, Parts) else []
    columns = []
    for place, type_ in enumerate(leaf_types(abstract.item, True) or [INT]):
        entries = [flat[place] for flat in rows]
        columns.append(ops.list_new(*entries, item=entries[0].type if entries else type_))
    return columns


def converted(
    rows: Many, item: AbstractValue, change: Callable[[AbstractValue], AbstractValue] = lambda entry: entry
) -> Row:
    """The columns of a graph list, for items of another structure."""

    def convert(position: Value, *made: Value) -> list[Value]:
        entry = change(fill(rows.item, (ops.list_get(column, position) for column in rows.columns), True))
        return [ops.list_append(*pair) for pair in zip(made, item_row(item, entry), strict=True)]

    return structure.count_up(ops.list_len(rows.columns[0]), _columns(Many(item), None), convert)


def _with_conditions(value: AbstractValue, when: Any = True) -> Iterator[tuple[Any, AbstractValue]]:
    if isinstance(value, OneOf):
        for inner, option in zip(value.conditions, value.options, strict=True):
            yield from _with_conditions(option, ops.apply("and", when, inner))
    elif value is not None:
        yield when, value


def _flatten_choice(abstract: OneOf, value: AbstractValue, tagged: bool) -> Row:
    groups: dict[Any, list[tuple[Any, AbstractValue]]] = {kind(option): [] for option in abstract.options}
    for when, option in _with_conditions(value):
        if kind(option) not in groups and isinstance(option, Shared):
            raise _held_elsewhere()
        groups[kind(option) if kind(option) in groups else Many].append((when, option))
    conditions, flat, tag = [], [], 0
    for place, (option, group) in enumerate(zip(abstract.options, groups.values(), strict=True)):
        conditions.append(any_of([when for when, _ in group]))
        tag = ops.apply("where", conditions[-1], place, tag) if tagged and place else tag
        flat += _flatten_any(option, group, tagged)
    return ([tag] if tagged else conditions) + flat


def any_of(conditions: Sequence[Any]) -> Any:
    found = False
    for when in conditions:
        found = ops.apply("or", found, when)
    return found


def _flatten_any(abstract: AbstractValue, group: list[tuple[Any, AbstractValue]], tagged: bool) -> Row:
    """The leaves of whichever of some values of one kind has a true condition."""
    flat = flatten(abstract, group[-1][1] if group else None, tagged)
    for when, option in group[:-1]:
        flat = merge(when, [Region(), Region()], flatten(abstract, option, tagged), flat)
    return flat


def _is_ready(flag: Any, inner: set[Value], depth: int = 4) -> bool:
    """Whether a bool is there before a branch, and is defined on every path to it."""
    if type(flag) is not Value or flag in inner or flag.node is None:
        return False
    if flag.node.op is ops.if_ and depth:
        place = flag.node.results.index(flag)
        return all(_is_ready(side.results[place], set(), depth - 1) for side in flag.node.regions)
    return flag.node.op in (ops.scalar, ops.item, ops.const)


def _as_logic(condition: Value, a: Any, b: Any) -> Any:
    """`a if condition else b` with one constant side, in a form from which a later branch learns about both parts."""
    taken, constant, other = (condition, a, b) if isinstance(a, bool) else (ops.apply("not", condition), b, a)
    return ops.apply("or", taken, other) if constant else ops.apply("and", ops.apply("not", taken), other)


def merge(condition: Any, regions: Sequence[Region], first: Row, second: Row) -> Row:
    """Close an `if` over the flat values of its sides. Leaves that need no result of it get none."""
    inner = {result for region in regions for node in region.nodes for result in node.results}
    # A tensor that a side drops after its `backward()` must not seem to come out of that side with its history freed.
    frees = [any(node.op is ops.gradient for node in region.nodes) for region in regions]
    merged: Row = []
    phis: dict[Any, tuple[Any, Any]] = {}
    for a, b in zip(first, second, strict=True):
        a, b = True if a is condition else ops.known(a), False if b is condition else ops.known(b)
        key = tuple(x if isinstance(x, Value) else repr(x) for x in (a, b))
        present = [x for x in (a, b) if x is not None]
        is_dropped = len(present) == 1 and frees[b is None] and type(present[0]) is Value and present[0].is_tensor
        if (len(present) < 2 or key[0] == key[1]) and not is_dropped and not any(x in inner for x in present):
            merged.append(present[0] if present else None)
        elif isinstance(a, bool) and isinstance(b, bool):
            merged.append(condition if a else ops.apply("not", condition))
        elif (isinstance(a, bool) and _is_ready(b, inner)) or (isinstance(b, bool) and _is_ready(a, inner)):
            merged.append(_as_logic(condition, a, b))
        else:
            phis[key] = a, b
            merged.append(key)
    if not phis and not any(region.nodes for region in regions):
        return merged
    sides = [[pair[side] for pair in phis.values()] for side in (0, 1)]
    results = dict(zip(phis, structure.close_branch(condition, regions, sides), strict=True))
    return [ops.known(results[leaf]) if type(leaf) is tuple else leaf for leaf in merged]


def fill(abstract: AbstractValue, flat: Iterator[Any], tagged: bool = False) -> AbstractValue:
    """The description of the value whose leaves come next in `flat`."""
    match abstract:
        case Leaf(type_):
            return Leaf(type_, next(flat))
        case Parts(name, parts, model, keys):
            return Parts(name, tuple(fill(part, flat, tagged) for part in parts), model, keys)
        case OneOf(options):
            tag = next(flat) if tagged else None
            conditions = [ops.apply("eq", tag, place) if tagged else next(flat) for place in range(len(options))]
            return OneOf(tuple(fill(option, flat, tagged) for option in options), tuple(conditions))
        case Many(item):
            return Many(item, tuple(next(flat) for _ in leaf_types(abstract)))
    return abstract


def realise(heap: Heap, value: AbstractValue, shared: dict[Any, Any] | None = None, copied: bool = False) -> Any:
    """The interpreter's value for a description. `copied` objects stand for others, and refuse to change."""
    match value:
        case Leaf(_, leaf):
            return DEAD if leaf is None else ops.known(leaf)
        case Same(constant):
            return Stamp() if value is ANY_STAMP else constant
        case Many(item, columns):
            return Rows(item, columns)
        case Shared():
            assert shared is not None
            return shared[value]
        case OneOf(options, conditions):
            pairs = zip(map(ops.known, conditions), options, strict=True)
            return choose((g, realise(heap, option, shared, copied)) for g, option in pairs if g is not False)
        case Parts(_, (row,), None) if pool := pool_of(value):
            return DEAD if (at := realise(heap, row)) is DEAD else heap.handle(pool, at)
        case Parts(name, parts, None):
            return put_together(name, [realise(heap, part, shared, copied) for part in parts])
        case Parts():
            return _populate(heap, heap.twin(value.model), value, shared, copied)
    return DEAD


def _populate(heap: Heap, made: Any, value: Any, shared: dict[Any, Any] | None, copied: bool) -> Any:
    fields = heap.fields[id(made)]
    fields.update(zip(value.keys, (realise(heap, part, shared, copied) for part in value.parts), strict=True))
    if copied:
        fields[COPIED] = True
    return made


def flatten_picture(abstracts: AbstractState, values: AbstractState) -> Row:
    return [leaf for key, abstract in abstracts.items() for leaf in flatten(abstract, values.get(key))]


def picture_types(abstracts: AbstractState) -> list[Type]:
    return [type_ for abstract in abstracts.values() for type_ in leaf_types(abstract)]


def install(heap: Heap, abstracts: AbstractState, flat: Sequence[Any]) -> dict[Any, Any]:
    """Rebuild a state's values, and put those whose key is a slot into the heap."""
    leaves = iter(flat)
    values = {key: fill(abstract, leaves) for key, abstract in abstracts.items()}
    shared = {key: heap.twin(abstract.model) for key, abstract in abstracts.items() if isinstance(key, Shared)}  # type: ignore[union-attr]
    made = {}
    for key, value in values.items():
        if key in shared:
            _populate(heap, shared[key], value, shared, False)
        elif type(key) is tuple:
            heap.put(key, realise(heap, value, shared))
        else:
            made[key] = realise(heap, value, shared)
    return made
