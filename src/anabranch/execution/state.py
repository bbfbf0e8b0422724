"""Writes the results of a run back to the objects that the program's Python would have changed."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anabranch.ir.interface import matching, patterns
from anabranch.ir.interface.slots import ITEMS, WHOLE, Write, follow, read_slot, write_slot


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


class Writer:
    """Writes the state of one call: some of it early, before Python code runs or the run fails, and all at the end."""

    def __init__(
        self, writes: Sequence[Write], inputs: Sequence[Any], objects: Sequence[Any], known: Mapping[int, Any]
    ) -> None:
        """`objects` begins with the owner of each slot. `known` has objects that exist already, by identity."""
        self.writes, self.objects = writes, objects
        self.known: dict[Any, Any] = {patterns.Fetched: objects, **known}
        self.written: dict[int, Any] = {}  # The last value written, by the position of the slot.
        self.stored: dict[int, Any] = {}  # The results of all early commits.
        self.appended: dict[int, list[int]] = {}  # Where those items went.
        self.held: list[tuple[Any, Any]] = []  # Each with the real object.
        self.lists: dict[int, list[Any]] = {}  # What the run takes the lists that it reads to hold.
        self.has_order = False
        for place, write in enumerate(writes):
            owner = objects[place]
            self.has_order |= write.order is not None
            for each in write.held:
                self.held.append((each, follow(read_slot(owner, write.key), each.path)))
            if write.key is ITEMS and write.is_read and isinstance(owner, list):
                self.lists[place] = patterns.build(write.initial, inputs) if write.initial else list.copy(owner)

    def _in_order(self, places: Iterable[int], results: Any) -> Iterable[int]:
        if not self.has_order:
            return places
        return sorted(places, key=lambda place: 0 if (at := self.writes[place].order) is None else results[at])

    def _is_due(self, place: int, news: Mapping[int, Any]) -> bool:
        """A write in place renews the result for one tensor alone, and the slot's others are as they were."""
        if (wanted := self.writes[place].results) is None:
            return False
        return all(at in news for at in wanted) or (any(at in news for at in wanted) and self._has_early_copy(place))

    def commit(self, news: Mapping[int, Any]) -> None:
        """An early commit, of the results that have been stored since the last one."""
        stored = self.stored = {**self.stored, **news}
        ready = [place for place in range(len(self.writes)) if self._is_due(place, news)]
        for place in self._in_order(ready, stored):
            write, made = self.writes[place], dict(self.known)
            if write.kept is not None and stored[write.kept]:
                self.written[place] = read_slot(self.objects[place], write.key)
                _update(self.written[place], patterns.build(write.pattern, stored, made))
            else:
                self._write(place, write.pattern, stored, made)

    def finish(self, results: Sequence[Any]) -> dict[Any, Any]:
        """Gives the objects that the call's result may share with its state, by identity."""
        made = self.known
        if self.held:
            self._update_held(results, made)
        for place in self._in_order(range(len(self.writes)), results):
            write = self.writes[place]
            is_kept = write.kept is not None and results[write.kept] and place not in self.written
            is_assigned = write.assigned is None or results[write.assigned]
            if not write.is_early_only and ((is_assigned and not is_kept) or self._has_early_copy(place)):
                self._write(place, write.final or write.pattern, results, made)
        return made

    def _update_held(self, results: Sequence[Any], made: dict[Any, Any]) -> None:
        held = [(each, target) for each, target in self.held if patterns.build(each.is_there, results)]
        made.update((each.identity, target) for each, target in held)
        for each, target in held:
            if each.contents:
                _update(target, patterns.build_contents(each.contents, results, made))

    def _has_early_copy(self, place: int) -> bool:
        """What is written early holds copies of tensors, without their histories."""
        write = self.writes[place]
        if place not in self.written:
            return False
        return write.is_read or write.key is ITEMS or read_slot(self.objects[place], write.key) is self.written[place]

    def _write(self, place: int, pattern: patterns.Pattern, results: Any, made: dict[Any, Any]) -> None:
        write, owner = self.writes[place], self.objects[place]
        if write.key is WHOLE:
            return matching.apply_update(owner, patterns.build_contents(pattern, results, made))
        value = results[pattern.index] if type(pattern) is patterns.Leaf else patterns.build(pattern, results, made)
        if write.appends:
            self._append(place, owner, value)
        elif place in self.lists:
            _change_list(owner, self.lists[place], value)
            self.lists[place] = value
        else:
            write_slot(owner, write.key, value)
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
