"""Abstract values: the structure of interpreter values, and the least structure that holds two of them.

An abstract value describes one value when its leaves are filled in, and a set of values when they are not. Joins,
loops, recursive calls, graph lists and the call boundary all work by: describe, unify, flatten to leaves, and rebuild.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from anabranch.capture.interpreter.heap import Heap, Slot
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    DEAD,
    ITEMS,
    MISSING,
    Choice,
    Entity,
    Items,
    OpenTuple,
    Order,
    Rows,
    Stamp,
    Unknown,
    take_apart,
)
from anabranch.ir import ScalarType, Type, Value, current, types

MAX_ALTERNATIVES = 256
MAX_LENGTHS = 4  # A list with more possible lengths than this becomes a graph list.
MAX_DEPTH = 64
ITEMS_KIND = (Items, None)
HANDLE = "handle"  # With a pool, the kind of an object that is in it. Its one part is the row.
_BY_VALUE = (str, bytes, int, range, torch.device, Order, Unknown)


@dataclass(frozen=True, eq=False, slots=True)
class Same:
    """This very constant or object."""

    value: Any


@dataclass(frozen=True, eq=False, slots=True)
class Leaf:
    type: Type
    value: Any = None


@dataclass(frozen=True, eq=False, slots=True)
class Parts:
    """An immutable group or, with a `model`, a mutable object that nothing else refers to and its `keys`."""

    kind: Hashable
    parts: tuple[Any, ...]
    model: Any = None
    keys: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class Shared:
    """A mutable object with several references. The state that holds this has its `Parts` under the same key."""

    kind: Hashable
    root: Hashable  # Where it is first found, so that like objects in like places meet.
    ordinal: int


@dataclass(frozen=True, eq=False, slots=True)
class Many:
    item: Any
    columns: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class OneOf:
    options: tuple[Any, ...]
    conditions: tuple[Any, ...] = ()


AbstractValue: TypeAlias = Same | Leaf | Parts | Shared | Many | OneOf | None  # None holds no value at all.
AbstractState: TypeAlias = dict[Any, AbstractValue]


def number_type(value: Any) -> Type | None:
    if type(value) in (float, bool) or (type(value) is int and -(2**63) <= value < 2**63):
        return ScalarType(type(value))
    return None


def identity(value: Any) -> Any:
    """Equal for values that the program cannot tell apart."""
    if isinstance(value, _BY_VALUE) and not isinstance(value, enum.Enum):
        is_range, keys = type(value) is range, value.keys if type(value) is Order else ()
        return type(value), repr(value) if is_range else value, *map(type, keys)
    return (type(value), repr(value)) if isinstance(value, (float, complex)) else id(value)


def kind(abstract: AbstractValue) -> Hashable:
    """Abstract values of one kind unify part by part. Those of different kinds are alternatives."""
    match abstract:
        case Leaf(type_):
            return types.erase(type_)
        case Same(value):
            return number_type(value) or (Stamp if isinstance(value, Stamp) else (Same, identity(value)))
        case Parts(name, parts):
            return name, len(parts)
        case Many():
            return Many
    return abstract


def alternatives(abstract: AbstractValue) -> tuple[Any, ...]:
    return abstract.options if isinstance(abstract, OneOf) else () if abstract is None else (abstract,)


def is_items(abstract: AbstractValue) -> bool:
    return isinstance(abstract, Parts) and abstract.kind == ITEMS_KIND


def pool_of(abstract: AbstractValue) -> Any:
    """The pool of a handle. None for any other value."""
    name: Any = abstract.kind if isinstance(abstract, Parts) else None
    return name[1] if type(name) is tuple and name[0] is HANDLE else None


def walk(abstract: AbstractValue) -> Iterator[AbstractValue]:
    yield abstract
    match abstract:
        case Parts(_, inner) | OneOf(inner):
            for part in inner:
                yield from walk(part)
        case Many(item):
            yield from walk(item)


def outline(abstract: AbstractValue) -> Hashable:
    """Equal for abstract values that have the same structure and the same constants. Sizes are left out."""
    match abstract:
        case Same(value):
            return Same, identity(value)
        case Parts(name, parts):
            return name, tuple(map(outline, parts))
        case OneOf(options):
            return OneOf, tuple(map(outline, options))
        case Many(item):
            return Many, outline(item)
    return kind(abstract)


ANY_STAMP = Same(Stamp())


class Unifier:
    """`lengths` is how many lengths a list may have before it becomes a graph list."""

    def __init__(self, lengths: int = MAX_LENGTHS, shared: AbstractState | None = None) -> None:
        self.lengths, self.shared = lengths, shared or {}

    def __call__(self, *abstracts: AbstractValue) -> AbstractValue:
        groups: dict[Hashable, list[Any]] = {}
        pending = list(abstracts)[::-1]
        while pending:
            abstract = pending.pop()
            if isinstance(abstract, OneOf):
                pending += abstract.options[::-1]
            elif abstract is not None:
                groups.setdefault(kind(abstract), []).append(abstract)
        lists = [name for name, group in groups.items() if is_items(group[0]) or name is Many]
        if len(lists) > (1 if Many in groups else self.lengths):
            groups[Many] = [Many(self.item(*self._items(s for name in lists for s in groups.pop(name))))]
        options = [self._merge(group) for group in groups.values()]
        if len(options) > MAX_ALTERNATIVES:
            raise Refusal(f"a value can be one of more than {MAX_ALTERNATIVES} unlike things", "give it one structure")
        return OneOf(tuple(options)) if len(options) > 1 else options[0] if options else None

    def _items(self, lists: Iterable[Any]) -> list[AbstractValue]:
        return [
            item for abstract in lists for item in ([abstract.item] if isinstance(abstract, Many) else abstract.parts)
        ]

    def item(self, *abstracts: AbstractValue) -> AbstractValue:
        """For the items of a graph list, which are held by value, and every number is a leaf."""
        return Unifier(0)(*(self._by_value(abstract, 0) for abstract in abstracts))

    def _by_value(self, abstract: Any, depth: int) -> AbstractValue:
        if depth > MAX_DEPTH:
            raise Refusal("an object that refers to itself is put in a list of run-time length")
        match abstract:
            case Same(value) if type_ := number_type(value):
                return Leaf(type_)
            case Shared() if abstract in self.shared:
                current().pools.request([self.shared[abstract].model])  # type: ignore[attr-defined, union-attr]
                return self._by_value(self.shared[abstract], depth + 1)
            case Parts(name, parts, model, keys):
                return Parts(name, tuple(self._by_value(part, depth + 1) for part in parts), model, keys)
            case OneOf(options):
                return OneOf(tuple(self._by_value(option, depth + 1) for option in options))
        return abstract

    def _merge(self, group: list[Any]) -> AbstractValue:
        first = group[0]
        if isinstance(first, Parts):
            parts = tuple(self(*column) for column in zip(*(abstract.parts for abstract in group), strict=True))
            return Parts(first.kind, parts, first.model, first.keys)
        if isinstance(first, Many):
            return Many(Unifier(0)(*(abstract.item for abstract in group)))
        if isinstance(first, Shared):
            return first
        if all(
            isinstance(abstract, Same) and identity(abstract.value) == identity(group[0].value) for abstract in group
        ):
            return first
        if kind(first) is Stamp:
            return ANY_STAMP
        found = [abstract.type if isinstance(abstract, Leaf) else number_type(abstract.value) for abstract in group]
        for other in found[1:]:
            found[0] = types.common(found[0], other)  # type: ignore[arg-type]
        return Leaf(found[0])  # type: ignore[arg-type]

    def states(self, *states: AbstractState) -> AbstractState:
        self.shared = {key: abstract for state in states for key, abstract in state.items() if isinstance(key, Shared)}
        keys = dict.fromkeys(key for state in states for key in state)
        return {key: self(*(state.get(key) for state in states)) for key in keys}


def forget_sizes(abstract: Any, keep: Callable[[Any], bool]) -> AbstractValue:
    """The abstract value without the facts about sizes that `keep` rejects."""
    match abstract:
        case Leaf(type_):
            return Leaf(types.map_dims(type_, lambda dim: dim if keep(dim) else None))
        case Parts(name, parts, model, keys):
            return Parts(name, tuple(forget_sizes(part, keep) for part in parts), model, keys)
        case OneOf(options):
            return OneOf(tuple(forget_sizes(option, keep) for option in options))
        case Many(item):
            return Many(forget_sizes(item, keep))
    return abstract


class Describer:
    """Describes values. Objects for which `opens` holds are described by their contents, the others by identity."""

    def __init__(self, heap: Heap, refine: Callable[[Any], Any], opens: Callable[[Any], bool]) -> None:
        self.heap, self.refine, self.opens = heap, refine, opens
        self.references: Counter[int] = Counter()
        self.kept: dict[int, Any] = {}  # New objects that a graph list names by identity.
        self.names: dict[int, Shared] = {}
        self.shared: AbstractState = {}
        self.opened: list[Any] = []
        self.pools: dict[Any, None] = {}  # Of the handles that were counted.
        self.root: Hashable = None
        self.conditions: list[Any] = []  # Of the alternatives around the value at hand.

    def contents(self, owner: Any) -> dict[Any, Any]:
        return {key: value for key, value in self.heap.fields[id(owner)].items() if value is not MISSING}

    def count(self, pending: list[Any]) -> None:
        """Count the references to each object that these values reach."""
        while pending:
            value = self.refine(pending.pop())
            if isinstance(value, Choice):
                pending += [option for _, option in value.options]
            elif isinstance(value, Rows):
                named = [s.value for s in walk(value.item) if isinstance(s, Same) and self.opens(s.value)]
                self.kept.update((id(owner), owner) for owner in named)
                self.pools.update(dict.fromkeys(filter(None, map(pool_of, walk(value.item)))))
                pending += named
            elif split := take_apart(value):
                pending += split[1]
            elif row := self.heap.row(value):
                self.pools[row[0]] = None
            elif type(value) is OpenTuple:
                pending += self.contents(value).values()
            elif self.opens(value):
                self.references[id(value)] += 1
                if self.references[id(value)] == 1:
                    pending += self.contents(value).values()

    def state(self, roots: dict[Any, Any]) -> AbstractState:
        """Several values at once, with the sharing among them."""
        self.count(list(roots.values()))
        roots = dict(roots)
        for owner in self.kept.values():
            roots.update(((id(owner), key), value) for key, value in self.contents(owner).items())
        found: AbstractState = dict.fromkeys(roots)
        for self.root in sorted(roots, key=lambda key: type(key) is not tuple):
            found[self.root] = self(roots[self.root])
        return found | self.shared

    def __call__(self, value: Any, depth: int = 0) -> AbstractValue:
        if type(value) is Value:
            return Leaf(value.type, value)
        if depth > MAX_DEPTH:
            raise Refusal(f"a value is nested more than {MAX_DEPTH} deep, or holds itself", "flatten it")
        value = self.refine(value)
        if value is DEAD:
            return None
        if isinstance(value, Choice):
            conditions = tuple(when for when, _ in value.options)
            return OneOf(tuple(self._option(*option, depth + 1) for option in value.options), conditions)
        if isinstance(value, Rows):
            return Many(value.item, value.columns)
        if split := take_apart(value):
            return Parts(split[0], tuple(self(part, depth + 1) for part in split[1]))
        if type(value) is Value:
            return Leaf(value.type, value)
        if row := self.heap.row(value):
            return Parts((HANDLE, row[0]), (self(row[1], depth + 1),))
        if type(value) is OpenTuple:  # Like any tuple, it is only its items.
            return Parts((OpenTuple, None, (ITEMS,)), (self(self.contents(value)[ITEMS], depth + 1),), value, (ITEMS,))
        if not self.opens(value) or id(value) in self.kept:
            return Same(value)
        return self.names.get(id(value)) or self._object(value, depth)

    def _option(self, condition: Any, value: Any, depth: int) -> AbstractValue:
        self.conditions.append(condition)
        try:
            return self(value, depth)
        finally:
            self.conditions.pop()

    def _object(self, value: Any, depth: int) -> AbstractValue:
        self.opened.append(value)
        contents = self.contents(value)
        name: Any = type(value), value.label if isinstance(value, Entity) else None, tuple(contents)
        shared = None
        if self.references[id(value)] > 1:
            ordinal = sum((other.kind, other.root) == (name, self.root) for other in self.names.values())
            shared = self.names[id(value)] = Shared(name, self.root, ordinal)
        abstract = Parts(name, tuple(self(part, depth + 1) for part in contents.values()), value, tuple(contents))
        if shared is None:
            return abstract
        self.shared[shared] = abstract
        return shared


def slots_of(state: AbstractState) -> list[Slot]:
    return [key for key in state if type(key) is tuple]
