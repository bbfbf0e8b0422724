"""The cost model of kernels, and with it the choice of how to run their loops. A unit of work is one instruction."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from anabranch.backends.native.loops import affine, expressions
from anabranch.backends.native.loops.affine import Size, coefficient
from anabranch.backends.native.loops.expressions import FAST, SLOW, Axes, Expr, Role, Var
from anabranch.backends.native.loops.kernels import Output, roots
from anabranch.backends.native.loops.statements import Store
from anabranch.backends.native.target import Target
from anabranch.ir import DType

_GATHER, _TRANSPOSE, _REPEATS, _LIBRARY_CALL = 30, 80, 4, 40
_COLUMNS = range(3, 65)  # Rows this long may be transposed, a vector's worth at a time, so that each lies in one lane.
_CLOSE = (-1, 2, 3, 4)  # Floats this far apart are picked out of whole vectors.
_PIECES = 32
_JAMMED_NODES = 128  # In all iterations together.


class Plan:
    """Which loops are joined into one, and which run on vectors.

    An expression is computed in the outermost loop that binds its axes. A reduction that depends on the kernel's
    vector axis keeps one result in each lane; any other may take one of its own axes as its vector axis. One inside
    another depends on all the loops around it.
    """

    def __init__(self, axes: Axes, outputs: Sequence[Output], target: Target) -> None:
        self.outputs, self.target, self.lanes = outputs, target, target.lanes
        self.nodes = expressions.walk(roots(outputs))
        self.stores = [out for out in outputs if isinstance(out, Store)]
        self.addresses = [node.address for node in self.nodes if node.address != 0] + [s.address for s in self.stores]
        self.joined: set[Var] = set()  # Axes that stay 0, because the next one runs over their range too.
        self._joins: list[tuple[Var, Var, Size]] = []
        self.axes = self._join(axes)
        self.inner = {node: self._join(node.detail[1]) for node in self.nodes if node.kind == "reduce"}
        self.extents = {axis: size for loops in (self.axes, *reversed(self.inner.values())) for axis, size in loops}
        self.is_scattered = any(store.is_scattered for store in self.stores)
        first = {axis for axis, _ in axes[: [*dict(axes)].index(self.axes[0][0]) + 1]} if axes else set()
        self.may_split = bool(axes) and all(first <= store.apart for store in self.stores if store.is_scattered)
        self._bodies: dict[Expr, list[Expr]] = {}
        self._own_axes: dict[Expr, Var | None] = {}
        for node in self.inner:  # Inner ones first.
            self._bodies[node] = [part for part in expressions.walk(node.operands) if self._own(part, node)]
            self._own_axes[node] = self._best_own_axis(node)
        inside = {node for body in self._bodies.values() for node in body}
        self._outside = [node for node in self.nodes if node not in inside]
        self._estimates = {axis: affine.guess(self._work(axis, True)) for axis in (None, *self._candidates())}
        self.vector = min(self._estimates, key=self._estimates.__getitem__)

    def _own(self, node: Expr, reduction: Expr) -> bool:
        """Whether it is computed in the loops of this reduction, and in none further in."""
        axes = {axis for axis, _ in reduction.detail[1]}
        return not axes.isdisjoint(node.free) and node.free <= axes | reduction.free

    def _join(self, axes: Axes) -> Axes:
        kept = list(axes[:1])
        for axis, size in axes[1:]:
            outer, outer_size = kept[-1]
            if all(coefficient(address, outer) == coefficient(address, axis) * size for address in self.addresses):
                self.joined.add(outer)
                self._joins.append((outer, axis, size))
                size = kept.pop()[1] * size
            kept.append((axis, size))
        return tuple(kept)

    def unjoined(self, address: Size) -> Size:
        """An address over the joined loops, as one over the loops that were given."""
        for outer, inner, size in reversed(dict.fromkeys(self._joins)):
            address = address + outer.size * size * coefficient(address, inner)
        return address

    def _candidates(self) -> list[Var]:
        axes = [axis for axis, _ in reversed(self.axes)]
        for store in self.stores:
            hidden = frozenset().union(*(place.free for place in expressions.indirect(store.address)))
            if store.is_scattered:
                axes = [axis for axis in axes[:1] if axis not in hidden and coefficient(store.address, axis) == 1]
        return axes

    def _best_own_axis(self, reduction: Expr) -> Var | None:
        axes = [axis for axis, _ in reversed(self.inner[reduction])]
        return min([None, *axes], key=lambda axis: affine.guess(self._reduction_work(reduction, axis, True)))

    def own_axis(self, reduction: Expr) -> Var | None:
        return self._own_axes[reduction]

    def columns(self, address: Size, dtype: DType, vector: Var | None) -> tuple[Var, int] | None:
        """The axis and extent of the innermost loop of an address, if it runs along a short row in each lane."""
        step = coefficient(address, vector)
        if dtype is not DType.float32 or step in (0, 1, *_CLOSE) or is_flag(step) or expressions.indirect(address):
            return None
        axis = next((axis for axis in reversed(self.extents) if axis in affine.atoms(address)), None)
        if axis is None:
            return None
        fits = vector in dict(self.axes) and axis != vector and coefficient(address, axis) == 1
        extent = self.extents[axis]
        return (axis, extent) if fits and isinstance(extent, int) and extent in _COLUMNS else None

    def _access(self, address: Size, dtype: DType, vector: Var | None) -> int:
        if vector is None or all(vector not in atom.free for atom in affine.atoms(address)):
            return 1
        if columns := self.columns(address, dtype, vector):
            return 2 + _TRANSPOSE * -(-columns[1] // self.lanes) // columns[1]
        step = coefficient(address, vector)
        gathers = any(vector in place.free for place in expressions.indirect(address))
        if not gathers and is_close(step, dtype):
            return 3 * abs(affine.guess(step))
        return 2 if not gathers and (step == 1 or is_flag(step)) else _GATHER

    def _weight(self, node: Expr, vector: Var | None) -> int:
        in_lanes = vector in node.free
        if node.kind == "load":
            return self._access(node.address, node.dtype, vector)
        if node.kind in FAST or node.kind == "index":
            return 2 if in_lanes and node.dtype.itemsize == 8 else 1
        if not in_lanes:
            return _LIBRARY_CALL if node.dtype.is_float and node.kind not in ("div", "sqrt", "rsqrt") else 10
        return 10 if node.kind in SLOW else _LIBRARY_CALL if node.dtype is DType.float32 else 20 * self.lanes

    def _runs(self, axes: frozenset[Var], vector: Var | None, guessed: bool) -> Size:
        """How often something runs, times the lanes of a vector."""
        count: Size = 1 if vector in axes else self.lanes
        for axis in axes - self.joined:
            size = affine.guess(self.extents[axis]) if guessed else self.extents[axis]
            count = count * (-(-size // self.lanes) * self.lanes if axis == vector and isinstance(size, int) else size)
        return count

    def _node_work(self, node: Expr, loops: frozenset[Var], vector: Var | None, guessed: bool) -> Size:
        if node.kind in ("const", "var", "position"):
            return 0
        if self._is_worth_copying(node, loops, vector):
            return self._runs(node.free, vector, guessed) * _GATHER + self._runs(loops, vector, guessed) * 2
        if node.kind == "reduce":
            return self._reduction_work(node, self._axis_of(node, vector), guessed)
        if node.kind == "load" and self.columns(node.address, node.dtype, vector):
            transposing = self._runs(node.free, vector, guessed) * (self._weight(node, vector) - 1)
            return transposing + self._runs(loops, vector, guessed) * 2
        return self._runs(loops, vector, guessed) * self._weight(node, vector)

    def _is_worth_copying(self, node: Expr, loops: frozenset[Var], vector: Var | None) -> bool:
        """Whether a load gathers the same lanes so often that a copy which has them side by side pays."""
        if node.kind != "load" or node.free == loops or node.children():
            return False
        if self._access(node.address, node.dtype, vector) < _GATHER:
            return False
        repeats = affine.product(affine.guess(self.extents[axis]) for axis in loops - node.free - self.joined)
        is_certain = all(affine.expected(self.extents[axis]) for axis in node.free - self.joined)
        return is_certain and affine.guess(repeats) >= _REPEATS and node.detail not in {s.buffer for s in self.stores}

    def _loops_around(self, node: Expr) -> frozenset[Var]:
        axes = [axis for axis, _ in self.axes]
        return frozenset(axes[: max((at + 1 for at, axis in enumerate(axes) if axis in node.free), default=0)])

    def _reduction_work(self, reduction: Expr, vector: Var | None, guessed: bool) -> Size:
        own = frozenset(axis for axis, _ in self.inner[reduction])
        work = self._runs(reduction.free | own, vector, guessed) * 3
        for node in self._bodies[reduction]:
            work = work + self._node_work(node, node.free | reduction.free, vector, guessed)
        across = 40 if expressions.position(reduction) in self.nodes else 16
        return work + (self._runs(reduction.free, None, guessed) * across if vector in own else 0)

    def _work(self, vector: Var | None, guessed: bool) -> Size:
        everywhere = self._runs(frozenset(axis for axis, _ in self.axes), vector, guessed)
        stores = sum(self._access(store.address, store.value.dtype, vector) for store in self.stores)
        work = everywhere * (stores + 3 * (len(self.outputs) - len(self.stores)))
        for node in self._outside:
            work += self._node_work(node, self._loops_around(node), vector if vector in node.free else None, guessed)
        return work

    def _axis_of(self, reduction: Expr, vector: Var | None) -> Var | None:
        return vector if vector in reduction.free else self._own_axes[reduction]

    def copies(self) -> dict[Expr, Axes]:
        """The loads that should read a copy, with the axes of that copy."""
        places = [(node, self._loops_around(node), self.vector) for node in self._outside]
        for outer, _, around in places:  # It grows meanwhile.
            for node in self._bodies.get(outer, ()):
                places.append((node, node.free | outer.free, self._axis_of(outer, around)))
        return {
            node: tuple((axis, self.extents[axis]) for axis in self.extents if axis in node.free and axis != vector)
            + ((vector, self.extents[vector]),)
            for node, loops, vector in places
            if vector and self._is_worth_copying(node, loops, vector)
        }

    def jammed(self, splits: bool, lanes: int) -> tuple[Var | None, int]:
        """The loop whose iterations should run side by side, for the sake of the reductions in them, and how many."""
        most = 0 if self.is_scattered else min(4, _JAMMED_NODES // len(self.nodes))
        for axis, extent in reversed(self.axes):
            if (expected := affine.expected(extent)) and any(axis in reduction.free for reduction in self.inner):
                iterations = -(-expected // lanes) if axis == self.vector else expected
                # Threads share the first axis, and want an even number of pieces where there are few.
                pieces = 2 if splits and axis == self.axes[0][0] else 1
                for count in range(most, 1, -1):
                    if (isinstance(extent, int) and iterations % (count * pieces) == 0) or iterations > 8 * count:
                        return axis, count
        return None, 1

    def shared_loops(self, jammed: Var | None) -> int:
        """How many outer loops threads share as one. A small batch alone would leave them idle.

        What is computed between those loops is repeated for each piece, so it may be no reduction or store.
        """
        count, pieces = 1, max(affine.expected(self.axes[0][1]), 1)
        if self.is_scattered or self.cost() < 4 * self.target.thread_hand_off:
            return count
        for (outer, _), (axis, extent) in itertools.pairwise(self.axes):
            inside = {inner for inner, _ in self.axes[count:]}
            between = [node.free for node in self._outside if node.kind == "reduce"]
            between += [expressions.axes_of(store.address) for store in self.stores]
            is_short = affine.guess(extent) < (16 * self.lanes if axis is self.vector else 1)
            if pieces >= _PIECES or outer in (self.vector, jammed) or is_short or any(map(inside.isdisjoint, between)):
                break
            count, pieces = count + 1, pieces * max(affine.expected(extent), 1)
        return count

    @functools.cached_property
    def work(self) -> tuple[Size, int]:
        """Nanoseconds of one core, as a numerator and a denominator."""
        return self._work(self.vector, False), self.lanes * self.target.instructions_per_nanosecond

    def cost(self) -> float:
        return self._estimates[self.vector] / (self.lanes * self.target.instructions_per_nanosecond)


def is_close(step: Size, dtype: DType) -> bool:
    return dtype is DType.float32 and step in _CLOSE


def is_flag(step: Size) -> bool:
    """Whether a stride is a product of the variables that are 0 for a broadcast and else 1."""
    if isinstance(step, int) or len(step.terms) != 1:
        return False
    factors, scale = step.terms[0]
    return scale == 1 and all(isinstance(x, Var) and x.role is Role.FLAG for x in factors)
