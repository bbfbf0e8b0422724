"""Copies of tensors that a loop does not change, in the order that it reads them. The first iteration makes them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Buffer, Expr, affine, apply, expressions, routines
from anabranch.backends.native.lower import layout
from anabranch.backends.native.lower.tensors import Reader, Scope, Stored
from anabranch.ir import DType

if TYPE_CHECKING:
    from anabranch.backends.native.lower.builder import Builder


def is_filled(buffer: Buffer) -> Expr:
    return Expr("filled", DType.bool, detail=buffer)


class InvariantCopies:
    def __init__(self, low: Builder) -> None:
        self.low = low
        self._reserved: dict[Any, Buffer] = {}
        self.arguments: set[Any] = set()  # The variables that functions begin with.

    def is_steady(self, x: Stored) -> bool:
        """Whether a view is the same in all iterations of any loop, and its sizes are at least hinted."""
        atoms = [atom for size in (*x.shape, *x.strides, x.offset) for atom in affine.atoms(size)]
        return all(atom in self.arguments and atom.hint is not None for atom in atoms)

    def around_loop(self, buffer: Buffer) -> Scope | None:
        """The scope that holds the outermost loop which leaves a buffer as it is, if this is inside one."""
        scopes = itertools.dropwhile(lambda scope: scope is not self.low.scope_of[buffer], self.low.scopes)
        return next((outer for outer, inner in itertools.pairwise(scopes) if inner.repeats), None)

    def reserved(self, key: Any, outside: Scope, storage: DType) -> Buffer:
        """A buffer that is empty until the first statement that needs it fills it, and lasts for a whole loop."""
        if (key, outside) not in self._reserved:
            made = self._reserved[key, outside] = self.low.buffer(storage)
            outside.block.append(loops.Assign([(loops.Own(made), None)], name="reserve"))
        return self._reserved[key, outside]

    def transposed(self, x: Stored, axis: int | None = None) -> Stored | None:
        """Room for a copy that is dense along an axis, by default across short rows, if it would serve a whole loop."""
        shape = layout.without_repeats(x)
        axis, outside = layout.long_axis(shape) if axis is None else axis, self.around_loop(x.buffer)
        if axis is None or outside is None or not self.is_steady(x) or x.strides[axis] in (0, 1):
            return None
        order = sorted(range(len(shape)), key=lambda at: (at == axis, *map(affine.guess, (shape[at], x.strides[at]))))
        walk = [(shape[at], x.strides[at]) for at in order if shape[at] != 1]
        made = self.reserved((x.buffer, x.offset, *walk), outside, x.dtype)
        strides, spanned = self.low.by_columns([shape[at] for at in order], len(order) - 1)
        made.size = expressions.saturating_product([x.dtype.itemsize, *spanned])
        return Stored(x.dtype, x.shape, made, tuple(strides[order.index(at)] for at in range(len(shape))))

    def once(self, made: Buffer, fill: Callable[[], Any]) -> None:
        """Allocate a reserved buffer and fill it, unless an earlier statement has."""
        low = self.low
        if ("filled", made) not in low.known:
            with low.inside() as filling:
                low.add(loops.Call(routines.NEW, [loops.Slot(made), made.size], loops.Data(made)))
                fill()
            low.add(loops.If(apply("not", is_filled(made)), filling, is_rare=True))
            # Only the slot lasts from one iteration to the next: a task does not hand back what nothing after it reads.
            low.known["filled", made] = low.add(loops.Assign([(loops.Data(made), loops.Contents(made))]))

    def fill(self, x: Stored, to: Stored) -> Stored:
        def copy() -> None:
            self.low.add_candidate(layout.Candidate(layout.without_repeats(x), layout.storing([to], [x]), Reader()))

        self.once(to.buffer, copy)
        return to
