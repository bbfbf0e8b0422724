"""Kernels, in their two forms.

A `Kernel` says what is computed for each index, and leaves the loops open. Once those are chosen it becomes the
`Launch` of a `Procedure`, whose body has explicit loops. Neither can fail, since all checks come before.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anabranch.backends.native.loops import expressions
from anabranch.backends.native.loops.affine import Size
from anabranch.backends.native.loops.buffers import Buffer
from anabranch.backends.native.loops.expressions import Axes, Expr, Role, Var
from anabranch.backends.native.loops.operands import Operand, Out, Pointer, Symbol
from anabranch.backends.native.loops.statements import Block, Statement, Store


@dataclass(eq=False)
class Fold(Statement):
    """Combine a value into a total. In a kernel without axes `fn` may be "set", and in a procedure "add_square".

    A search also keeps in `place` the value that `at` had when the total last changed.
    """

    total: Var
    fn: str
    value: Expr
    place: Var | None = None
    at: Size = 0
    lanes: Expr | None = None

    def operands(self) -> Iterable[Operand]:
        return Out(self.total), self.value, self.place and Out(self.place), self.at, self.lanes


Output = Store | Fold


def roots(outputs: Sequence[Output]) -> list[Expr]:
    places = [place for out in outputs if isinstance(out, Store) for place in expressions.indirect(out.address)]
    return [*places, *(out.value for out in outputs)]


@dataclass(eq=False)
class Kernel(Statement):
    axes: Axes
    outputs: Sequence[Output]
    is_short: bool = False  # It is too short for threads, though only the run knows its sizes.

    def operands(self) -> Iterable[Operand]:
        return [*(size for _, size in self.axes), *(part for out in self.outputs for part in out.operands())]

    def changed(self) -> Iterable[Buffer]:
        return [out.buffer for out in self.outputs if isinstance(out, Store)]


class LoopPlan(NamedTuple):
    """What the passes over procedures should do with a loop."""

    extent: Size = 0  # Of all threads' pieces together.
    vectorise: bool = False
    peel: bool = False  # The last, partial vector gets a body of its own.
    jam: int = 1  # Iterations to run side by side,
    narrow_jam: int = 1  # and how many where vectors are narrower than the target's.
    unroll: int = 1


@dataclass(eq=False)
class For(Statement):
    """It runs while `counter + reach < stop`. Without a start, it goes on where the last loop on its counter ended."""

    counter: Var
    start: Size | None
    stop: Size
    body: Block
    plan: LoopPlan = LoopPlan()
    step: Size = 1
    reach: Size = 0

    def operands(self) -> Iterable[Operand]:
        return Out(self.counter), self.start, self.stop

    @property
    def blocks(self) -> list[Block]:
        return [self.body]


class Accumulator(NamedTuple):
    fn: str
    total: Var
    place: Var | None = None


@dataclass(eq=False)
class Reduce(Statement):
    """Start each accumulator at its identity, and run the loops that fold into it.

    A speculative search first runs as if there were no NaN, and again with care if there was one.
    """

    accumulators: Sequence[Accumulator]
    body: Block
    is_speculative: bool = False

    def operands(self) -> Iterable[Operand]:
        return [Out(variable) for _, *variables in self.accumulators for variable in variables if variable]

    @property
    def blocks(self) -> list[Block]:
        return [self.body]


@dataclass(eq=False)
class CopyRow(Statement):
    """Copy `length` neighbouring elements into a local row, or back. On vectors this transposes: a row in each lane."""

    row: Var
    length: int
    buffer: Buffer
    address: Size
    is_store: bool
    stride: Size = 0
    lanes: Expr | None = None

    def operands(self) -> Iterable[Operand]:
        return self.row if self.is_store else Out(self.row), Pointer(self.buffer, self.address), self.stride, self.lanes

    def changed(self) -> Iterable[Buffer]:
        return [self.buffer] if self.is_store else []


@dataclass(eq=False)
class SetElement(Statement):
    row: Var
    index: Size
    value: Expr

    def operands(self) -> Iterable[Operand]:
        return Out(self.row), self.index, self.value


LOW, HIGH = Var("low", role=Role.BUILT_IN), Var("high", role=Role.BUILT_IN)


class Split(NamedTuple):
    """Threads share an extent, in multiples of `grain`. Each runs the body for a piece from `LOW` to `HIGH`."""

    extent: Size
    grain: int
    nanoseconds: Expr


@dataclass(eq=False)
class Procedure:
    parameters: Sequence[Symbol]
    body: Block
    results: Sequence[tuple[str, Expr]] = ()  # Each with the reduction that it is the result of.
    extents: Sequence[Size] = ()  # If one is 0 the body does not run, since it reads what was moved out of its loops.
    split: Split | None = None
    name: str = ""


@dataclass(eq=False)
class Launch(Statement):
    procedure: Procedure
    arguments: Sequence[Operand]
    results: Sequence[Var] = ()
    written: Sequence[Buffer] = ()

    def operands(self) -> Iterable[Operand]:
        return *self.arguments, *map(Out, self.results)

    def changed(self) -> Iterable[Buffer]:
        return self.written
