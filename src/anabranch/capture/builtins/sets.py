"""Sets, held as lists without repeats, so that run-time numbers can be members too.

The order of a set's members depends on its past. While they are known, the set has a history, which is played on a real
set. When their number is not known, or when their order is needed, capture starts again and gives the set a table.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from anabranch.capture.builtins import dicts, lists, tables
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.flow import copies, iteration
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    ITEMS,
    MISSING,
    ORDER,
    Choice,
    Items,
    OpenTuple,
    Order,
    Record,
    View,
    is_tensor,
)
from anabranch.capture.prelude import sets as stand_ins
from anabranch.capture.pytorch.identity import Address
from anabranch.ir import Value

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_UNKNOWN = "the order of a set of run-time values is not known", "use `sorted`, or a list"


def _is_known(m: Machine, value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_known(m, part) for part in value)
    if m.heap.is_fresh(value) and not isinstance(value, type):
        return not dicts.has_many_values(m, value)
    return is_tensor(value) or not isinstance(value, (Value, Choice, Record, OpenTuple))


def _members(m: Machine, owner: Any) -> tuple[Any, ...] | None:
    found = lists.contents(m, owner)
    return found.parts if isinstance(found, Items) and all(_is_known(m, x) for x in found.parts) else None


def new(m: Machine, items: Iterable[Any], label: Any = None) -> Any:
    made = tables.begin(m, m.heap.new(set, {ITEMS: Items()}, label))
    for value in items:
        calls.call(m, set.add, (made, value))
    return made


@builtin(stand_ins.slots_of)
def _slots_of(m: Machine, *values: Any) -> Any:
    owners = [owner for owner in map(m.concrete, values) if isinstance(owner, set) and m.heap.is_fresh(owner)]

    def needs_slots(owner: Any) -> bool:
        if tables.table_of(m, owner) is not None:
            return True
        is_inner = m.heap.row(owner) or copies.is_copy(m, owner)  # A table there costs more than a search.
        return not is_inner and lists.is_open(m, owner)

    if any(map(needs_slots, owners)):
        tables.needs_table(m, *owners)
    return tables.table_of(m, m.concrete(values[0]))


def _history(m: Machine, owner: Any) -> tuple[Any, ...] | None:
    """Pairs of the name of a method and its arguments. None if they are not known."""
    if (members := _members(m, owner)) is None:
        return None
    if not m.heap.is_fresh(owner):
        is_as_found = m.boundary.first[id(owner), ITEMS] is m.refine(m.heap.get((id(owner), ITEMS)))
        return tuple(("add", (member,)) for member in members) if is_as_found else None
    found = m.concrete(m.heap.read(owner, ORDER))
    return found.keys if type(found) is Order else None


def _played(history: tuple[Any, ...]) -> set[Any]:
    played: set[Any] = set()
    for method, args in history:
        if method == "become":
            played = _played(args[0])
        elif method == "update":
            played.update(args[1] if args[0] is frozenset else (dict.fromkeys if args[0] is dict else _played)(args[1]))
        else:
            getattr(played, method)(*args)
    return played


def _contents(m: Machine, other: Any) -> Any:
    """What a history keeps of a set, a frozen set or a dict. None if it is not known."""
    if isinstance(other, dict):
        return None if tables.table_of(m, other) else tuple(dicts.keys(m, other))
    return _history(m, other) if isinstance(other, set) else other


@builtin(stand_ins.note)
def _note(m: Machine, owner: Any, method: str, *args: Any) -> None:
    owner = m.concrete(owner)
    if not m.heap.is_fresh(owner) or m.heap.read(owner, ORDER) is MISSING:
        return
    history, args = None if m.heap.row(owner) else _history(m, owner), tuple(map(m.concrete, args))
    if method in ("update", "become"):
        other, contents = args[0], _contents(m, args[0])
        history = None if contents is None else history
        args = (type(other), contents) if method == "update" else (contents,)
    elif method == "forget" or not _is_known(m, args):
        history = None
    else:
        args = tuple(map(m.identities.canonical, args))
    m.heap.write(owner, ORDER, MISSING if history is None else Order((*history, (method, args))))


@builtin(stand_ins.known_order)
def known_order(m: Machine, owner: Any) -> tuple[Any, ...] | None:
    owner = m.concrete(owner)
    found = lists.contents(m, owner)
    if type(found) is Items and len(found.parts) < 2:
        return found.parts
    if (history := _history(m, owner)) is None:
        return None
    return tuple(_played(history)) if m.heap.is_fresh(owner) else _members(m, owner)


def in_order(m: Machine, owner: Any) -> tuple[Any, ...]:
    if (order := known_order(m, owner)) is None:
        tables.needs_table(m, owner)
        raise Refusal(*_UNKNOWN)
    return order


@builtin(set.__iter__)
def _iterate(m: Machine, owner: Any) -> Any:
    if (slots := tables.table_of(m, owner)) is None:
        return iteration.over(m, iteration.builtin_source(m, owner, set))
    return calls.method(m, slots, "iterate", owner)


def as_played(m: Machine, owner: Any, made: set[Any]) -> set[Any]:
    """A real set of the same members, in the order of the program's if that is known."""
    history = m.refine(m.heap.read(owner, ORDER)) if m.heap.is_fresh(owner) else None
    return played if type(history) is Order and (played := _played(history.keys)) == made else made


@builtin(stand_ins.pop_known)
def _pop_known(m: Machine, owner: Any) -> Any:
    owner = m.concrete(owner)
    history, members = _history(m, owner), _members(m, owner)
    if history is None or members is None or not m.heap.is_fresh(owner):
        if known_order(m, owner) is None:
            tables.needs_table(m, owner)
        m.require(lists.length(m, owner) == 1, *_UNKNOWN)
        _note(m, owner, "forget")
        return calls.call(m, list.pop, (owner,))
    value = _played(history).pop()
    lists.store(m, owner, Items(*(x for x in members if value not in {m.identities.canonical(x)})))
    _note(m, owner, "pop")
    return value


@builtin(stand_ins.as_set)
def _as_set(m: Machine, values: Any) -> Any:
    values = m.concrete(values)
    owner = m.concrete(values.parts[0]) if type(values) is View and values.label == "keys" else None
    return calls.call(m, set, (owner if type(owner) is dict else values,))


@builtin(set.__contains__)
def _contains(m: Machine, owner: Any, value: Any) -> Any:
    members, value = _members(m, owner), m.concrete(value)
    if members is None or not _is_known(m, value):
        if is_tensor(value):
            raise Refusal("a tensor is looked for in a set of run-time values", "use `int(x)` or `float(x)`")
        return DECLINED
    for member in members if not m.outside.is_fixed(value) else ():
        m.outside.identify(member)
    key, keys = dicts.hashable(m, value), {m.identities.canonical(member) for member in members}
    m.identities.look_up(key := m.identities.as_entered(key, keys), keys)
    return key in keys or (type(key) is Address and not m.heap.is_fresh(owner) and int(key) in keys)
