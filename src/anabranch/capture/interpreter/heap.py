"""The contents of every mutable object, with a journal so that a path's writes can be listed and undone."""

from __future__ import annotations

import collections
import copy
import functools
import inspect
import math
from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from anabranch.capture.interpreter.signals import Refusal, explain
from anabranch.capture.interpreter.values import (
    CONTAINERS,
    COPIED,
    MISSING,
    ROW,
    Cell,
    Choice,
    Entity,
    Frame,
    Marker,
    OpenTuple,
    is_heap_type,
    options_of,
)
from anabranch.errors import CaptureError
from anabranch.ir import ops, structure
from anabranch.ir.interface.patterns import BASES

if TYPE_CHECKING:
    from anabranch.capture.flow.pools import Pool
    from anabranch.capture.interpreter.machine import Machine

Slot = tuple[int, Any]  # The id of an object, and a key.
SERIAL = Marker("serial")  # The key of an object's number. See `copies.py`.
PROXIED = "a dict is changed, and a `MappingProxyType` shows it"
_HOLDERS = "a list of run-time length, a recursive call or an `ab.eager` function"
_ONE_NAME = "read and change it under one name"
_NEVER_POOLED = (Entity, OpenTuple, BaseException, type, property, functools.partial, torch.nn.Module)


class Moment(NamedTuple):
    writes: int
    births: int


def blank(cls: Any) -> Any:
    """An instance that no code of the class has touched."""
    if issubclass(cls, functools.partial):
        return functools.partial.__new__(cls, blank)
    base = next(c for c in cls.__mro__ if not is_heap_type(c) or inspect.isbuiltin(vars(c).get("__new__")))
    if base not in (*BASES.values(), collections.defaultdict, property) and not issubclass(base, BaseException):
        if base.__name__ != "SimpleNamespace":
            raise Refusal(f"objects of class `{cls.__name__}` are built by code that is not Python")
    return base.__new__(cls)


def class_name(cls: type) -> str:
    """It lasts from one attempt to the next, unlike a class that the program defines."""
    return f"{cls.__module__}.{cls.__qualname__}"


class Surroundings(Protocol):
    """Stands for all that the program did not make."""

    unread: Container[Slot]  # Slots that the program has so far only assigned.

    def load(self, owner: Any, key: Any) -> Any:
        """The value that a slot has when the call begins."""

    def read_unread(self, slot: Slot) -> None:
        """Hears that one of those is read."""

    def overwrites(self, owner: Any, key: Any, value: Any) -> bool:
        """Whether this write needs no look at what the slot holds."""

    def changed(self, owner: Any, key: Any) -> None:
        """Hears of each write that may change the state."""


class Heap:
    def __init__(self, m: Machine, surroundings: Surroundings) -> None:
        self.m, self.surroundings = m, surroundings
        self.fields: dict[int, dict[Any, Any]] = {}
        self.objects: dict[int, Any] = {}
        self.born: dict[int, int] = {}  # Only for objects that the program made.
        self.births = 0
        self.origins: dict[int, Any] = {}  # For dicts, the line that made each.
        self.makers: dict[int, Any] = {}  # The location and the expression that made each object, or its model.
        self.watching = False  # Whether objects that the program made can be part of its state.
        self.journal: list[tuple[int, Any, Any]] = []
        self.reads: list[tuple[Any, Any, Any]] | None = None
        self.lent: dict[int, list[Any]] = {}  # The calls of Python that an object has been passed to.
        self.frozen: dict[int, str] = {}  # The objects that must not change, each with the reason.
        self.sites: dict[int, Any] = {}  # Where each object was made: this matches objects across loop passes.
        self.last_serial = id(self.new(Cell, {SERIAL: 0})), SERIAL

    def add(self, made: Any, label: Hashable = None) -> Any:
        """Take in an object that the program has just made."""
        self._register(made, label)
        self.makers[id(made)] = self.m.location, label
        if self.m.plan.makes_rows_at(self.m.location):
            self.m.work += 1  # So the loop around it is not computed at capture time.
        if self.m.plan.numbered and class_name(type(made)) in self.m.plan.numbered:
            self.put(self.last_serial, self.get(self.last_serial) + 2)
            self.fields[id(made)][SERIAL] = self.get(self.last_serial)
        return made

    def _register(self, made: Any, label: Hashable = None) -> Any:
        key = id(made)
        self.births += 1
        self.objects[key], self.born[key], self.fields[key] = made, self.births, {}
        self.sites[key] = id(self.m.location), type(made), label
        return made

    def new(self, cls: type, fields: dict[Any, Any], label: Hashable = None) -> Any:
        made = self.add(cls() if issubclass(cls, Entity) else blank(cls), label)
        self.fields[id(made)].update(fields)
        return made

    def twin(self, model: Any) -> Any:
        """A new, empty object of the same kind."""
        made = self._register(copy.copy(model) if isinstance(model, Entity) else blank(type(model)))
        self.origins[id(made)], self.makers[id(made)] = self.origins.get(id(model)), self.makers.get(id(model))
        self.sites[id(made)] = self.sites.get(id(model), self.sites[id(made)])
        return made

    def origin(self, value: Any) -> Hashable:
        """What the objects that may share a pool have in common, in every attempt. None if this can be in none."""
        if (maker := self.makers.get(id(value))) is None or isinstance(value, _NEVER_POOLED):
            return None
        cls, (location, label) = type(value), maker
        is_general = isinstance(value, CONTAINERS) or cls.__module__.startswith("anabranch.")
        return class_name(cls), is_general and location and (location.file, location.line, label)

    def row(self, value: Any) -> tuple[Pool, Any] | None:
        """The pool and the position of a handle. None for any other value."""
        if not self.m.plan.pooled or id(value) not in self.born:
            return None
        found = self.m.refine(self.get((id(value), ROW)))
        if type(found) is Choice:
            raise Refusal(f"a `{type(value).__name__}` is shared while it is still being built", "build it first")
        return None if found is MISSING else found

    def handle(self, pool: Pool, row: Any) -> Any:
        made = self.twin(pool.model)
        self.fields[id(made)][ROW] = pool, row
        return made

    def keys(self, made: Any) -> list[Any]:
        """Of the fields that an object of the program's may have."""
        return list(row[0].keys if (row := self.row(made)) else self.fields[id(made)])

    def is_fresh(self, value: Any) -> bool:
        return id(value) in self.born

    def is_newer(self, value: Any, moment: Moment) -> bool:
        return self.born.get(id(value), -math.inf) > moment.births

    def read(self, owner: Any, key: Any) -> Any:
        if self.m.plan.pooled and (row := self.row(owner)):
            return self.m.pools.read(*row, key)
        try:
            value = self.fields[id(owner)][key]
        except KeyError:
            value = self._first_look(owner, key)
        if (unread := self.surroundings.unread) and (id(owner), key) in unread:
            self.surroundings.read_unread((id(owner), key))
        if self.reads is not None:
            self.reads.append((owner, key, value))
        return value

    def peek(self, owner: Any, key: Any) -> Any:
        """What a slot holds. It is no read of the program's."""
        try:
            return self.fields[id(owner)][key]
        except KeyError:
            return self._first_look(owner, key)

    def _first_look(self, owner: Any, key: Any) -> Any:
        if id(owner) in self.born:
            return MISSING
        self.objects[id(owner)] = owner
        value = self.fields.setdefault(id(owner), {})[key] = self.surroundings.load(owner, key)
        return value

    def put(self, slot: Slot, value: Any) -> None:
        """Set a slot, as a join does: it is no write of the program's."""
        fields = self.fields[slot[0]]
        self.journal.append((*slot, fields.get(slot[1], MISSING)))
        fields[slot[1]] = value

    def get(self, slot: Slot) -> Any:
        return self.fields[slot[0]].get(slot[1], MISSING)

    def write(self, owner: Any, key: Any, value: Any) -> None:
        identity = id(owner)
        outside = identity not in self.born
        if self.m.plan.pooled and (row := self.row(owner)):
            self.m.pools.write(*row, key, value)
            return self.surroundings.changed(owner, key) if self.watching else None
        if outside and self.surroundings.overwrites(owner, key, value):
            self.peek(owner, key)
        elif outside and self.read(owner, key) is value:
            return
        for runner in self.lent.get(identity, ()):
            runner.changes_arguments_later = True
        if identity in self.frozen:
            raise Refusal(self.frozen[identity], _ONE_NAME)
        if COPIED in self.fields[identity]:
            cause = f"a `{type(owner).__name__}` changes while {_HOLDERS} holds it"
            self.forbid((identity, COPIED), owner, cause, "make a new object instead of changing this one")
        self.put((identity, key), value)
        if outside or (self.watching and type(owner) is not Frame):
            self.surroundings.changed(owner, key)

    def freeze(self, owner: Any, cause: str) -> None:
        """Refuse all changes, since the program also reads the object in a way that would not show them."""
        self.frozen[id(owner)] = cause
        if any(slot[0] == id(owner) for slot in self.m.plan.state):
            raise Refusal(cause, _ONE_NAME)

    def forbid(self, mark: Slot, copy: Any, cause: str, remedy: str) -> None:
        """If the slot is set, a copy will not do: refuse, unless a pool can help. It may be a run that refuses."""
        for when, option in options_of(self.m.refine(self.get(mark))):
            if option is not MISSING:
                self.m.pools.request([copy])
            if option is not MISSING and when is True:
                raise Refusal(cause, remedy)
            if option is not MISSING:
                structure.require(ops.apply("not", when), CaptureError, explain(cause, remedy, self.m.location))

    def now(self) -> Moment:
        return tuple.__new__(Moment, (len(self.journal), self.births))

    def changes(self, moment: Moment) -> dict[Slot, Any]:
        """The slots of older objects that differ from what they were at `moment`, each with its value then."""
        before: dict[Slot, Any] = {}
        for owner, key, old in self.journal[moment.writes :]:
            if self.born.get(owner, 0) <= moment.births:
                before.setdefault((owner, key), old)
        return {slot: old for slot, old in before.items() if self.get(slot) is not old}

    def undo(self, moment: Moment) -> None:
        """Newer objects keep their contents, for the join that is still to look at them."""
        for owner, key, old in reversed(self.journal[moment.writes :]):
            if self.born.get(owner, 0) <= moment.births:
                self.fields[owner][key] = old
        del self.journal[moment.writes :]

    @contextmanager
    def before_the_call(self) -> Iterator[None]:
        """Objects made in here count as older than every moment, whenever they are first needed."""
        moment, known = self.now(), len(self.born)
        yield
        del self.journal[moment.writes :]
        for key in list(self.born)[known:]:
            self.born[key] = 0
