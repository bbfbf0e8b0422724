"""The statements of control code. Each declares its operands, from which follows what it reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from anabranch.backends.native.loops.affine import Size
from anabranch.backends.native.loops.buffers import Buffer
from anabranch.backends.native.loops.expressions import Expr, Var
from anabranch.backends.native.loops.operands import (
    Access,
    Borrow,
    Operand,
    Out,
    Own,
    Place,
    Pointer,
    Slot,
    Symbol,
    Take,
    as_place,
)
from anabranch.backends.native.loops.routines import Failure, Routine
from anabranch.ir import Location
from anabranch.schedule.cost import ASSUMED_ITERATIONS
from anabranch.schedule.dependencies import Schedule


@dataclass(eq=False, kw_only=True)
class Statement:
    """A pass may rearrange the blocks of a statement. To change an operand, it makes a new statement."""

    name: str = ""  # Of the operation that it comes from, for profiles and schedules.
    locations: tuple[Location, ...] = ()
    allocates: Sequence[Buffer] = ()  # Before anything else that it does.
    after: frozenset[Statement] = frozenset()  # Earlier checks, without which it would not be safe.
    cost: float = 1.0  # Nanoseconds of one core.
    is_threaded: bool = False  # It spreads its own work over the thread pool.
    is_timed: bool = False  # It shows in profiles.
    has_effect: bool = False
    is_pinned: bool = False  # It is never a task by itself, and with an effect it is not even inside one.
    moves: frozenset[Buffer] = frozenset()  # From liveness: the buffers that it takes for the last time.
    live: frozenset[Buffer] = frozenset()  # From liveness, if it fills a slot: all buffers in use meanwhile.

    def operands(self) -> Iterable[Operand]:
        return ()

    def changed(self) -> Iterable[Buffer]:
        """The buffers that it writes although an earlier statement made them."""
        return ()

    def handovers(self) -> list[tuple[Buffer, Buffer]]:
        """Where it takes a count from one buffer for the slot of another: from, to."""
        return [(x.source, x.buffer) for x in self.operands() if isinstance(x, Own) and x.source]

    @property
    def origin(self) -> dict[str, Any]:
        """What a statement that takes its place inherits."""
        return {"name": self.name, "locations": self.locations, "after": self.after}

    @functools.cached_property
    def access(self) -> Access:
        return Access(self.operands(), self.changed(), self.allocates)

    @property
    def blocks(self) -> list[Block]:
        return []

    @property
    def may_fail(self) -> bool:
        """Apart from the statements inside it."""
        return bool(self.allocates)


Block = list[Statement]


def cost(statement: Statement, counts: Callable[[Statement], bool] = lambda statement: True) -> float:
    """The expected nanoseconds, with the dearer side of each branch."""
    if not statement.blocks:
        return statement.cost * counts(statement)
    dearest = max(sum(cost(each, counts) for each in block) for block in statement.blocks)
    return dearest * (statement.expected_iterations if isinstance(statement, While) else 1)


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)


def all_blocks(block: Block) -> list[Block]:
    return [block, *(inner for statement in walk(block) for inner in statement.blocks)]


def written_in(block: Iterable[Statement]) -> set[Symbol]:
    return {symbol for statement in walk(block) for symbol in statement.access.writes}


@dataclass(eq=False)
class Let(Statement):
    variable: Var
    value: Expr
    lanes: Expr | None = None  # For vectors: how many lanes are in use. No memory is touched for the others.

    def operands(self) -> Iterable[Operand]:
        return Out(self.variable), self.value, self.lanes


@dataclass(eq=False)
class Assign(Statement):
    """All values are read before any place is set."""

    pairs: Sequence[tuple[Place, Operand]]

    def operands(self) -> Iterable[Operand]:
        return [part for place, value in self.pairs for part in (as_place(place), value)]

    def handovers(self) -> list[tuple[Buffer, Buffer]]:
        return [(x.buffer, to.buffer) for to, x in self.pairs if isinstance(to, Own) and isinstance(x, Take)]


@dataclass(eq=False)
class Store(Statement):
    buffer: Buffer
    address: Size
    value: Expr
    combine: str = "set"  # In a kernel: the operation that merges the value with what is there.
    is_scattered: bool = False  # In a kernel: addresses may repeat, so the order of the loops matters.
    stride: Size = 0  # For vectors: from one lane to the next.
    lanes: Expr | None = None
    apart: frozenset[Var] = frozenset()  # Of a scattered one: the axes along which no address repeats.

    def operands(self) -> Iterable[Operand]:
        return Pointer(self.buffer, self.address), self.value, self.stride, self.lanes

    def changed(self) -> Iterable[Buffer]:
        return [self.buffer]


class Alloc(Statement):
    """It only allocates."""


@dataclass(eq=False)
class Release(Statement):
    buffer: Buffer

    def changed(self) -> Iterable[Buffer]:
        return [self.buffer]


@dataclass(eq=False)
class Barrier(Statement):
    """It does nothing, but stands for the checks that it comes after, and keeps apart the kernels on its buffers."""

    buffers: Sequence[Buffer] = ()
    MOST_CHECKS = 8  # A statement that would come after more comes after a barrier instead.

    def changed(self) -> Iterable[Buffer]:
        return self.buffers


@dataclass(eq=False)
class Assume(Statement):
    """The condition is known to hold from here on."""

    condition: Expr

    def operands(self) -> Iterable[Operand]:
        return [self.condition]


@dataclass(eq=False)
class Call(Statement):
    routine: Routine
    arguments: Sequence[Operand] = ()
    result: Place = None
    unless: Expr | None = None  # If this holds, nothing is called.
    cache: int | None = None  # The first run's result is kept under this number, and serves all later runs.
    is_tunable: bool = False  # Whether code for known sizes would do this work in another way.

    def operands(self) -> Iterable[Operand]:
        return *self.arguments, as_place(self.result), self.unless

    @property
    def may_fail(self) -> bool:
        return bool(self.allocates) or self.routine.failure is not Failure.NEVER


@dataclass(eq=False)
class Check(Statement):
    """Unless the condition holds, fail with the error that a routine describes."""

    condition: Expr
    error: Routine
    arguments: Sequence[Operand] = ()

    def operands(self) -> Iterable[Operand]:
        return self.condition, *self.arguments

    @property
    def may_fail(self) -> bool:
        return True


@dataclass(eq=False)
class Enter(Statement):
    """Take over the words that the function was given."""

    places: Sequence[Place]

    def operands(self) -> Iterable[Operand]:
        return map(as_place, self.places)


@dataclass(eq=False)
class Return(Statement):
    values: Sequence[Operand]

    def operands(self) -> Iterable[Operand]:
        return self.values


@dataclass(eq=False)
class Commit(Statement):
    """Give the host a result early, so that it has it even if the run fails. Without values, take that back."""

    result: int
    first_word: int
    has_block: bool
    values: Sequence[Operand] = ()

    def operands(self) -> Iterable[Operand]:
        return self.values


@dataclass(eq=False)
class GetItem(Statement):
    """Copy the words of an item of a list. If the first is a block, it gets a count of its own."""

    items: Buffer
    position: Size
    places: Sequence[Place]

    def operands(self) -> Iterable[Operand]:
        return Borrow(self.items), self.position, *map(as_place, self.places)


@dataclass(eq=False)
class PutItem(Statement):
    """Fill the item of a list for which a routine makes room."""

    routine: Routine
    items: Buffer
    position: Size
    values: Sequence[Operand]

    def operands(self) -> Iterable[Operand]:
        return Slot(self.items), self.position, *self.values

    @property
    def may_fail(self) -> bool:
        return True


@dataclass(eq=False)
class If(Statement):
    condition: Expr
    then: Block
    otherwise: Block = field(default_factory=list)
    is_rare: bool = False

    def operands(self) -> Iterable[Operand]:
        return [self.condition]

    @property
    def blocks(self) -> list[Block]:
        return [self.then, self.otherwise]


@dataclass(frozen=True)
class Induction:
    """An int that grows by `step` in each iteration. Inside the body it is less than each of `limits`."""

    variable: Var
    start: Size
    step: int
    limits: Sequence[Size]


@dataclass(eq=False)
class While(Statement):
    """The body ends by assigning the condition and all else that is carried to the next iteration."""

    condition: Var
    body: Block
    carried: Sequence[Buffer] = ()
    inductions: Sequence[Induction] = ()
    expected_iterations: int = ASSUMED_ITERATIONS

    def operands(self) -> Iterable[Operand]:
        return [self.condition]

    @property
    def blocks(self) -> list[Block]:
        return [self.body]

    @property
    def most_iterations(self) -> int | None:
        spans = ((limit - each.start, each.step) for each in self.inductions for limit in each.limits)
        return min((max(0, -(-span // step)) for span, step in spans if isinstance(span, int)), default=None)


@dataclass(eq=False)
class Try(Statement):
    """Set the outcome to 0, or to the class of the error with which the body failed."""

    outcome: Var
    body: Block

    def operands(self) -> Iterable[Operand]:
        return [Out(self.outcome)]

    @property
    def blocks(self) -> list[Block]:
        return [self.body]


@dataclass(eq=False)
class Task:
    name: str
    body: Block
    inputs: Sequence[Symbol]  # The variables and data pointers that it needs from outside,
    outputs: Sequence[Symbol]  # and those that later code needs from it.


@dataclass(eq=False)
class Parallel(Statement):
    """Tasks that run in any order that the schedule allows. Inputs and outputs are as for a task."""

    tasks: Sequence[Task]
    schedule: Schedule
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]

    @property
    def blocks(self) -> list[Block]:
        return [task.body for task in self.tasks]
