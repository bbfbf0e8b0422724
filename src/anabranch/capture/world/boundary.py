"""State: the outside slots that the program writes.

A call is the body of an implicit loop. Each written slot gets an abstract value for its first value and all that is
written to it; capture starts again until these settle. The slot's leaves are then inputs and results of the
graph, so that a counter, or a cache that starts as None, needs no second capture.

Under `jit`, other code shares the state, so a call must write no more than eager does. A further result says whether
the path assigned the slot. A slot that is assigned and never read is no input, and neither is a list that is only
appended to. If such a slot turns out to be read after all, capture starts again.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from anabranch import torchlib
from anabranch.capture.flow import abstract, packing
from anabranch.capture.flow.abstract import AbstractValue, Unifier
from anabranch.capture.interpreter.heap import PROXIED, Moment, Slot
from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.interpreter.values import DEAD, ITEMS, KEYS, MISSING, ORDER, Choice, Items, options_of
from anabranch.capture.plan import GRADIENT_CHANGED, Appended, Plan, Site, site_of
from anabranch.capture.world import patterns, texts
from anabranch.capture.world.outside import Source, is_gradient
from anabranch.capture.world.state import Held, State
from anabranch.guards import Path, Predicate
from anabranch.ir import BOOL, INT, ListType, Region, ScalarType, Type, Value, ops, types
from anabranch.ir.interface import matching
from anabranch.ir.interface.patterns import Pattern
from anabranch.ir.interface.slots import builtin_slot, read_slot

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

MAX_READING_SITES = 8  # Each costs an attempt.


def _is_itself_or_unlike(wanted: Any, value: Any) -> bool:
    return value is wanted or not matching.same(value, wanted)


def _is_object(shape: AbstractValue | None) -> TypeGuard[abstract.Parts]:
    return getattr(shape, "model", None) is not None


def _are_distinct(shapes: Sequence[AbstractValue], exempt: Container[int], values: Sequence[Any]) -> bool:
    """The first values have these shapes, and the objects inside them count too."""
    by_value = (pair for pair in zip(values, shapes, strict=False) if id(pair[0]) not in exempt)
    inside = (x for pair in by_value for x in _objects_in(*pair))
    found = [id(value) for value in (*inside, *values[len(shapes) :]) if id(value) not in exempt]
    return len(found) == len(set(found))


def _objects_in(value: Any, shape: AbstractValue) -> list[Any]:
    """The mutable objects of a real value that has this shape, as far as the shape holds them by value."""
    if isinstance(shape, abstract.OneOf):
        return max((_objects_in(value, option) for option in shape.options), key=len)
    if isinstance(shape, abstract.Many) and type(value) is list and any(map(_is_object, abstract.walk(shape))):
        return [x for item in value for x in _objects_in(item, shape.item)]
    if isinstance(shape, abstract.Parts) and shape.model is None and isinstance(value, (tuple, list)):
        return [x for pair in zip(value, shape.parts, strict=False) for x in _objects_in(*pair)]
    if _is_object(shape) and type(value) is type(shape.model):
        fields = ((key, part) for key, part in zip(shape.keys, shape.parts, strict=True) if key is not ORDER)
        return [value, *(x for key, part in fields for x in _objects_in(read_slot(value, key), part))]
    return []


def _forget_replaced_objects(plan: Plan) -> None:
    """The state so far has their slots, and names them. The program no longer reaches them, but copies of them."""
    kept = {}
    for slot, (first, *_) in plan.taken_by_value.items():
        if slot in plan.state:
            owner, shape = plan.state[slot]
            others = (option for option in abstract.alternatives(shape) if getattr(option, "value", None) is not first)
            kept[slot] = owner, Unifier(1)(*others)
    plan.state, plan.has_stale_state = kept, False


def _general(shape: AbstractValue) -> AbstractValue:
    return abstract.forget_sizes(shape, lambda dim: isinstance(dim, int))


def _signature(shape: AbstractValue) -> Any:
    return abstract.outline(shape), packing.leaf_types(shape, True)


def _item_shape(value: Any) -> AbstractValue:
    """The abstract value of an item of a list argument, if the graph can hold any number of its like."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return abstract.Leaf(types.erase(torchlib.type_of(value)))
    if type(value) in (int, float):
        return abstract.Leaf(ScalarType(type(value)))
    parts = tuple(map(_item_shape, value)) if type(value) is tuple else ()
    return abstract.Parts(tuple, parts) if parts and None not in parts else None


def _fixed_tensors(owner: Any, key: Any, source: Source) -> list[Any]:
    """What a slot holds whose sizes are not expected to change: a buffer, or what training keeps for a parameter."""
    if isinstance(owner, torch.nn.Parameter) or (source.label.endswith("._buffers") and type(key) is tuple):
        return [read_slot(owner, key)]
    if type(key) is tuple and isinstance(key[0], torch.nn.Parameter) and type(kept := read_slot(owner, key)) is dict:
        return list(kept.values())
    return []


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
        self.names: dict[int, tuple[Any, bool]] = {}  # Each dict's first owner, and whether as its attributes.
        self.unread: Container[Slot] = m.plan.unread
        self.changed_held: set[int] = set()  # The ids of the stand-ins for held objects that the program changes.
        self.compares_held = False  # Whether it asks if one of them is another object.
        self.requires_grad: dict[Value, bool] = {}  # The arguments whose flag it sets, with the flag for the run.
        self.sometimes_leaves: list[Value] = []  # Those of them that require grad on some paths only.
        if m.plan.has_stale_state:
            _forget_replaced_objects(m.plan)
        count = 0
        for slot, (owner, shape) in m.plan.state.items():
            is_read = slot not in self.unread and type(owner) is not Appended
            holds = any(getattr(option, "model", None) is not None for option in abstract.alternatives(shape))
            is_new_key = type(slot[1]) is tuple and read_slot(owner, slot[1]) is MISSING
            numbers = itertools.count(count + len(packing.leaf_types(shape, True)))
            wanted = holds, not m.plan.portable, is_new_key and not m.plan.portable
            kept, assigned, order = (next(numbers) if has else None for has in wanted)
            results = range(count, next(numbers))
            pattern = patterns.of_shape(shape, iter(results))
            self.state[slot] = State(
                owner,
                shape,
                results=results,
                key=slot[1],
                pattern=pattern,
                is_read=is_read,
                appends=type(owner) is Appended,
                kept=kept,
                assigned=assigned,
                order=order,
            )
            count = results.stop

    def _site(self) -> Site:
        return site_of(self.m.location)

    def _may_skip_reading(self, slot: Slot) -> bool:
        plan = self.m.plan
        if plan.portable or slot in self.first or slot in plan.state:
            return False
        return self._site() not in plan.reading_sites and len(plan.reading_sites) < MAX_READING_SITES

    def _read_after_all(self, sites: set[Site]) -> None:
        """What one line does to one layer of a model, it does to the others, so they all start again together."""
        plan = self.m.plan
        plan.reading_sites |= sites
        for slot in [slot for slot, site in plan.unread.items() if site in sites]:
            del plan.unread[slot]
            plan.state.pop(slot, None)
        for key in [key for key, appended in plan.appended.items() if appended.sites & sites]:
            plan.state.pop((id(plan.appended.pop(key)), ITEMS), None)
        raise Restart

    def overwrites(self, owner: Any, key: Any, value: Any) -> bool:
        slot = id(owner), key
        may_change = is_gradient(owner, key) or (key is not ITEMS and read_slot(owner, key) is not value)
        if may_change and self._may_skip_reading(slot):
            self.m.plan.unread[slot] = self._site()
        return slot in self.unread

    def read_unread(self, slot: Slot) -> None:
        if self.m.known(self._assigned(slot)) is not True:
            self._read_after_all({self.m.plan.unread[slot]})

    def appended_to(self, owner: Any) -> Any:
        """The list that takes what is appended to `owner`."""
        appended = self.m.plan.appended
        if self.m.heap.is_fresh(owner) or type(owner) is Appended:
            return owner
        if id(owner) not in appended and self._may_skip_reading((id(owner), ITEMS)):
            appended[id(owner)] = Appended(owner)
        if id(owner) not in appended:
            return owner
        appended[id(owner)].sites.add(self._site())
        return appended[id(owner)]

    def _assigned(self, slot: Slot) -> Any:
        """A bool, which the heap keeps for each path."""
        return self.m.heap.fields[id(self.m.ambient)].setdefault(slot, False)

    def _mark(self, slot: Slot, assigned: bool) -> None:
        if not self.m.plan.portable and self._assigned(slot) is not assigned:
            self.m.heap.put((id(self.m.ambient), slot), assigned)

    def _note_order(self, slot: Slot) -> None:
        """New keys enter a dict in the order in which the path first assigns them."""
        if slot in self.state and self.state[slot].order is not None:
            before = self._order(slot)
            self.m.heap.put((id(self.m.ambient), (slot,)), ops.apply("where", before > 0, before, self.writes + 1))

    def _order(self, slot: Slot) -> Any:
        return self.m.heap.fields[id(self.m.ambient)].setdefault((slot,), 0)

    def python_is_called(self) -> None:
        """It sees the state so far, and may itself assign what the graph does not read."""
        for slot in dict.fromkeys([*self.state, *self.m.plan.unread]):
            self._mark(slot, False)

    def is_changed(self, value: Any) -> bool:
        return any(owner is value for owner, _ in self.m.plan.state.values())

    def load(self, owner: Any, key: Any) -> Any:
        m, slot = self.m, (id(owner), key)
        if key is ITEMS and id(owner) in m.plan.appended:
            self._read_after_all(m.plan.appended[id(owner)].sites)
        state, source = self.state.get(slot), m.outside.source(owner)
        self._note_name(owner, key)
        m.outside.buffers.update(map(id, _fixed_tensors(owner, key, source)))
        shape = state.shape if state and not source.argument and not self._keeps_its_form(owner, key) else None
        if is_gradient(owner, key) and shape is None and slot not in self.unread:
            test = Predicate.IS if owner.grad is None else Predicate.IS_NOT
            m.outside.guard(m.outside.slot_source(owner, key), test, None, GRADIENT_CHANGED)
        if source.argument and key is ITEMS and type(owner) is list:
            shape = self._argument_list(owner, source, state)
        if slot in self.unread or type(owner) is Appended:
            value = DEAD if slot in self.unread else Items()
        else:
            value = m.outside.load(owner, key) if shape is None else self._read(owner, key, shape, state)
        if state:
            state.first = value
            with m.inside(self.prologue, closed=True):
                state.held = list(self._held(value, (), True))
            m.heap.watching |= any(getattr(part, "model", None) is not None for part in abstract.walk(state.shape))
        self.first[slot] = value
        return value

    def _note_name(self, owner: Any, key: Any) -> None:
        """A dict may be reached as itself and as the `__dict__` of objects. Each of these has slots of its own."""
        has_dict = type(owner).__dictoffset__ and not isinstance(owner, (type, torch.Tensor))
        if type(key) is str and has_dict and not builtin_slot(type(owner), key):
            entries = object.__getattribute__(owner, "__dict__")
        elif type(key) is tuple or key is KEYS:
            entries = owner
        else:
            return
        first, by_attribute = self.names.setdefault(id(entries), (owner, type(key) is str))
        if first is not owner or by_attribute != (type(key) is str):
            for each in (first, owner):
                self.m.heap.freeze(each, "the `__dict__` of an object is changed, and it has a second name")

    def _keeps_its_form(self, owner: Any, key: Any) -> bool:
        """Whether the graph is to serve only calls that find this state as the example does, None or missing."""
        if is_gradient(owner, key):
            return self.m.plan.fixes_gradients
        if (id(owner), key) in self.m.plan.restored:
            return True
        return self.m.plan.fixes_optimiser_state and type(key) is tuple and isinstance(key[0], torch.Tensor)

    def _held(self, value: Any, path: tuple[Any, ...], condition: Any) -> Iterator[Held]:
        heap = self.m.heap
        if type(value) is Choice:
            for when, option in value.options:
                yield from self._held(option, path, ops.apply("and", condition, when))
        elif isinstance(value, (tuple, Items)):
            for place, item in enumerate(value.parts if isinstance(value, Items) else value):
                yield from self._held(item, (*path, ("item", place)), condition)
        elif heap.is_fresh(value):
            yield Held(value, condition, path=path)
            for key, part in heap.fields[id(value)].items():
                step = [("item", key[0])] if type(key) is tuple else [("attribute", key)] if type(key) is str else []
                yield from self._held(part, (*path, *step), condition)

    def _argument_list(self, items: list[Any], source: Source, state: State | None) -> AbstractValue:
        if self.m.plan.static_lists or (source.label, None) in self.m.plan.pinned:
            return None
        if state and isinstance(state.shape, abstract.Many):
            return abstract.forget_sizes(state.shape, lambda dim: False)
        kinds = {abstract.outline(_item_shape(item)) for item in items}
        return abstract.Many(_item_shape(items[0])) if len(kinds) == 1 and None not in kinds else None

    def _read(self, owner: Any, key: Any, shape: AbstractValue, state: State | None) -> Any:
        m, outside = self.m, self.m.outside
        leaves, source = packing.leaf_types(shape, True), outside.slot_source(owner, key)
        reader = _reader(patterns.of_shape(shape, itertools.count()), leaves)
        example = reader(read_slot(owner, key))
        if example is None:
            raise Refusal(f"the program changes `{source.label}`, whose contents a graph cannot hold")
        row = source.step(source.path.apply(reader))
        outside.guard(row, Predicate.IS_NOT, None, "has another structure")
        position = len(outside.inputs)
        inputs = [
            outside.add_input(
                type_, row.step(row.path.item(place), f".{place}" if len(leaves) > 1 else ""), example[place]
            )
            for place, type_ in enumerate(leaves)
        ]
        if any(isinstance(part, abstract.OneOf) for part in abstract.walk(shape)):
            outside.optional.update(inputs)
        if state:
            state.initial = patterns.of_shape(shape, itertools.count(position))
        if source.argument:
            outside.pinnable.update(dict.fromkeys(inputs, (source.label, None)))
        elif state:
            state.inputs = inputs
        with m.inside(self.prologue, closed=True), m.heap.before_the_call():
            described = packing.fill(shape, iter(inputs), True)
            return packing.realise(m.heap, described if m.plan.portable else texts.as_read(described))

    def changed(self, owner: Any, key: Any) -> None:
        m = self.m
        if any(owner is held.stand_in for state in self.state.values() for held in state.held):
            self.changed_held.add(id(owner))
        for slot in self._holders(owner) if m.heap.is_fresh(owner) else [(id(owner), key)]:
            self._mark(slot, True)
            self._note_order(slot)
            self.writes += 1
            m.work += 1
            row = self.leaves(slot)
            for result, leaf in zip(self.state[slot].results, row, strict=True) if row is not None else ():
                ops.store(leaf, result=result)

    def note_restored(self) -> None:
        """At the end of the call. What a slot holds only on the way, such as a wrapper, no later call starts with."""
        for slot, (_, shape) in self.m.plan.state.items() if self.widened and not self.m.plan.portable else ():
            if self.m.heap.get(slot) is self.first.get(slot, DEAD) and any(map(_is_object, abstract.walk(shape))):
                self.m.plan.restored.add(slot)

    def _holders(self, made: Any) -> list[Slot]:
        """The state that holds an object that the program made."""
        found = []
        for slot in (slot for slot in self.state if slot in self.first):
            describer = self.m.describer(Moment(0, -1))
            describer.count([self.m.heap.get(slot)])
            found += [slot] * bool(describer.pools if self.m.heap.row(made) else id(made) in describer.references)
        return found

    def leaves(self, slot: Slot) -> list[Value] | None:
        """The results for what a slot holds now, or None if its abstract value has to widen."""
        m, state = self.m, self.state.get(slot)
        owner, value = m.heap.objects[slot[0]], m.heap.get(slot)
        described = patterns.Snapshot(m, m.heap.is_fresh)(value)
        old = m.plan.state[slot][1] if slot in m.plan.state else self._first_shape(self.first[slot])
        if slot not in m.plan.state and self._is_replaced_by_its_like(slot, _general(described)):
            old = None
        shape = _general(Unifier(1)(old, _general(described)))
        if not (m.plan.portable or slot in self.unread or type(owner) is Appended):
            shape = texts.readable(shape)
        if state is None or _signature(shape) != _signature(state.shape):
            patterns.of_shape(shape, itertools.count())  # What cannot leave the graph is refused at this line.
            m.plan.state[slot], self.widened = (owner, shape), True
            return None
        row = packing.defined(packing.flatten(state.shape, described, True), packing.leaf_types(state.shape, True))
        if state.kept is not None:
            firsts = [first for _, first in options_of(state.first) if m.heap.is_fresh(first)]
            kept = [when for when, now in options_of(m.refine(value)) if any(now is first for first in firsts)]
            row += packing.defined([packing.any_of(kept)], [INT])
        if state.assigned is not None:
            row += packing.defined([self._assigned(slot)], [BOOL])
        return row if state.order is None else row + packing.defined([self._order(slot)], [INT])

    def _is_replaced_by_its_like(self, slot: Slot, new: AbstractValue) -> bool:
        """Then the graph takes the slot's object by value. One that knew the very object would serve a single call."""
        plan, first = self.m.plan, self.first[slot]
        if type(first) is not type(getattr(new, "model", None)) or first is None or slot in plan.known_by_name:
            return False
        if _reader(patterns.of_shape(new, itertools.count()), packing.leaf_types(new, True))(first) is None:
            return False
        inside = _objects_in(first, new)
        if len(set(map(id, inside))) < len(inside):
            return False
        plan.has_stale_state |= slot not in plan.taken_by_value
        plan.taken_by_value[slot] = inside
        return True

    def guard_identities(self) -> None:
        """The graph was made on the understanding that what it changes has no other names than those it knows."""
        outside, plan, states = self.m.outside, self.m.plan, list(self.state.values())
        outside.guard_distinct()
        for mapping in outside.proxied:
            self.m.heap.freeze(self.names.get(id(mapping), (mapping,))[0], PROXIED)
        taken = Counter(id(x) for inside in plan.taken_by_value.values() for x in inside)
        known = outside.sources.keys() | {key for key, count in taken.items() if count > 1}
        if named_twice := [slot for slot, inside in plan.taken_by_value.items() if known & set(map(id, inside))]:
            for slot in named_twice:
                del plan.taken_by_value[slot]
                plan.state.pop(slot, None)
            plan.known_by_name.update(named_twice)
            raise Restart
        for state in states:
            outside.source(state.target)
            for other, _, _ in list(outside.sources.values()):
                if other is not state.target:
                    outside.tell_apart(state.target, other)
        options = [(s, option) for s in states if s.inputs is not None for option in abstract.alternatives(s.shape)]
        named = {id(option.value): option.value for _, option in options if isinstance(option, abstract.Same)}
        for state, option in options:
            if isinstance(option, abstract.Same) and id(option.value) in outside.sources:
                source = outside.slot_source(state.owner, state.key)
                test = source.path.apply(functools.partial(_is_itself_or_unlike, option.value))
                outside.guard(source.step(test), Predicate.IS, True, "is another object")
        holders = [state for state in states if state.kept is not None and state.inputs is not None]
        classes = {type(part.model) for s in holders for part in abstract.walk(s.shape) if _is_object(part)}
        if classes and (self.changed_held or self.compares_held or any(type(s.target) in classes for s in states)):
            held = [outside.slot_source(state.owner, state.key) for state in holders]
            others = [source for other, source, _ in outside.sources.values() if type(other) in classes]
            paths = Path.tuple_of([source.path for source in held + others])
            test = paths.apply(functools.partial(_are_distinct, [state.shape for state in holders], named))
            outside.guard(held[0].step(test), Predicate.IS, True, "or other state has a second name")

    def _first_shape(self, first: Any) -> AbstractValue:
        return _general(patterns.Snapshot(self.m, lambda value: False)(first))
