"""The guards of a warm entry, checked by `runtime/python/guards.c`.

Their Python stays the definition. The C only ever says that all of them hold; any other call goes on to the Python.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.backends.native.build import link
from anabranch.capture.outside import Guards
from anabranch.capture.values import MISSING
from anabranch.ir.room import room
from anabranch.jit.guard_table import TENSOR, Place, Table

_STEP = np.dtype("i8,i8,i8,i4,i2,i2")
_MOST_TABLES = 8  # The last of them assumes nothing.
_VERSION_AT = object.__basicsize__ + 8  # The word after a dict's length.


def _has_versions() -> bool:
    """Whether each change of a dict gives it a new version (PEP 509). From 3.13 on, that of an attribute may not."""
    if sys.version_info >= (3, 13):
        return False
    probe: Any = type("Probe", (), {})()
    version, seen = ctypes.c_uint64.from_address(id(vars(probe)) + _VERSION_AT), set()
    for value in range(100):  # Often enough for the interpreter to specialise the store.
        probe.value = value
        seen.add(version.value)
    return len(seen) == 100


_HAS_VERSIONS = _has_versions()


class QuickGuards:
    def __init__(self, guards: Guards) -> None:
        self._guards, self.tables = guards, 0
        self._assumed: dict[Place, Any] = {}
        self._changing: set[Place] = set()
        self._parts: list[Any] = [None]
        self._install(Table.empty())
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
        make = signature(("ab_guards_function", link.load_shared("guards.c")))
        self.enter: Callable[[Any, Any], Any] = make(self._parts)

    def _in_python(self, args: Any, kwargs: Any) -> Any:
        """If the guards hold after all, the table has assumed too much, and the next one assumes less."""
        found = self._guards.enter(args, kwargs)
        if type(found) is tuple and self.tables < _MOST_TABLES:
            self.tables += 1
            with room():
                table = Table(self._guards, self._may_assume)
            self._assumed = table.assumed
            self._install(table)
        return found

    def _may_assume(self, place: Place, value: Any) -> bool:
        if self._assumed.get(place, value) is not value:
            self._changing.add(place)
        return place not in self._changing and self.tables < _MOST_TABLES

    def _install(self, table: Table) -> None:
        facts, steps = np.array([*itertools.chain(*table.facts.values())], np.int64), list(table.steps)
        start = facts.ctypes.data
        for place, (a, b, _, _, how, use) in enumerate(steps):
            if use == TENSOR:
                steps[place] = a, b, start, len(table.facts[a]) - 3, how, use
                start += facts.itemsize * len(table.facts[a])
        watches = []
        for address, group in table.watched.items():
            steps += group
            watches.append((address + _VERSION_AT if _HAS_VERSIONS else 0, 0, len(steps)))
        reads = itertools.chain(*table.steps.values(), (address + _VERSION_AT for address in table.watched))
        lines = sorted({address & -64 for address in reads})
        arrays = np.array(steps, _STEP), np.array(watches, np.int64), np.array(lines, np.int64)
        counts = len(table.steps), len(watches), len(lines), table.count
        head = np.array([*counts, *(array.ctypes.data for array in arrays), id(MISSING)], np.int64)
        self._parts[0] = head.ctypes.data, self._in_python, (head, arrays, facts, table.constants)
