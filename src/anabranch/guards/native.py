"""The checker in C: a table of instructions for `runtime/python/guards.c`.

The C only ever says that all guards hold. Any other call goes on to the Python, which finds the guard that fails.

Most guards read the dicts of modules and classes, which seldom change. Where CPython gives dicts versions, the guards
that one dict decides form a block, which is skipped while the dict has the version that the block last saw.
"""

from __future__ import annotations

import collections
import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from anabranch.guards.model import Checker, Guard, Guards, Path, Predicate, Step, count_uses
from anabranch.ir.interface import matching
from anabranch.ir.interface.patterns import MISSING

# As in guards.c, where they continue `Step` and `Predicate`.
_OPERAND, _VERSIONED_ENTRY = Step.CONSTANT, 10
_TENSOR, _KEEP, _BLOCK = 6, 7, 8
_INSTRUCTION = np.dtype("i8,i8,i8,i8,i4,i2,i2")
_VERSION_AT = object.__basicsize__ + 8  # The word after a dict's length.
_HEAP_TYPE = 1 << 9  # Only instances of such a class can be given another.
_DLPACK_CPU = 1
_DLPACK_DTYPES = {
    dtype: kind << 8 | 8 * dtype.itemsize
    for kind, dtypes in {
        0: (torch.int8, torch.int16, torch.int32, torch.int64),
        1: (torch.uint8,),
        2: (torch.float16, torch.float32, torch.float64),
        4: (torch.bfloat16,),
        6: (torch.bool,),
    }.items()
    for dtype in dtypes
}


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


HAS_VERSIONS = _has_versions()


class _Table:
    """An operand is the id of a constant, which is even, or twice the number of a variable plus one."""

    def __init__(self, guards: Guards) -> None:
        self.instructions: list[tuple[int, ...]] = []
        self.held: list[Any] = []  # All that the instructions point to.
        self.variables = {guards.args: 1, guards.kwargs: 3}
        self.most_variables = 2
        self.classes: dict[Path, type] = {}  # As guards have fixed them.
        self.facts: dict[Path, np.ndarray] = {}  # Of tensors.
        blocks: dict[Path | Guard, list[Guard]] = {}
        for guard in guards.all():
            blocks.setdefault(self.deciding_dict(guard) or guard, []).append(guard)
            if guard.path.step is Step.TYPE and guard.predicate is Predicate.IS:
                self.classes[guard.path.bases[0]] = guard.expected.key
        alone = [key for key in blocks if isinstance(key, Guard)]
        self.uses = count_uses(alone, guards.result, *(key for key in blocks if isinstance(key, Path)))
        self.ranks = {guard.path: len(guard.expected.key) for guard in alone if guard.predicate is Predicate.SHAPE}
        for key, block in blocks.items():
            self.require(key) if isinstance(key, Guard) else self.block(key, block)
        self.operand(guards.result)

    def has_version(self, path: Path) -> bool:
        cls = type(path.key) if path.step is Step.CONSTANT else self.classes.get(path, object)
        return HAS_VERSIONS and (path.step is Step.NAMESPACE or issubclass(cls, dict))

    def deciding_dict(self, guard: Guard) -> Path | None:
        """The dict whose contents alone decide the guard."""
        path, predicate, expected = guard.path, guard.predicate, guard.expected
        if expected.step is not Step.CONSTANT or not path.bases:
            return None
        base = path.bases[0]
        # Not an OrderedDict, whose order can change while its version stays.
        if path.step is Step.APPLY and path.key is tuple and self.classes.get(base) is dict:
            return base if self.has_version(base) else None
        if path.step is Step.TYPE and predicate is Predicate.IS and not expected.key.__flags__ & _HEAP_TYPE:
            path = base
        elif not (
            predicate is Predicate.IS or isinstance(expected.key, (int, float, str)) and predicate < Predicate.IN
        ):
            return None
        while path.step in (Step.ITEM, Step.APPLY) and self.classes.get(path.bases[0]) is tuple:
            path = path.bases[0]
        return path.bases[0] if path.step is Step.ENTRY and self.has_version(path.bases[0]) else None

    def block(self, source: Path, guards: Sequence[Guard]) -> None:
        """The variables that a block makes end with it."""
        operand = self.operand(source)
        start, variables, uses = len(self.instructions), len(self.variables), self.uses
        self.uses = count_uses(guards)
        for guard in guards:
            self.require(guard)
        self.instructions.insert(start, (operand, 0, 0, 0, len(self.instructions) - start, _OPERAND, _BLOCK))
        self.uses = uses
        while len(self.variables) > variables:
            self.variables.popitem()

    def constant(self, value: Any) -> int:
        self.held.append(value)
        return id(value)

    def array(self, values: Any, dtype: Any = np.int64) -> int:
        self.held.append(np.asarray(values, dtype))
        return self.held[-1].ctypes.data

    def emit(self, path: Path, use: int, other: int = 0) -> None:
        """Fetch the value of a path, and use it."""
        step: int = path.step
        if step == Step.CONSTANT or path in self.variables or (use != _KEEP and self.uses[path] > 1):
            self.instructions.append((self.operand(path), 0, other, 0, 0, _OPERAND, use))
            return
        bases = [self.operand(base) for base in path.bases]
        if step == Step.TUPLE:
            self.instructions.append((0, self.array(bases), other, 0, len(bases), step, use))
            return
        if step == Step.ENTRY and use in (_KEEP, Predicate.EMPTY) and self.has_version(path.bases[0]):
            step = _VERSIONED_ENTRY
        self.instructions.append((bases[0], self.constant(path.key), other, 0, 0, step, use))

    def operand(self, path: Path) -> int:
        if path.step is Step.CONSTANT:
            return self.constant(path.key)
        if path not in self.variables:
            self.emit(path, _KEEP)
            self.variables[path] = 2 * len(self.variables) + 1
            self.most_variables = max(self.most_variables, len(self.variables))
        return self.variables[path]

    def require(self, guard: Guard) -> None:
        path, predicate, wanted = guard.path, guard.predicate, guard.expected.key
        if predicate is Predicate.DEVICE and wanted.type == "cpu":
            self.tensor_facts(path)[0] = _DLPACK_CPU
        elif predicate is Predicate.DTYPE and wanted in _DLPACK_DTYPES:
            self.tensor_facts(path)[1] = _DLPACK_DTYPES[wanted]
        elif predicate is Predicate.SHAPE:
            for axis, size in enumerate(wanted):
                if size is not None:
                    self.tensor_facts(path)[3 + axis] = size
            self.tensor_facts(path)
        elif predicate in (Predicate.DEVICE, Predicate.DTYPE):
            self.emit(path.attribute(predicate.name.lower()), Predicate.EQUALS, self.constant(wanted))
        else:
            self.emit(path, predicate, 0 if predicate is Predicate.EMPTY else self.operand(guard.expected))

    def tensor_facts(self, path: Path) -> np.ndarray:
        """What DLPack must say of a tensor: its device, dtype, rank and sizes, with -1 for any."""
        if path not in self.facts:
            rank = self.ranks[path]
            self.facts[path] = np.array([-1, -1, rank, *[-1] * rank], np.int64)
            self.emit(path, _TENSOR, self.array(self.facts[path]))
        return self.facts[path]


def checker(guards: Guards, in_python: Checker, library: ctypes.CDLL) -> Checker:
    """`library` is the compiled guards.c."""
    table = _Table(guards)
    instructions = table.array(table.instructions, _INSTRUCTION)
    head = [instructions, len(table.instructions), table.most_variables, _VERSION_AT]
    head += map(id, (MISSING, matching.same, collections.OrderedDict))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("ab_guards_function", library))
    return make((table.array(head), in_python, table.held))
