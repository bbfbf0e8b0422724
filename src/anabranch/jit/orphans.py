"""Finds captures that were made for an object which the program has let go of, such as a model that was replaced.

Guards hold what they compare with, so no weak reference can tell. This works out what reference counting would free
if all captures went. A mistake either way does no harm: a capture stays, or is made again.
"""

from __future__ import annotations

import collections
import gc
import sys
from collections.abc import Sequence
from typing import Any

from anabranch.execution import Executable
from anabranch.guards.model import Guard, Path, Predicate, Step
from anabranch.jit.entry import JitEntry


def _freed_with(roots: Sequence[Any]) -> set[int]:
    """The ids of the objects that only these hold. Paths go too, although they refer to each other."""
    freed, pending, lost_references = set(map(id, roots)), list(roots), collections.Counter[int]()
    for x in pending:
        lost_references.update(map(id, gc.get_referents(x)))
        parts = {id(part): part for part in gc.get_referents(x) if gc.is_tracked(part) and id(part) not in freed}
        parts[0] = []  # Its count is that of an object which only this dict holds.
        *counts, unheld = map(sys.getrefcount, parts.values())
        for key, count in zip(parts, counts, strict=False):
            if type(parts[key]) is Path or count - unheld <= lost_references[key]:
                freed.add(key)
                pending += [] if type(parts[key]) is Executable else [parts[key]]  # A graph holds no such object.
        parts.clear()
    return freed


def _wanted_id(guard: Guard) -> int | None:
    """That of the one object which passes the guard, if no other does."""
    if guard.predicate is Predicate.IS and guard.expected.step is Step.CONSTANT:
        return id(guard.expected.key)
    return guard.expected.key if guard.predicate is Predicate.EQUALS and guard.path.key is id else None


def orphans(entries: Sequence[JitEntry]) -> list[JitEntry]:
    """The entries whose guards can never hold again."""
    # The callers have in hand the guards that have just failed.
    freed = _freed_with([*entries, *(guard for entry in entries for guard in entry.guards.all())])
    return [entry for entry in entries if not freed.isdisjoint(map(_wanted_id, entry.guards.all()))]
