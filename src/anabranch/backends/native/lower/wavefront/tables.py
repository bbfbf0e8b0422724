"""The tensors that a loop fills, and what its iterations read and write of them."""

from __future__ import annotations

from dataclasses import dataclass, field

from anabranch.backends.native.loops import Expr, Size, expressions
from anabranch.backends.native.lower.tensors import Index, Lazy, Reader, Stored, Tensor
from anabranch.backends.native.lower.wavefront.iterations import Iterations
from anabranch.ir import Value


@dataclass(frozen=True)
class Write:
    """Of one element in each iteration."""

    place: Index
    value: Tensor


@dataclass(eq=False)
class Table:
    initial: Value
    iterations: Iterations
    reads: dict[Tensor, Index] = field(default_factory=dict)
    edge: Write | None = None  # By the outer of two loops, before the inner one.
    cell: Write = field(init=False)  # By the innermost loop.
    memory: Stored = field(init=False)  # Where the lazy tensors will find it.

    def address(self, place: Index, iteration: Index) -> Size:
        return self.memory.address(tuple(self.iterations.at(each, iteration) for each in place))

    def load(self, place: Index) -> Lazy:
        """What memory holds when an iteration begins. No reader sees a `Stored` tensor in this, so none copies it."""

        def element(read: Reader, at: Index) -> Expr:
            return expressions.load(self.memory.buffer, self.address(place, at))

        made = Lazy(self.initial.dtype, self.iterations.counts, element, own_cost=1)
        self.reads[made] = place
        return made


@dataclass(frozen=True)
class View:
    """A table at some point of an iteration, with a place for each axis that has been selected."""

    table: Table
    selected: tuple[Size | None, ...]
    is_current: bool = False  # It belongs to an innermost iteration, and is not from before or after a whole row.
    written: Write | None = None  # By this iteration so far.

    def element(self, place: Index) -> Tensor:
        return self.written.value if self.written and self.written.place == place else self.table.load(place)
