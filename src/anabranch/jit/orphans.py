"""Finds captures that were made for an object which the program has let go of, such as a model that was replaced.

Guards hold what they compare with, so no weak reference can tell. This is the test of Python's cycle collector: an
object with more references than the captures, and what they lead to, account for is still in use, and so is all that it
leads to. A mistake either way does no harm: a capture stays, or is made again.
"""

from __future__ import annotations

import collections
import gc
import sys
import types
from collections.abc import Sequence
from typing import Any

from anabranch.execution import Executable
from anabranch.guards.model import Guard, Predicate, Step
from anabranch.jit.entry import JitEntry

MAX_OBJECTS = 500_000  # What lies further off counts as in use.
_ENDS = (type, types.ModuleType, JitEntry, Executable)  # These lead to everything, or to the whole graph.


def _is_followed(x: Any) -> bool:
    is_namespace = type(x) is dict and "__loader__" in x
    return gc.is_tracked(x) and not is_namespace and not issubclass(type(x), _ENDS)


def _references(roots: Sequence[Any]) -> tuple[list[Any], dict[int, list[int]]]:
    """The objects that these lead to, nearest first, and the ids of what each refers to."""
    objects, seen, referents = list(roots), set(map(id, roots)), {}
    for x in objects:
        if len(objects) > MAX_OBJECTS:
            break
        parts = list(filter(_is_followed, gc.get_referents(x)))
        referents[id(x)] = list(map(id, parts))
        objects += {id(part): part for part in parts if id(part) not in seen}.values()
        seen.update(referents[id(x)])
    return objects, referents


def _held_only_by(roots: Sequence[Any]) -> set[int]:
    """The ids of the objects that would go with the roots."""
    objects, referents = _references(roots)
    objects.append([])  # Its count is that of an object which only this list holds.
    *counts, unheld = map(sys.getrefcount, objects)
    inside = collections.Counter(part for parts in referents.values() for part in parts)
    others = dict(zip(map(id, objects[len(roots) :]), counts[len(roots) :], strict=False))
    pending = [key for key, count in others.items() if count - unheld > inside[key]]
    while pending:
        if others.pop(key := pending.pop(), None) is not None:
            pending += referents.get(key, ())
    return set(others)


def _wanted_id(guard: Guard) -> int | None:
    """That of the one object which passes the guard, if no other does."""
    if guard.predicate is Predicate.IS and guard.expected.step is Step.CONSTANT:
        return id(guard.expected.key)
    return guard.expected.key if guard.predicate is Predicate.EQUALS and guard.path.key is id else None


def orphans(entries: Sequence[JitEntry]) -> list[JitEntry]:
    """The entries whose guards can never hold again."""
    # The callers have in hand the guards that have just failed.
    lost = _held_only_by([*entries, *(guard for entry in entries for guard in entry.guards.all())])
    return [entry for entry in entries if not lost.isdisjoint(map(_wanted_id, entry.guards.all()))]
