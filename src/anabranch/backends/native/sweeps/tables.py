"""The tensors that a loop fills, and what its trips read and write of them."""

from __future__ import annotations

from dataclasses import dataclass, field

from anabranch.backends.native.expressions import Expr
from anabranch.backends.native.poly import Size
from anabranch.backends.native.sweeps.trips import Trips
from anabranch.backends.native.tensors import Index, Lazy, Reader, Stored, Tensor
from anabranch.ir import Value


@dataclass(frozen=True)
class Write:
    """Of one element in each trip."""

    place: Index
    value: Tensor


@dataclass(eq=False)
class Table:
    initial: Value
    trips: Trips
    reads: dict[Tensor, Index] = field(default_factory=dict)
    edge: Write | None = None  # By the outer of two loops, before the inner one.
    cell: Write = field(init=False)  # By the innermost loop.
    memory: Stored = field(init=False)  # Where the recipes will find it.

    def address(self, place: Index, trip: Index) -> Size:
        return self.memory.address(tuple(self.trips.at(each, trip) for each in place))

    def load(self, place: Index) -> Lazy:
        """What memory holds when a trip begins. No reader sees a `Stored` tensor in this, so none copies it."""

        def element(read: Reader, at: Index) -> Expr:
            return Expr("load", self.memory.dtype, detail=self.memory.buffer.data, address=self.address(place, at))

        made = Lazy(self.initial.dtype, self.trips.counts, element, own_cost=1)
        self.reads[made] = place
        return made


@dataclass(frozen=True)
class View:
    """A table at some point of a trip, with a place for each axis that has been selected."""

    table: Table
    selected: tuple[Size | None, ...]
    is_current: bool = False  # It belongs to an innermost trip, and is not from before or after a whole row.
    written: Write | None = None  # By this trip so far.

    def element(self, place: Index) -> Tensor:
        return self.written.value if self.written and self.written.place == place else self.table.load(place)
