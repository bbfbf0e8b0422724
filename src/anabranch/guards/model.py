"""Paths, predicates and sets of guards."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

# Takes `args` and `kwargs`. Gives the first guard that fails, or else the value of `Guards.result`, which is a tuple.
Checker = Callable[[Any, Any], Any]


class Step(enum.IntEnum):
    """How a path's value comes from its base `x` and its `key`. The numbers are those of guards.c."""

    CONSTANT = 0  # key
    ENTRY = 1  # dict.get(x, key, MISSING)
    NAMESPACE = 2  # x.__dict__, where the class leaves that to CPython
    ATTRIBUTE = 3  # x.key, for a name of ours
    CELL = 4  # x.cell_contents, or MISSING
    ITEM = 5  # x[key]
    TYPE = 6  # type(x)
    APPLY = 7  # key(x)
    CALL = 8  # x()
    TUPLE = 9  # The values of several bases.
    ARGUMENTS = 10  # `args` or `kwargs`


class Predicate(enum.IntEnum):
    """What a guard asks of a value `x`. The numbers are those of guards.c, which tests the last three together."""

    IS = 0
    IS_NOT = 1
    EQUALS = 2
    SAME = 3  # `matching.same`, which tells 0.0 from -0.0 and takes NaN for NaN.
    IN = 4
    EMPTY = 5  # not x
    DEVICE = 6
    DTYPE = 7
    SHAPE = 8  # None stands for any size.


@dataclass(eq=False, slots=True)
class Path:
    """A way to reach a value at each call. The same step from the same path gives the same `Path` object."""

    step: Step
    bases: tuple[Path, ...] = ()
    key: Any = None
    _next: dict[Hashable, Path] = field(default_factory=dict, repr=False)

    def _then(self, step: Step, key: Any = None) -> Path:
        name = step, key if type(key) is str else id(key)
        if name not in self._next:
            self._next[name] = Path(step, (self,), key)
        return self._next[name]

    def entry(self, key: Any) -> Path:
        return self._then(Step.ENTRY, key)

    def namespace(self) -> Path:
        return self._then(Step.NAMESPACE)

    def attribute(self, name: str) -> Path:
        return self._then(Step.ATTRIBUTE, name)

    def cell(self) -> Path:
        return self._then(Step.CELL, "cell_contents")

    def item(self, key: Any) -> Path:
        return self._then(Step.ITEM, key)

    def type(self) -> Path:
        return self._then(Step.TYPE)

    def apply(self, function: Callable[[Any], Any]) -> Path:
        return self._then(Step.APPLY, function)

    def call(self) -> Path:
        return self._then(Step.CALL)

    @staticmethod
    def tuple_of(paths: Sequence[Path]) -> Path:
        return Path(Step.TUPLE, tuple(paths))


@dataclass(frozen=True, slots=True)
class Guard:
    path: Path
    predicate: Predicate
    expected: Path
    label: str  # How the user would write the path.
    problem: str  # What a failure means.
    at_entry: bool = False  # It holds when the call begins, and the run itself may change the answer.

    def __str__(self) -> str:
        return f"`{self.label}` {self.problem}"


class Guards:
    """Guards in the order in which they are checked, so each may rely on those before it."""

    def __init__(self) -> None:
        self.args, self.kwargs = Path(Step.ARGUMENTS), Path(Step.ARGUMENTS)
        self.result = Path.tuple_of(())  # What a call that passes needs from outside.
        self._guards: dict[Hashable, Guard] = {}
        self._constants: dict[int, Path] = {}

    def constant(self, value: Any) -> Path:
        if id(value) not in self._constants:
            self._constants[id(value)] = Path(Step.CONSTANT, key=value)
        return self._constants[id(value)]

    def add(
        self,
        path: Path,
        predicate: Predicate,
        expected: Any,
        label: str,
        problem: str = "changed",
        at_entry: bool = False,
    ) -> None:
        """`expected` is a path or a constant."""
        other = expected if type(expected) is Path else self.constant(expected)
        if (path, predicate, other) not in self._guards and not (predicate is Predicate.IS and path is other):
            self._guards[path, predicate, other] = Guard(path, predicate, other, label, problem, at_entry)

    def all(self) -> list[Guard]:
        return list(self._guards.values())


def count_uses(guards: Sequence[Guard], *results: Path) -> collections.Counter[Path]:
    """How often each path is read, when the value of each is kept."""
    uses: collections.Counter[Path] = collections.Counter()
    pending = [*results, *(path for guard in guards for path in (guard.path, guard.expected))]
    while pending:
        path = pending.pop()
        uses[path] += 1
        if uses[path] == 1:
            pending += path.bases
    return uses
