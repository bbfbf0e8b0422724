"""State: the outside slots that the program writes.

A call is the body of an implicit loop. Each written slot gets a shape that holds its first value and all that is ever
written to it; capture starts again until these shapes settle. The slot's leaves are then inputs and results of the
graph, so that a counter, or a cache that starts as None, needs no second capture.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from anabranch import torchlib
from anabranch.capture import packing, patterns, shapes
from anabranch.capture.heap import Moment, Slot
from anabranch.capture.outside import Source, read_slot
from anabranch.capture.shapes import Shape, Unifier
from anabranch.capture.signals import Refusal
from anabranch.capture.values import ITEMS, options_of
from anabranch.ir import INT, ListType, Region, ScalarType, Type, Value, matching, ops, types
from anabranch.ir.patterns import Pattern

if TYPE_CHECKING:
    from anabranch.capture.machine import Machine


@dataclass
class State:
    owner: Any
    key: Any
    shape: Shape
    results: range  # Its leaves; with `holds_objects`, one more says whether the slot still has its first object.
    pattern: Pattern
    holds_objects: bool
    inputs: list[Value] | None = None
    first: Any = None


def _general(shape: Shape) -> Shape:
    return shapes.forget_sizes(shape, lambda dim: isinstance(dim, int))


def _signature(shape: Shape) -> Any:
    return shapes.outline(shape), packing.leaf_types(shape, True)


def _item_shape(value: Any) -> Shape:
    """The shape of an item of a list argument, if the graph can hold any number of its like."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return shapes.Leaf(types.erase(torchlib.type_of(value)))
    if type(value) in (int, float):
        return shapes.Leaf(ScalarType(type(value)))
    parts = tuple(map(_item_shape, value)) if type(value) is tuple else ()
    return shapes.Parts(tuple, parts) if parts and None not in parts else None


def _reader(pattern: Pattern, leaves: list[Type]) -> Any:
    match = matching.matcher(pattern, leaves, numpy=False)

    def read(value: Any) -> list[Any] | None:
        row: list[Any] = [None] * len(leaves)
        try:
            match(value, row)
        except matching.Mismatch:
            return None
        for place, type_ in enumerate(leaves):
            if row[place] is None and (type_ == INT or isinstance(type_, ListType)):
                row[place] = 0 if type_ == INT else []
        return row

    return read


class Boundary:
    def __init__(self, m: Machine) -> None:
        self.m = m
        self.prologue = Region()  # Takes the inputs apart, however late they are first read.
        self.writes = 0
        self.widened = False
        self.first: dict[Slot, Any] = {}
        self.state: dict[Slot, State] = {}
        self.count = 0
        for slot, (owner, shape) in m.plan.state.items():
            holds = any(getattr(option, "model", None) is not None for option in shapes.alternatives(shape))
            results = range(self.count, self.count + len(packing.leaf_types(shape, True)) + holds)
            self.state[slot] = State(owner, slot[1], shape, results, patterns.of_shape(shape, iter(results)), holds)
            self.count = results.stop

    def is_changed(self, value: Any) -> bool:
        return any(owner is value for owner, _ in self.m.plan.state.values())

    def load(self, owner: Any, key: Any) -> Any:
        m, slot = self.m, (id(owner), key)
        state, source = self.state.get(slot), m.outside.source(owner)
        if source.label.endswith("._buffers") and type(key) is tuple:
            m.outside.buffers.add(id(read_slot(owner, key)))
        shape = state.shape if state and not source.argument else None
        if source.argument and key is ITEMS and type(owner) is list:
            shape = self._argument_list(owner, source, state)
        value = m.outside.load(owner, key) if shape is None else self._read(owner, key, shape, state)
        if state:
            state.first = value
            m.heap.watching |= any(getattr(part, "model", None) is not None for part in shapes.walk(state.shape))
        self.first[slot] = value
        return value

    def _argument_list(self, items: list[Any], source: Source, state: State | None) -> Shape:
        if self.m.plan.static_lists or (source.label, None) in self.m.plan.pinned:
            return None
        if state and isinstance(state.shape, shapes.Many):
            return shapes.forget_sizes(state.shape, lambda dim: False)
        kinds = {shapes.outline(_item_shape(item)) for item in items}
        return shapes.Many(_item_shape(items[0])) if len(kinds) == 1 and None not in kinds else None

    def _read(self, owner: Any, key: Any, shape: Shape, state: State | None) -> Any:
        m, outside = self.m, self.m.outside
        leaves, source = packing.leaf_types(shape, True), outside.slot_source(owner, key)
        reader = _reader(patterns.of_shape(shape, itertools.count()), leaves)
        example = reader(read_slot(owner, key))
        if example is None:
            raise Refusal(f"the program changes `{source.label}`, whose contents a graph cannot hold")
        row = outside.fetch(source.step(f"{outside.constant(reader)}({{}})", ""))
        outside.guard(f"{row.code} is not None", row.label, "has another structure")
        inputs = [
            outside.add_input(type_, row.step(f"{{}}[{place}]", f".{place}" if len(leaves) > 1 else ""), example[place])
            for place, type_ in enumerate(leaves)
        ]
        if source.argument:
            outside.pinnable.update(dict.fromkeys(inputs, (source.label, None)))
        elif state:
            state.inputs = inputs
        with m.inside(self.prologue, closed=True), m.heap.before_the_call():
            return packing.realise(m.heap, packing.fill(shape, iter(inputs), True))

    def changed(self, owner: Any, key: Any) -> None:
        m = self.m
        for slot in self._holders(owner) if m.heap.is_fresh(owner) else [(id(owner), key)]:
            self.writes += 1
            m.work += 1
            row = self.leaves(slot)
            for result, leaf in zip(self.state[slot].results, row, strict=True) if row is not None else ():
                ops.store(leaf, result=result)

    def _holders(self, made: Any) -> list[Slot]:
        """The state that holds an object that the program made."""
        found = []
        for slot in self.state.keys() & self.first.keys():
            describer = self.m.describer(Moment(0, -1))
            describer.count([self.m.heap.get(slot)])
            found += [slot] * (id(made) in describer.references)
        if len(found) > 1:
            raise Refusal("one new object is kept in two places outside the call, and then changed", "keep it in one")
        return found

    def leaves(self, slot: Slot) -> list[Value] | None:
        """The results for what a slot holds now, or None if its shape has to widen."""
        m, state = self.m, self.state.get(slot)
        owner, value = m.heap.objects[slot[0]], m.heap.get(slot)
        described = patterns.Snapshot(m, m.heap.is_fresh)(value)
        old = m.plan.state[slot][1] if slot in m.plan.state else self._first_shape(self.first[slot])
        shape = _general(Unifier(1)(old, _general(described)))
        if state is None or _signature(shape) != _signature(state.shape):
            m.plan.state[slot], self.widened = (owner, shape), True
            return None
        row = packing.defined(packing.flatten(state.shape, described, True), packing.leaf_types(state.shape, True))
        if state.holds_objects:
            firsts = [first for _, first in options_of(state.first) if m.heap.is_fresh(first)]
            kept = [guard for guard, now in options_of(m.refine(value)) if any(now is first for first in firsts)]
            row += packing.defined([packing.any_of(kept)], [INT])
        return row

    def _first_shape(self, first: Any) -> Shape:
        return _general(patterns.Snapshot(self.m, lambda value: False)(first))
