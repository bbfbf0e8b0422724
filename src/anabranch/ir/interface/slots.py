"""Slots: the places in Python objects that a program reads and writes, such as an attribute or an entry of a dict."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.ir.interface.patterns import MISSING, Pattern


@dataclass(frozen=True, eq=False)
class Marker:
    name: str


@dataclass(frozen=True, eq=False)
class Accessor(Marker):
    """The key of a slot that only two methods of its owner can reach."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]


# The keys of slots, besides an attribute's name and `(key,)` for an entry of a dict.
ITEMS = Marker("items")  # Of a list, deque or set.
KEYS = Marker("keys")  # Those that an outside dict had when the call began.
CONTENTS = Marker("contents")  # Of a cell or a context variable.
WHOLE = Marker("whole")  # All the items and attributes of an object at once.
CONTAINERS = (list, dict, set, collections.deque, collections.OrderedDict)


@dataclass(kw_only=True)
class Held:
    """An object within a slot's first value. The graph takes it by value, and a call changes it in place."""

    path: tuple[tuple[str, Any], ...]  # From that value, as in `Update`.
    is_there: Pattern | None = None  # Over the results: whether that value has the form with such an object.
    identity: int = 0
    contents: Pattern | None = None  # What it has at the end, if the program changes it.


@dataclass(kw_only=True)
class Write:
    """How the results of a run get into one slot. The ints are places among the results."""

    key: Any
    pattern: Pattern
    results: Sequence[int] | None  # An early commit of all these writes the slot. None if only the end of the run does.
    is_early_only: bool = False
    is_read: bool = False
    appends: bool = False  # The pattern gives only the new items.
    kept: int | None = None  # Whether the slot still has the object that an earlier call put there.
    assigned: int | None = None  # Whether it was assigned, since the last call of Python.
    order: int | None = None  # For a new key of a dict, its rank among the others.
    final: Pattern | None = None  # Its last value, if that shares objects with the result or with other state.
    initial: Pattern | None = None  # Its first value, over the inputs.
    held: Sequence[Held] = ()


def dict_base(owner: Any) -> Any:
    return collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict


def read_slot(owner: Any, key: Any) -> Any:
    """The real value of a slot, or MISSING, without running any code of the owner's class."""
    if type(key) is tuple:
        return dict.get(owner, key[0], MISSING)
    if key is ITEMS:
        return list(next(base for base in CONTAINERS if isinstance(owner, base)).__iter__(owner))
    if type(key) is Accessor:
        return key.read(owner)
    if key is KEYS:
        return tuple(dict_base(owner).keys(owner))
    if isinstance(owner, type):
        return vars(owner).get(key, MISSING)
    try:
        if key is CONTENTS:
            return owner.cell_contents if isinstance(owner, types.CellType) else owner.get()
        slot = builtin_slot(type(owner), key)
        return slot.__get__(owner) if slot else object.__getattribute__(owner, "__dict__").get(key, MISSING)
    except (AttributeError, ValueError, LookupError):
        return MISSING


def write_slot(owner: Any, key: Any, value: Any) -> None:
    if key is ITEMS:
        base: Any = next(base for base in CONTAINERS if isinstance(owner, base))
        base.clear(owner)
        (base.update if base is set else base.extend)(owner, value)
    elif type(key) is Accessor:
        key.write(owner, value)
    elif value is MISSING and read_slot(owner, key) is MISSING:
        return
    elif type(key) is tuple:
        base = dict_base(owner)
        base.__delitem__(owner, *key) if value is MISSING else base.__setitem__(owner, *key, value)
    else:
        base, name = type if isinstance(owner, type) else object, "cell_contents" if key is CONTENTS else key
        base.__delattr__(owner, name) if value is MISSING else base.__setattr__(owner, name, value)


def builtin_slot(cls: type, name: str) -> Any:
    """The descriptor, if instances keep this attribute outside their `__dict__`."""
    found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    return found if isinstance(found, (types.MemberDescriptorType, types.GetSetDescriptorType)) else None


def follow(value: Any, path: Iterable[tuple[str, Any]]) -> Any:
    """The object at the end of a path, or None if the value has another of its forms, which lacks the path."""
    for kind, step in path:
        if kind == "attribute" or isinstance(value, dict):
            value = read_slot(value, step if kind == "attribute" else (step,))
        elif isinstance(value, (tuple, list, collections.deque)) and type(step) is int and step < len(value):
            value = value[step]
        else:
            return None
    return value
