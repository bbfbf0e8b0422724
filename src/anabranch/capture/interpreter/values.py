"""The values of the interpreter.

A value is a real Python object, an `ir.Value` for a tensor or a run-time number, or one of the classes here. A real
mutable object is only an identity: its contents are in the `Heap`, and the object itself is never changed.
"""

from __future__ import annotations

import ast
import collections
import sys
import types
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from anabranch import torchlib
from anabranch.ir import Value
from anabranch.ir.interface.patterns import MISSING as MISSING
from anabranch.ir.interface.slots import CONTENTS as CONTENTS
from anabranch.ir.interface.slots import ITEMS as ITEMS
from anabranch.ir.interface.slots import KEYS as KEYS
from anabranch.ir.interface.slots import Marker as Marker

if TYPE_CHECKING:
    from anabranch.capture.syntax.code import Code


DEAD = Marker("dead")  # No path reads this value, or reaches this point.
DONE = Marker("done")  # What an exhausted iterator gives.
# Heap keys, besides those of slots.
ORDER = Marker("order")  # The keys added to a dict.
STAMP = Marker("stamp")  # Changes when the positions of a list's items do.
TABLE = Marker("table")  # Of a dict whose keys are known only at run time.
VERSION = Marker("version")  # Of a container that has been iterated.
POSITION = Marker("position")  # Where a generator stopped.
COPIED = Marker("copied")  # The graph holds a copy of this object, so it must not change.
ROW = Marker("row")  # Of an object in a pool: the pool, and the position. See `pools.py`.
CONTAINERS = (list, dict, set, collections.deque)
CHAIN = ("__cause__", "__context__", "__suppress_context__")  # The attributes that link exceptions.


@dataclass(frozen=True)
class Order:
    keys: tuple[Any, ...]


@dataclass(frozen=True)
class Unknown:
    """A value that the graph does not have. Using it is refused."""

    reason: str


class Stamp:
    """A token that equals only itself."""


@dataclass(frozen=True, eq=False)
class Choice:
    """Unlike values that met at a join. Exactly one condition, a run-time bool, is true."""

    options: tuple[tuple[Any, Any], ...]


def choose(options: Iterable[tuple[Any, Any]]) -> Any:
    kept = tuple(option for option in options if option[0] is not False)
    return Choice(kept) if len(kept) > 1 else kept[0][1] if kept else DEAD


def options_of(value: Any) -> tuple[tuple[Any, Any], ...]:
    return value.options if isinstance(value, Choice) else () if value is DEAD else ((True, value),)


def without(value: Any, *absent: Any) -> Any:
    """`value`, given that it is none of `absent`."""
    return choose(option for option in options_of(value) if not any(option[1] is other for other in absent))


class Record:
    """An immutable group of values. Two with the same class and label meet part by part."""

    __slots__ = ("label", "parts")
    stands_for: ClassVar[type] = object

    def __init__(self, *parts: Any, label: Any = None) -> None:
        self.parts, self.label = parts, label


class Status(Record):
    """How a path ends. Label: "normal", "break", "continue", "done", "return", "raise" or "yield". Part: its value."""


class Items(Record):
    """The contents of a list whose length is known."""


class Member(Record):
    """The contents of a list that is an item of a graph list. Parts: that list, the position, the list's stamp."""


class Method(Record):
    """Parts: a function, and its first argument."""

    stands_for = types.MethodType


class Super(Record):
    """Parts: a class and an object."""

    stands_for = super


class Range(Record):
    """Parts: start, stop and step, not all known."""

    stands_for = range


class Text(Record):
    """A string that is made at run time. Label: its pattern. Parts: the pattern's leaves."""

    stands_for = str


class Array(Record):
    """A NumPy array or scalar that the graph holds. Label: its class. Part: a tensor."""

    @property
    def stands_for(self) -> type:  # type: ignore[override]
        return self.label


class Attributes(Record):
    """`vars(part)`."""

    stands_for = dict


DictView: Any = type(vars().keys())


class View(Record):
    """The "keys", "values" or "items" of a dict."""

    stands_for = DictView


@dataclass(frozen=True, eq=False)
class Rows:
    """The contents of a list of run-time length: one IR list for each leaf of the items."""

    item: Any
    columns: tuple[Value, ...]


class OpenTuple(list[Any]):
    """A tuple of run-time length. It is held as a list, and `class_of` says that it is a tuple."""


class Entity:
    """A mutable object of the interpreter's own. What can differ between paths is in the heap."""

    stands_for: ClassVar[type] = object

    @property
    def label(self) -> Hashable:
        return None


class Cell(Entity):
    stands_for = types.CellType


class Cursor(Entity):
    """An iterator over a sequence, with the fields "source" and "index"."""

    stands_for = type(iter(()))


class Closure(Entity):
    """A function that the program defined, with the fields "__closure__", "__defaults__" and "__kwdefaults__"."""

    stands_for = types.FunctionType

    def __init__(self, code: Code, scope: dict[str, Any]) -> None:
        self.code, self.globals = code, scope

    @property
    def label(self) -> Hashable:
        return self.code


class Frame(Closure):
    """One activation, whose fields are its local variables. The frame of a generator is the generator."""

    stands_for = types.GeneratorType  # type: ignore[assignment]
    protected = 0  # How many `try` and `with` blocks are open.
    loop_live = 0  # The variables that a `break` or `continue` leaves alive.
    resuming: frozenset[ast.AST] = frozenset()  # The statements around the `yield` that is being resumed.
    incoming: Status | None = None  # What that `yield` receives.


def is_stand_in(value: Any) -> bool:
    """Whether this is an object of the interpreter's own, which no real Python function may be given."""
    return isinstance(value, (Value, Record, Entity, Choice, Unknown, OpenTuple, Rows, Marker, Order, Stamp))


def is_tensor(value: Any) -> bool:
    return type(value) is Value and value.is_tensor


def is_number(value: Any) -> bool:
    return value.is_scalar if type(value) is Value else type(value) in (int, float, bool)


def is_heap_type(cls: type) -> bool:
    """Whether the class was made at run time, as all that are written in Python are."""
    return bool(cls.__flags__ & (1 << 9))  # `Py_TPFLAGS_HEAPTYPE`.


def class_of(value: Any) -> type:
    """The class that the eager program would see."""
    cls = type(value)
    if cls is Value:
        return torch.Tensor if value.is_tensor else value.type.kind
    if isinstance(value, (Record, Entity)):
        return value.stands_for
    return torch.Size if cls is torchlib.Size else tuple if cls is OpenTuple else cls


def take_apart(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The kind and the parts of an immutable group, or None for any other value."""
    if isinstance(value, tuple):
        return class_of(value), tuple(value)
    if isinstance(value, Record):
        return (type(value), value.label), value.parts
    return (slice, (value.start, value.stop, value.step)) if type(value) is slice else None


_ONLY_INSTANCES = {type(value): value for value in (sys.version_info, sys.flags)}  # Tuples that no one can make.


def put_together(kind: Any, parts: Iterable[Any]) -> Any:
    if type(kind) is tuple and kind[0] is Attributes:  # Each stands for the dict of one object.
        return choose((when, Attributes(owner)) for part in parts for when, owner in options_of(part))
    if type(kind) is tuple:
        return kind[0](*parts, label=kind[1])
    if kind is slice:
        return slice(*parts)
    if kind is torch.Size:
        return torchlib.Size(parts)
    if kind in _ONLY_INSTANCES:
        return _ONLY_INSTANCES[kind]
    return tuple.__new__(kind, parts) if hasattr(kind, "_fields") or kind.__dictoffset__ else kind(tuple(parts))
