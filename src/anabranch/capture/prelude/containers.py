"""The methods of lists, tuples, deques and dicts that are made of simpler ones.

A deque is a list inside the interpreter, so `list`'s own methods work on it here.
"""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch

from anabranch.capture.builtins.registry import methods, replaces
from anabranch.capture.interpreter.values import DictView
from anabranch.capture.intrinsics import default_of
from anabranch.capture.prelude.iterables import NOTHING, contains, equal, stored

Deque, Ordered = collections.deque, collections.OrderedDict


@replaces(list.extend)
def _extend(items: Any, values: Any) -> None:
    for value in values:
        list.append(items, value)


@replaces(list.__init__)
def _list(items: Any, values: Any = ()) -> None:
    list.clear(items)
    list.extend(items, values)


@replaces(list.__iadd__)
def _extended(items: Any, values: Any) -> Any:
    list.extend(items, values)
    return items


@replaces(list.__add__)
def _concatenated(items: Any, other: Any) -> Any:
    return [*stored(items), *stored(other)] if isinstance(other, list) else NotImplemented


@replaces(list.__mul__, list.__rmul__)
def _repeated(items: Any, count: Any) -> Any:
    result: list[Any] = []
    for _ in range(count):
        result += stored(items)
    return result


@replaces(list.__imul__)
def _repeated_in_place(items: Any, count: Any) -> Any:
    list.__setitem__(items, slice(None), stored(items) * count)
    return items


@replaces(list.__setitem__)
def _set_slice(items: Any, key: slice, values: Any) -> None:
    old = stored(items)
    if key.step is not None and key.step != 1:
        places, given = list(range(len(old)))[key], list(values)
        if len(given) != len(places):
            raise ValueError(f"attempt to assign sequence of size {len(given)} to extended slice of size {len(places)}")
        for place, value in zip(places, given, strict=False):
            list.__setitem__(items, place, value)
        return
    head = [] if key.start is None else old[: key.start]
    tail = [] if key.stop is None else old[max(len(head), len(old[: key.stop])) :]
    whole = [*head, *values, *tail]
    list.clear(items)
    list.extend(items, whole)


@replaces(list.__delitem__)
def _delete_slice(items: Any, key: slice) -> None:
    if key.step is None:
        return _set_slice(items, key, ())
    places = list(range(list.__len__(items)))[key]
    for place in places[::-1] if key.step > 0 else places:
        list.pop(items, place)


@replaces(list.reverse)
def _reverse(items: Any) -> None:
    list.__setitem__(items, slice(None), stored(items)[::-1])


@replaces(list.sort)
def _sort(items: Any, *, key: Any = None, reverse: bool = False) -> None:
    ordered = sorted(stored(items), key=key, reverse=reverse)
    list.clear(items)
    list.extend(items, ordered)


@replaces(*methods("index", list, tuple, Deque))
def _index(items: Any, wanted: Any, start: int = 0, stop: int | None = None) -> int:
    items = stored(items)
    if start < 0:
        start += len(items)
    if stop is not None and stop < 0:
        stop += len(items)
    for position, item in enumerate(items):
        if stop is not None and position >= stop:
            break
        if position >= start and equal(item, wanted):
            return position
    raise ValueError("the value is not in the sequence")


@replaces(*methods("count", list, tuple, Deque))
def _count(items: Any, wanted: Any) -> int:
    return sum(equal(item, wanted) for item in stored(items))


@replaces(*methods("remove", list, Deque))
def _remove(items: Any, wanted: Any) -> None:
    list.pop(items, _index(list.__iter__(items), wanted))


def _ordering(name: str, base: Any, *heirs: type) -> None:
    relation = getattr(operator, name)

    @replaces(*methods(f"__{name}__", base, *heirs))
    def compare(first: Any, second: Any) -> Any:
        if not isinstance(second, base):
            return NotImplemented
        first, second = stored(first), stored(second)
        if name in ("eq", "ne") and len(first) != len(second):
            return name == "ne"
        for a, b in zip(first, second):  # noqa: B905
            if not equal(a, b):
                return name == "ne" if name in ("eq", "ne") else relation(a, b)
        return relation(len(first), len(second))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _ordering(_name, tuple, torch.Size)  # On Python 3.14, `Size` has copies of these methods.
    _ordering(_name, list)
    _ordering(_name, Deque)


# Deques

replaces(Deque.__contains__)(contains)


@replaces(Deque.__init__)
def _deque(items: Any, iterable: Any = (), maxlen: Any = None) -> None:
    if maxlen is not None and maxlen < 0:
        raise ValueError("maxlen must be non-negative")
    object.__setattr__(items, "maxlen", maxlen)
    list.clear(items)
    _push_all(items, iterable)


@replaces(Deque.append)
def _push(items: Any, value: Any) -> None:
    list.append(items, value)
    if items.maxlen is not None and list.__len__(items) > items.maxlen:
        list.pop(items, 0)


@replaces(Deque.extend)
def _push_all(items: Any, values: Any) -> None:
    for value in list(values) if values is items else values:
        _push(items, value)


@replaces(Deque.appendleft)
def _push_left(items: Any, value: Any) -> None:
    list.insert(items, 0, value)
    if items.maxlen is not None and list.__len__(items) > items.maxlen:
        list.pop(items)


@replaces(Deque.popleft)
def _pop_left(items: Any) -> Any:
    return list.pop(items, 0)


@replaces(Deque.extendleft)
def _push_all_left(items: Any, values: Any) -> None:
    for value in list(values) if values is items else values:
        _push_left(items, value)


@replaces(Deque.insert)
def _insert(items: Any, position: int, value: Any) -> None:
    if items.maxlen is not None and list.__len__(items) == items.maxlen:
        raise IndexError("deque already at its maximum size")
    list.insert(items, position, value)


@replaces(Deque.rotate)
def _rotate(items: Any, steps: int = 1) -> None:
    for _ in range(steps % list.__len__(items) if list.__len__(items) else 0):
        list.insert(items, 0, list.pop(items))


# Dicts


@replaces(*methods("__ne__", set, DictView, dict, Ordered))
def _differ(first: Any, second: Any) -> Any:
    return not first == second


@replaces(*methods("update", dict, Ordered), *methods("__init__", dict, Ordered))
def _update(table: Any, other: Any = (), /, **named: Any) -> None:
    store = type(table).__setitem__ if isinstance(table, Ordered) else dict.__setitem__
    if isinstance(other, dict) and type(other).__iter__ in (dict.__iter__, Ordered.__iter__):
        other = dict.items(other)
    elif hasattr(other, "keys"):
        other = [(key, other[key]) for key in other.keys()]
    for key, value in other:
        store(table, key, value)
    for key, value in named.items():
        store(table, key, value)


@replaces(dict.setdefault)
def _setdefault(table: Any, key: Any, default: Any = None) -> Any:
    if not dict.__contains__(table, key):
        dict.__setitem__(table, key, default)
    return dict.__getitem__(table, key)


@replaces(Ordered.setdefault)
def _setdefault_in_order(table: Any, key: Any, default: Any = None) -> Any:
    """Unlike a dict's, this uses the methods of a subclass."""
    if key not in table:
        table[key] = default
        return default if type(table) is not Ordered else table[key]
    return table[key]


@replaces(*methods("popitem", dict, Ordered))
def _popitem(table: Any, last: bool = True) -> Any:
    if not dict.__len__(table):
        raise KeyError("dictionary is empty")
    key = list(dict.keys(table))[-1 if last else 0]
    return key, dict.pop(table, key)


@replaces(*methods("clear", dict, Ordered))
def _clear(table: Any) -> None:
    for key in list(dict.keys(table)):
        dict.pop(table, key)


@replaces(Ordered.move_to_end)
def _move_to_end(table: Any, key: Any, last: bool = True) -> None:
    if not dict.__contains__(table, key):
        raise KeyError(key)
    for moved in [key] if last else [other for other in dict.keys(table) if other != key]:
        dict.__setitem__(table, moved, dict.pop(table, moved))


@replaces(*methods("__or__", dict, Ordered))
def _merged(table: Any, other: Any) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    is_plain = not isinstance(table, Ordered) or type(table) is Ordered
    return _merge((dict.copy(table) if is_plain else type(table)(table)), other)


@replaces(*methods("__ior__", dict, Ordered))
def _merge(table: Any, other: Any) -> Any:
    dict.update(table, other)
    return table


@replaces(*methods("__eq__", dict, Ordered))
def _same_entries(table: Any, other: Any) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    if dict.__len__(table) != dict.__len__(other):
        return False
    if isinstance(table, Ordered) and isinstance(other, Ordered) and list(dict.keys(table)) != list(dict.keys(other)):
        return False
    return all(equal(value, dict.get(other, key, NOTHING)) for key, value in dict.items(table))


def from_keys(cls: Any, keys: Any, value: Any = None) -> Any:
    if cls is dict or cls is Ordered:
        return cls([(key, value) for key in keys])
    made = cls()
    for key in keys:
        made[key] = value
    return made


@replaces(collections.defaultdict.__init__)
def _defaultdict(table: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    table.default_factory = factory
    _update(table, *args, **named)


@replaces(collections.defaultdict.__missing__)
def _missing(table: Any, key: Any) -> Any:
    if table.default_factory is None:
        raise KeyError(key)
    made = table[key] = default_of(table)
    return dict.get(table, key, made)  # Read back, so that a list can still be changed.
