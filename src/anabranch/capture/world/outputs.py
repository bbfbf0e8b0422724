"""All that leaves a call: its result, its state, and in a `Program` the changes to its arguments."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from anabranch.capture.arrays import held as arrays
from anabranch.capture.flow import copies
from anabranch.capture.interpreter.machine import Machine
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import CONTAINERS
from anabranch.capture.plan import NumPy
from anabranch.capture.world import patterns
from anabranch.guards import Path
from anabranch.ir import Value
from anabranch.ir.interface import ndarrays
from anabranch.ir.interface import patterns as p
from anabranch.ir.interface.signature import Alias, Carry, Update


def is_structure(value: Any) -> bool:
    return isinstance(value, CONTAINERS) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


class Place(NamedTuple):
    parameter: str
    path: tuple[tuple[str, Any], ...]
    value: Any


def structures(name: str, path: tuple[Any, ...], value: Any) -> Iterator[Place]:
    """The lists, dicts and dataclasses within an argument."""
    if is_structure(value):
        yield Place(name, path, value)
    if isinstance(value, (tuple, list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from structures(name, (*path, ("item", key)), item)
    elif is_structure(value) and hasattr(value, "__dict__"):
        for key, item in vars(value).items():
            yield from structures(name, (*path, ("attribute", key)), item)


class Outputs:
    def __init__(self, m: Machine) -> None:
        self.m = m
        self.objects: list[Any] = [state.target for state in m.boundary.state.values()]
        self.identities: dict[int, int] = {}  # Of the objects that leave the call in several places, by id.
        self.opens = functools.partial(patterns.is_data, m) if m.plan.portable else m.heap.is_fresh
        self.results: list[Value] = []

    def outside_object(self, found: Any) -> p.Pattern:
        if type(found) is np.ndarray and ndarrays.can_share(found):  # Each call gives its own, which may be written.
            arrays.prefer(self.m, NumPy.VALUES)
        is_computed = id(found) in self.m.outside.computed
        if self.m.plan.portable and is_computed and isinstance(found, np.ndarray):
            found.setflags(write=False)  # All calls give this one.
        if self.m.plan.portable or (self.m.outside.is_fixed(found) and not is_computed):
            return p.Const(found)
        self.objects.append(found)
        return p.Const(p.Fetched(len(self.objects) - 1))

    def fetched(self) -> Path:
        """How a call gets the `objects`. Of one that capture has made, each call gets a copy."""
        outside = self.m.outside
        paths = {
            id(x): outside.call(copy.deepcopy, x, label="") if id(x) in outside.computed else outside.source(x)
            for x in self.objects
        }
        return Path.tuple_of([paths[id(x)].path for x in self.objects]) if paths else outside.guards.constant(())

    def pattern(self, value: Any) -> p.Pattern:
        """A pattern over the results, to which it adds."""
        pattern, row = patterns.of_value(
            self.m, value, self.opens, others=self.outside_object, identities=self.identities
        )
        places = {result: place for place, result in reversed(list(enumerate(self.results)))}
        row = [self.m.identities.as_given(leaf) for leaf in row]
        for leaf in row:
            if leaf not in places:
                places[leaf] = len(self.results)
                self.results.append(leaf)
        return patterns.substitute(pattern, [p.Leaf(places[leaf]) for leaf in row])

    def name_objects(self, references: Counter[int]) -> None:
        shared = [key for key, count in references.items() if count > 1]
        self.identities = {key: number for number, key in enumerate(shared, 1)}

    def share_with_state(self, result: Any) -> None:
        """Under `jit`: an object in several places among the result and the state is built once."""
        m = self.m
        values = {slot: m.heap.get(slot) for slot in m.boundary.state}
        held = [each for state in m.boundary.state.values() for each in state.held]
        stand_ins = [each.stand_in for each in held]
        copies.before_leaving(m, [result, *values.values()])
        self.name_objects(patterns.count_references(m, [result, *values.values(), *stand_ins], self.opens))
        for each in held:
            each.identity = self.identities.setdefault(id(each.stand_in), len(self.identities) + 1)
        for each in held:
            each.is_there = self.pattern(each.condition)
            each.contents = self.pattern(each.stand_in) if id(each.stand_in) in m.boundary.changed_held else None
        for slot, state in m.boundary.state.items():
            state.pattern = patterns.of_shape(state.shape, iter(state.results), self.outside_object)
            inside = patterns.count_references(m, [values[slot]], self.opens) if self.identities else {}
            if m.plan.numbered or m.plan.pooled or self.identities.keys() & inside:
                state.final = self.pattern(values[slot])

    def share_with_arguments(self, result: Any, places: list[Place]) -> tuple[tuple[Alias, ...], tuple[Update, ...]]:
        """In a `Program`: the arguments that leave the call again as themselves, and those that it changes."""
        m = self.m
        copies.before_leaving(m, [result])
        kept = patterns.count_references(m, [m.heap.get(slot) for slot in m.boundary.state], m.heap.is_fresh)
        if m.boundary.changed_held and max(kept.values(), default=0) > 1:
            raise Refusal("one object is kept in two places of a program's state, and changes", "keep it in one")
        changed = [place for place in places if m.boundary.is_changed(place.value)]
        references = patterns.count_references(m, [result, *(place.value for place in changed)], self.opens)
        references.subtract(id(place.value) for place in changed)
        references.update({id(place.value) for place in places})
        self.name_objects(references)
        aliases = (Alias(name, path, self.identities[id(x)]) for name, path, x in places if id(x) in self.identities)
        return tuple(aliases), tuple(Update(name, path, self.pattern(x)) for name, path, x in changed)

    def partial_updates(self, places: list[Place]) -> Iterator[Update]:
        for (name, path, owner), state in itertools.product(places, self.m.boundary.state.values()):
            constants = [part.value for part in p.walk(state.pattern) if isinstance(part, p.Const)]
            if state.owner is not owner or any(map(is_structure, constants)):  # Such a constant is the example's.
                continue
            if type(state.key) is tuple:
                yield Update(name, path, p.sequence(dict, [p.Const(state.key[0]), state.pattern]))
            elif type(state.key) is str:
                yield Update(name, path, p.Object(p.ClassRef.of(object), (), ((state.key, state.pattern),)))
            else:
                yield Update(name, path, state.pattern)

    def carries(self) -> tuple[Carry, ...]:
        m = self.m
        places = {found.value: place for place, found in enumerate(m.outside.inputs)}
        for state in m.boundary.state.values():
            if m.plan.portable and m.outside.is_argument(state.owner) and not is_structure(state.owner):
                raise Refusal(
                    f"the program changes `{m.outside.source(state.owner).label}`, which is no list, dict or dataclass",
                    "use `ab.jit`, or return the new value",
                )
        pairs = (zip(state.inputs or (), state.results, strict=False) for state in m.boundary.state.values())
        return tuple(Carry(places[value], result) for pair in pairs for value, result in pair)
