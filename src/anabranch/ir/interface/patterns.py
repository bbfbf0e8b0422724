"""Patterns: how flat graph values become a Python value.

They describe arguments, results, printed text and exceptions, so the graph itself needs no records or unions.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import enum
import functools
import json
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from anabranch.ir.graph import Value
from anabranch.ir.interface import ndarrays


@dataclass(frozen=True)
class Leaf:
    index: int


@dataclass(frozen=True, eq=False)
class Const:
    """A value known at capture time. Only None, numbers, strings and their like can be saved."""

    value: Any

    def __eq__(self, other: object) -> bool:
        """Values that print differently, as 1 and 1.0 do, are not one constant. Nor are two changeable objects."""
        if not isinstance(other, Const) or type(a := self.value) is not type(b := other.value):
            return False
        return a is b or (type(a).__hash__ not in (None, object.__hash__) and repr(a) == repr(b) and (a == b or a != a))

    def __hash__(self) -> int:
        return hash(self.value if type(self.value) in (str, int) else type(self.value))


@dataclass(frozen=True)
class ClassRef:
    """A class, with enough about it to make a stand-in where the class itself is not at hand."""

    name: str
    base: str  # The nearest built-in base: a key of `BASES` or of `ndarrays.BASES`, or a built-in exception.
    fields: tuple[str, ...] = ()  # Of a dataclass or a named tuple.
    real: type | None = field(default=None, compare=False)

    @staticmethod
    def of(cls: type) -> ClassRef:
        base = next(c for c in cls.__mro__ if c.__module__ == "builtins" or c in _ALL_BASES.values())
        if dataclasses.is_dataclass(cls):
            names = tuple(item.name for item in dataclasses.fields(cls))
        else:
            names = tuple(getattr(cls, "_fields", getattr(cls, "__match_args__", ()))) if base is tuple else ()
        return ClassRef(cls.__name__, base.__name__, names, cls)

    @property
    def base_class(self) -> Any:
        return _ALL_BASES.get(self.base) or getattr(builtins, self.base)


@dataclass(frozen=True)
class Object:
    """An instance, made without running its class's code.

    `items` are those of a tuple, list or set, the bounds of a slice, the arguments of an exception, or the keys
    and values of a dict in turn. `attributes` are its instance attributes. Patterns with the same `identity`, other
    than 0, stand for one object.

    A set of run-time length has one item: the list of its members. So has a deque with a "maxlen". A dict of run-time
    length has three lists: its keys, its values, and whether each entry is present. A NumPy array or scalar has one
    item: a tensor.
    """

    cls: ClassRef
    items: tuple[Pattern, ...] = ()
    attributes: tuple[tuple[str, Pattern], ...] = ()
    identity: int = 0


@dataclass(frozen=True)
class Repeated:
    """A list of run-time length. Each leaf of `item`, and there is at least one, is a list with an entry per item."""

    item: Pattern
    identity: int = 0


@dataclass(frozen=True)
class Choice:
    """One of `options`, picked by the int leaf `tag`. The leaves of the others may be undefined."""

    tag: int
    options: tuple[Pattern, ...]


@dataclass(frozen=True)
class Formatted:
    """`f"{value!conversion:spec}"`, where the conversion is "", "s", "r", "a", or "j" to join a list of strings.

    "json" is `json.dumps` of a pair: the value and its options. It is never saved.
    """

    value: Pattern
    conversion: str = ""
    spec: str = ""


@dataclass(frozen=True)
class Text:
    """The concatenation of strings."""

    parts: tuple[Pattern, ...]


Pattern: TypeAlias = Leaf | Const | Object | Repeated | Choice | Formatted | Text
BASES: dict[str, type] = {
    cls.__name__: cls
    for cls in (object, tuple, list, dict, set, frozenset, slice, range, collections.OrderedDict, collections.deque)
}
_ALL_BASES = BASES | ndarrays.BASES
CONVERSIONS = {"": lambda value: value, "s": str, "r": repr, "a": ascii, "j": "".join}
CONVERSIONS["json"] = lambda pair: json.dumps(pair[0], **dict(pair[1]))


@dataclass(frozen=True)
class Fetched:
    """In a `Const` of a result: the outside object at this position of what the guards give."""

    position: int


# The class of a pair in a pattern: a serial number and an object. Pairs with one number stand for one object.
NUMBERED = ClassRef("Numbered", "tuple", ("_serial", "_object"))
OPEN_TUPLE = ClassRef("OpenTuple", "tuple", ("_items",))  # Its one item is a list, and it stands for a tuple of those.
CHARACTER = Formatted(Leaf(0), "", "c")
SPELT = Formatted(Repeated(CHARACTER), "j")  # A string whose one leaf is the list of its code points.
BOUND_METHOD = ClassRef("method", "tuple", ("__func__", "__self__"))


class Missing(enum.Enum):
    """In a `Const`: this attribute or dict entry does not exist."""

    MISSING = "missing"


MISSING = Missing.MISSING
ANY = object()  # In a `Const` that is only ever matched: any value will do.


def sequence(cls: type, items: Sequence[Pattern]) -> Object:
    return Object(ClassRef.of(cls), tuple(items))


def error_pattern(kind: type[BaseException], message: Sequence[Any]) -> tuple[Pattern, list[Value]]:
    """An exception whose message joins strings and values, and the values that it needs."""
    values = list(dict.fromkeys(part for part in message if isinstance(part, Value)))
    parts = (Formatted(Leaf(values.index(p))) if isinstance(p, Value) else Const(str(p)) for p in message)
    return sequence(kind, [Text(tuple(parts))]), values


def children(pattern: Pattern) -> tuple[Pattern, ...]:
    match pattern:
        case Object(_, items, attributes):
            return (*items, *(value for _, value in attributes))
        case Repeated(inner) | Formatted(inner):
            return (inner,)
        case Choice(_, parts) | Text(parts):
            return parts
    return ()


def walk(pattern: Pattern) -> Iterator[Pattern]:
    yield pattern
    for child in children(pattern):
        yield from walk(child)


def has_generated_text(cls: type) -> bool:
    """Whether its `__repr__` is the one that `dataclass` or `namedtuple` writes."""
    method: Any = cls.__repr__
    is_of_dataclass = dataclasses.is_dataclass(cls) and hasattr(method, "__wrapped__")
    return is_of_dataclass or (issubclass(cls, tuple) and getattr(method, "__module__", None) == "collections")


def class_of(pattern: Pattern) -> Any:
    """Of an object or a constant, if the class is at hand. Else None."""
    return pattern.cls.real if isinstance(pattern, Object) else type(pattern.value) if type(pattern) is Const else None


def has_own_text(pattern: Pattern) -> bool:
    """Whether the `repr` of this very object takes code of its class, which a stand-in would lack."""
    cls = class_of(pattern)
    if cls is None or cls is collections.Counter or type(cls.__repr__) is not types.FunctionType:
        return False
    if has_generated_text(cls):
        return dataclasses.is_dataclass(cls) and not all(item.repr for item in dataclasses.fields(cls))
    return cls.__repr__.__module__.partition(".")[0] not in ("enum", "torch")


def shares_objects(pattern: Pattern) -> bool:
    objects = [part for part in walk(pattern) if isinstance(part, (Object, Repeated))]
    return any(part.identity or (isinstance(part, Object) and part.cls == NUMBERED) for part in objects)


def leaves(pattern: Pattern) -> list[int]:
    """The positions in the row that the pattern reads, tags included, each once."""
    found = (p.index if isinstance(p, Leaf) else p.tag for p in walk(pattern) if isinstance(p, (Leaf, Choice)))
    return list(dict.fromkeys(found))


def build(pattern: Pattern, row: Any, made: dict[Any, Any] | None = None) -> Any:
    """The Python value, given anything that yields graph values by position.

    `made` has objects by their identity, and the outside objects under the key `Fetched`.
    """
    made = {} if made is None else made
    match pattern:
        case Leaf(index):
            return row[index]
        case Const(value):
            return made[Fetched][value.position] if type(value) is Fetched else value
        case Choice(tag, options):
            return build(options[row[tag]], row, made)
        case Object(identity=identity) | Repeated(identity=identity) if identity:
            if identity not in made:
                made[identity] = build(dataclasses.replace(pattern, identity=0), row, made)
            return made[identity]
        case Object(cls, (serial, value)) if cls == NUMBERED:
            key = -build(serial, row)  # Serial numbers and identities are both positive.
            if key not in made:
                made[key] = build(value, row, made)
            return made[key]
        case Object(cls, (Leaf(index),)) if cls.base == "ndarray":  # One tensor stands for one array.
            return made.setdefault((np.ndarray, id(row[index])), assemble(cls, [row[index]], {}))
        case Object(cls, (items,)) if cls == OPEN_TUPLE:
            return tuple(build(items, row, made))
        case Object(cls, items) if cls == BOUND_METHOD:
            return types.MethodType(*(build(item, row, made) for item in items))
        case Repeated(item):
            places = leaves(item)
            entries = zip(*(row[place] for place in places), strict=True)
            return [build(item, dict(zip(places, entry, strict=True)), made) for entry in entries]
        case Formatted(value, conversion, spec):
            return format(CONVERSIONS[conversion](build(value, row)), spec)
        case Text(parts):
            return "".join(build(part, row) for part in parts)
    attributes = {name: build(value, row, made) for name, value in pattern.attributes}
    return assemble(pattern.cls, [build(item, row, made) for item in pattern.items], attributes)


def builder(pattern: Pattern) -> Callable[[Any, Sequence[Any]], Any]:
    """`build` for one pattern, made quick for the usual ones. It takes the flat values and the outside objects."""
    match pattern:
        case Leaf(index):
            return lambda row, objects: row[index]
        case Const(value) if type(value) is not Fetched:
            return lambda row, objects: value
        case Choice(tag, options) if not shares_objects(pattern):
            choices = list(map(builder, options))
            return lambda row, objects: choices[row[tag]](row, objects)
        case Object(cls, items, ()) if cls.name == cls.base == "tuple" and not shares_objects(pattern):
            if len(places := [item.index for item in items if type(item) is Leaf]) == len(items) > 1:
                pick = operator.itemgetter(*places)
                return lambda row, objects: pick(row)
            parts = list(map(builder, items))
            return lambda row, objects: tuple([part(row, objects) for part in parts])
    return lambda row, objects: build(pattern, row, {Fetched: objects})


def chosen(pattern: Pattern, row: Any) -> Pattern:
    """The option that the row picks, if the pattern is a choice."""
    return chosen(pattern.options[row[pattern.tag]], row) if isinstance(pattern, Choice) else pattern


def build_contents(pattern: Pattern, row: Any, made: dict[Any, Any]) -> Any:
    """A new object with the pattern's contents, even if `made` has the one that it stands for."""
    found = chosen(pattern, row)
    return build(dataclasses.replace(found, identity=0) if isinstance(found, (Object, Repeated)) else found, row, made)


def assemble(ref: ClassRef, items: list[Any], attributes: dict[str, Any]) -> Any:
    if ref.base in ndarrays.BASES:
        return ndarrays.from_tensor(items[0], ref.base_class)
    cls, base = ref.real or stand_in(ref), ref.base_class
    if base is set and len(items) == 1 and type(items[0]) is list:
        items = items[0]
    elif issubclass(base, dict) and len(items) == 3:
        items = [part for *entry, is_present in zip(*items, strict=True) if is_present for part in entry]
    if base in (slice, range):
        return base(*items)
    if base in (tuple, frozenset):
        # Tuple classes written in C, such as `torch.Size`, refuse `tuple.__new__`.
        made = base.__new__(cls, items) if hasattr(cls, "_fields") or cls.__dictoffset__ else cls(items)
    elif issubclass(base, BaseException):
        made = base.__new__(cls, *items)
        base.__init__(made, *items)
    else:
        made = (types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else base).__new__(cls)
        if issubclass(base, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                if value is not MISSING:
                    base.__setitem__(made, key, value)
        elif base is collections.deque and "maxlen" in attributes:
            base.__init__(made, items[0], attributes.pop("maxlen"))
        elif base is not object:
            base.__init__(made, items)
    for name, value in attributes.items():
        if value is not MISSING:
            object.__setattr__(made, name, value)
    return made


@functools.cache
def stand_in(ref: ClassRef) -> Any:
    """A class of the same name, fields and built-in base."""
    base = ref.base_class
    for known in (base, collections.Counter, types.SimpleNamespace):
        if ref.name == known.__name__ and issubclass(known, base):
            return known
    if ref.fields and base is tuple:
        return type(ref.name, (collections.namedtuple("Fields", ref.fields, rename=True),), {})
    cls = type(ref.name, (base,), {"__annotations__": dict.fromkeys(ref.fields, Any), **dict.fromkeys(ref.fields)})
    if not ref.fields:
        return cls
    if not all(name.isidentifier() for name in ref.fields):
        raise ValueError(f"{ref.fields} are not field names")
    return dataclasses.dataclass(cls)
