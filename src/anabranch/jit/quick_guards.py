"""The guards of a warm entry, checked by `runtime/guards.c`.

Their Python stays the definition. The C only ever says that all of them hold; any other call goes on to the Python.
"""

from __future__ import annotations

import ctypes
import sys
import sysconfig
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.backends.native import toolchain
from anabranch.capture.outside import Guards
from anabranch.capture.values import MISSING
from anabranch.ir.room import room
from anabranch.jit.guard_table import Place, Step, Table

_STEP = np.dtype("i8,i8,i8,i4,i2,i2")
_MOST_TABLES = 8  # The last of them assumes nothing.
# Up to Python 3.13 each change of a dict gives it a new version (PEP 509), in the word after its length.
_HAS_VERSIONS = sys.version_info < (3, 14) and not sysconfig.get_config_var("Py_GIL_DISABLED")
_VERSION_AT = object.__basicsize__ + 8


class QuickGuards:
    def __init__(self, guards: Guards) -> None:
        self._guards, self.tables = guards, 0
        self._assumed: dict[Place, Any] = {}
        self._changing: set[Place] = set()
        self._parts: list[Any] = [None]
        self._install(Table.empty())
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
        make = signature(("ab_guards_function", toolchain.load_shared("guards.c")))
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
        rows: list[Step] = []
        watches = []
        for address, group in table.watched.items():
            rows += group
            watches.append((address + _VERSION_AT if _HAS_VERSIONS else 0, 0, len(rows)))
        hints = {address for address, _, _ in watches} | table.hints
        lines = sorted({address & -64 for address in hints})
        arrays = np.array([*rows, *table.steps], _STEP), np.array(watches, np.int64), np.array(lines, np.int64)
        head = np.array([*map(len, arrays), table.count, *(array.ctypes.data for array in arrays), id(MISSING)])
        self._parts[0] = head.ctypes.data, self._in_python, (head, arrays, table.constants)
