"""Puts the results of a run where the program's Python would have: in its return value, and in outside objects."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from anabranch.capture.interpreter.values import ITEMS
from anabranch.capture.plan import Appended
from anabranch.capture.world.outputs import Fetched
from anabranch.capture.world.outside import read_slot, write_slot
from anabranch.capture.world.state import State
from anabranch.ir.interface import matching, patterns


def builder(pattern: patterns.Pattern) -> Callable[..., Any]:
    """`patterns.build` for one pattern. It takes the results, the outside objects, and perhaps `made`."""
    match pattern:
        case patterns.Leaf(index):
            return lambda row, objects, made=None: row[index]
        case patterns.Object(cls, items, ()) if cls.real is tuple and not patterns.shares_objects(pattern):
            parts = [builder(item) for item in items]
            return lambda row, objects, made=None: tuple([part(row, objects) for part in parts])
    if any(map(_is_fetched, patterns.walk(pattern))):
        return lambda row, objects, made=None: patterns.build(_with_objects(pattern, objects), row, made)
    return lambda row, objects, made=None: patterns.build(pattern, row, made)


def _is_fetched(pattern: patterns.Pattern) -> bool:
    return isinstance(pattern, patterns.Const) and type(pattern.value) is Fetched


def _with_objects(pattern: Any, objects: Sequence[Any]) -> Any:
    if isinstance(pattern, patterns.Const):
        return patterns.Const(objects[pattern.value.position]) if type(pattern.value) is Fetched else pattern
    if isinstance(pattern, tuple):
        return tuple(_with_objects(part, objects) for part in pattern)
    if isinstance(pattern, (patterns.Object, patterns.Repeated, patterns.Choice)):
        return type(pattern)(*(_with_objects(part, objects) for part in vars(pattern).values()))
    return pattern


def _is_unchanged(old: Any, new: Any) -> bool:
    """Whether an item that the run has rebuilt is what it was given."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, dict):
        return _is_unchanged(list(dict.items(old)), list(dict.items(new)))
    if isinstance(old, (tuple, list)):
        return len(old) == len(new) and all(map(_is_unchanged, old, new))
    return isinstance(old, (int, float, str)) and matching.same(old, new)


def _change_list(target: list[Any], old: list[Any], new: list[Any]) -> None:
    """Change only the positions that differ, so that what other threads have done to the rest stays."""
    changed = [place for place, pair in enumerate(zip(old, new, strict=False)) if not _is_unchanged(*pair)]
    if len(new) >= len(old) and (not changed or changed[-1] < list.__len__(target)):
        for place in changed:
            list.__setitem__(target, place, new[place])
        list.extend(target, new[len(old) :])
    else:
        first = changed[0] if changed else len(new)
        list.__setitem__(target, slice(first, len(old)), new[first:])


def _update(target: Any, new: Any) -> None:
    _change_list(target, target.copy(), new) if type(target) is list else matching.apply_update(target, new)


def _follow(value: Any, path: Any) -> Any:
    """None if the value has another of its forms, which lacks this path."""
    for kind, step in path:
        if kind == "attribute" or isinstance(value, dict):
            value = read_slot(value, step if kind == "attribute" else (step,))
        elif isinstance(value, (tuple, list, collections.deque)) and type(step) is int and step < len(value):
            value = value[step]
        else:
            return None
    return value


class Writer:
    """Writes the state of one call: some of it early, before Python code runs or the run fails, and all at the end."""

    def __init__(self, states: Sequence[State], inputs: Sequence[Any], objects: Sequence[Any]) -> None:
        self.states, self.objects = states, objects
        self.written: dict[int, Any] = {}  # The last value written, by the position of the state.
        self.appended: dict[int, list[int]] = {}  # Where those items went.
        self.held: list[tuple[Any, Any]] = []  # Each with the real object.
        self.lists: dict[int, list[Any]] = {}  # What the run takes the lists that it reads to hold.
        self.has_order = False
        for place, state in enumerate(states):
            owner = objects[place]
            self.has_order |= state.order is not None
            for each in state.held:
                self.held.append((each, _follow(read_slot(owner, state.key), each.path)))
            if state.key is ITEMS and state.is_read and isinstance(owner, list):
                self.lists[place] = patterns.build(state.initial, inputs) if state.initial else list.copy(owner)

    def _in_order(self, places: Iterable[int], row: Any) -> Iterable[int]:
        if not self.has_order:
            return places
        return sorted(places, key=lambda place: 0 if (at := self.states[place].order) is None else row[at])

    def commit(self, row: Mapping[int, Any]) -> None:
        offered = (place for place, state in enumerate(self.states) if all(result in row for result in state.results))
        for place in self._in_order(offered, row):
            state = self.states[place]
            if state.kept is not None and row[state.kept]:
                self.written[place] = read_slot(self.objects[place], state.key)
                _update(self.written[place], patterns.build(self._bound(state.pattern), row))
            else:
                self._write(place, state.pattern, row, {})

    def finish(self, row: Sequence[Any]) -> dict[int, Any]:
        """Gives the objects that the call's result may share with its state, by identity."""
        made = self._update_held(row) if self.held else {}
        for place in self._in_order(range(len(self.states)), row):
            state = self.states[place]
            is_kept = state.kept is not None and row[state.kept] and place not in self.written
            if (row[state.assigned] and not is_kept) or self._has_early_copy(place):  # type: ignore[index]
                self._write(place, state.final or state.pattern, row, made)
        return made

    def _update_held(self, row: Sequence[Any]) -> dict[int, Any]:
        held = [(each, target) for each, target in self.held if patterns.build(each.is_there, row)]
        made = {each.identity: target for each, target in held}
        for each, target in held:
            if each.contents:
                _update(target, patterns.build_contents(self._bound(each.contents), row, made))
        return made

    def _bound(self, pattern: patterns.Pattern) -> patterns.Pattern:
        return _with_objects(pattern, self.objects) if len(self.objects) > len(self.states) else pattern

    def _has_early_copy(self, place: int) -> bool:
        """What is written early holds copies of tensors, without their histories."""
        state = self.states[place]
        if place not in self.written:
            return False
        return state.is_read or state.key is ITEMS or read_slot(self.objects[place], state.key) is self.written[place]

    def _write(self, place: int, pattern: patterns.Pattern, row: Any, made: dict[int, Any]) -> None:
        state, owner = self.states[place], self.objects[place]
        value = (
            row[pattern.index] if type(pattern) is patterns.Leaf else patterns.build(self._bound(pattern), row, made)
        )
        if type(state.owner) is Appended:
            self._append(place, owner, value)
        elif place in self.lists:
            _change_list(owner, self.lists[place], value)
            self.lists[place] = value
        else:
            write_slot(owner, state.key, value)
        self.written[place] = value

    def _append(self, place: int, target: Any, items: list[Any]) -> None:
        """Items that were appended early take their final form, if they are still where they were put."""
        base: Any = list if isinstance(target, list) else collections.deque
        earlier, positions = self.written.get(place, []), self.appended.setdefault(place, [])
        for position, old, new in zip(positions, earlier, items, strict=False):
            if position < base.__len__(target) and base.__getitem__(target, position) is old:
                base.__setitem__(target, position, new)
        start = base.__len__(target)
        positions += range(start, start + len(items) - len(earlier))
        base.extend(target, items[len(earlier) :])
