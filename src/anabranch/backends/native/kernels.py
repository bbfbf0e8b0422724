"""A kernel: one nest of loops with several outputs, and the choice of how to run those loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from anabranch.backends.native import expressions, poly
from anabranch.backends.native.ctext import VECTOR_DTYPES
from anabranch.backends.native.expressions import FAST, SLOW, Axes, Expr
from anabranch.backends.native.poly import Size
from anabranch.ir import DType

_GATHER, _TRANSPOSE, _REPEATS = 30, 80, 4
_COLUMNS = range(3, 65)  # Rows this long may be turned, a vector's worth at a time, so that each lies in one lane.
_CLOSE = (2, 3, 4)  # Floats this far apart are picked out of whole vectors.
_INTERLEAVED_NODES = 128  # In all trips together.
LANES = 16  # For estimates only: the C is written for any width.
UNITS_PER_NANOSECOND = 2  # A unit is about one simple instruction.


@dataclass(frozen=True)
class Store:
    """Write `value` at `address` of the data `pointer`, or combine it with what is there."""

    pointer: str
    address: Size
    value: Expr
    combine: str = "set"
    scattered: bool = False  # Addresses may repeat, so the order of the loops matters.


@dataclass(frozen=True)
class Fold:
    """Reduce `value` over all axes into a variable of control code. Without axes, `fn` is "set"."""

    variable: str
    fn: str
    value: Expr


Output = Store | Fold


def roots(outputs: Sequence[Output]) -> list[Expr]:
    places = [place for out in outputs if isinstance(out, Store) for place in expressions.indirect(out.address)]
    return [*places, *(out.value for out in outputs)]


def _step(address: Size, name: str) -> Size:
    return poly.linear(address, lambda other: other == name)[1].get(name, 0)


class Plan:
    """Which loops are joined into one, and which run on vectors.

    An expression is computed in the outermost loop that binds its variables. A reduction that depends on the kernel's
    vector axis keeps one result in each lane; any other may take one of its own axes as its vector axis. One inside
    another depends on all the loops around it.
    """

    def __init__(self, axes: Axes, outputs: Sequence[Output]) -> None:
        self.outputs = outputs
        self.nodes = expressions.walk(roots(outputs))
        self.stores = [out for out in outputs if isinstance(out, Store)]
        self.addresses = [node.address for node in self.nodes if node.address != 0] + [s.address for s in self.stores]
        self.joined: set[str] = set()  # Variables that stay 0, because the next one runs over their range too.
        self._joins: list[tuple[str, str, Size]] = []
        self.axes = self._join(axes)
        self.inner = {node: self._join(node.detail[1]) for node in self.nodes if node.kind == "reduce"}
        self.extents = {name: size for loops in (self.axes, *reversed(self.inner.values())) for name, size in loops}
        self.scattered = any(store.scattered for store in self.stores)
        self.has_vectors = all(node.dtype in VECTOR_DTYPES for node in self.nodes)
        self._bodies: dict[Expr, list[Expr]] = {}
        self._own_axes: dict[Expr, str | None] = {}
        for node in self.inner:  # Inner ones first.
            self._bodies[node] = [part for part in expressions.walk(node.operands) if self._own(part, node)]
            self._own_axes[node] = self._best_own_axis(node)
        inside = {node for body in self._bodies.values() for node in body}
        self._outside = [node for node in self.nodes if node not in inside]
        self.vector = min([None, *self._candidates()], key=lambda name: poly.guess(self._work(name, True)))

    def _own(self, node: Expr, reduction: Expr) -> bool:
        """Whether it is computed in the loops of this reduction, and in none further in."""
        names = {name for name, _ in reduction.detail[1]}
        return not names.isdisjoint(node.free) and node.free <= names | reduction.free

    def _join(self, axes: Axes) -> Axes:
        kept = list(axes[:1])
        for name, size in axes[1:]:
            outer, outer_size = kept[-1]
            if all(_step(address, outer) == _step(address, name) * size for address in self.addresses):
                self.joined.add(outer)
                self._joins.append((outer, name, size))
                size = kept.pop()[1] * size
            kept.append((name, size))
        return tuple(kept)

    def unjoined(self, address: Size) -> Size:
        """An address over the joined loops, as one over the loops that were given."""
        for outer, inner, size in reversed(dict.fromkeys(self._joins)):
            address = address + poly.variable(outer) * size * _step(address, inner)
        return address

    def _candidates(self) -> list[str]:
        names = [name for name, _ in reversed(self.axes)] if self.has_vectors else []
        for store in self.stores:
            hidden = frozenset().union(*(place.free for place in expressions.indirect(store.address)))
            if store.scattered:
                names = [name for name in names[:1] if name not in hidden and _step(store.address, name) == 1]
        return names

    def _best_own_axis(self, reduction: Expr) -> str | None:
        names = [name for name, _ in reversed(self.inner[reduction])] if self.has_vectors else []
        return min([None, *names], key=lambda name: poly.guess(self._reduction_work(reduction, name, True)))

    def own_axis(self, reduction: Expr) -> str | None:
        return self._own_axes[reduction]

    def columns(self, address: Size, dtype: DType, vector: str | None) -> tuple[str, int] | None:
        """The variable and extent of the innermost loop of an address, if it runs along a short row in each lane."""
        step, used = _step(address, vector or ""), expressions.loop_variables(address)
        if dtype is not DType.float32 or step in (0, 1, *_CLOSE) or is_flag(step) or expressions.indirect(address):
            return None
        name = next((name for name in reversed(self.extents) if name in used), "")
        fits = vector in dict(self.axes) and name != vector and _step(address, name) == 1
        extent = self.extents.get(name)
        return (name, extent) if fits and isinstance(extent, int) and extent in _COLUMNS else None

    def _access(self, address: Size, dtype: DType, vector: str | None) -> int:
        if vector is None or vector not in expressions.loop_variables(address):
            return 1
        if columns := self.columns(address, dtype, vector):
            return 2 + _TRANSPOSE * -(-columns[1] // LANES) // columns[1]
        step = _step(address, vector)
        gathers = any(vector in place.free for place in expressions.indirect(address))
        if not gathers and is_close(step, dtype):
            return 3 * poly.guess(step)
        return 2 if not gathers and (step == 1 or is_flag(step)) else _GATHER

    def _weight(self, node: Expr, vector: str | None) -> int:
        in_lanes = vector in node.free
        if node.kind in ("const", "scalar", "position"):
            return 0
        if node.kind == "load":
            return self._access(node.address, node.dtype, vector)
        if node.kind in FAST or node.kind == "index":
            return 2 if in_lanes and node.dtype.itemsize == 8 else 1
        return 10 if node.kind in SLOW else 20 * (LANES if in_lanes else 1)

    def _trips(self, names: frozenset[str], vector: str | None, guessed: bool) -> Size:
        """How often something runs, times LANES."""
        count: Size = 1 if vector in names else LANES
        for name in sorted(names - self.joined):
            size = poly.guess(self.extents[name]) if guessed else self.extents[name]
            count = count * (-(-size // LANES) * LANES if name == vector and isinstance(size, int) else size)
        return count

    def _node_work(self, node: Expr, loops: frozenset[str], vector: str | None, guessed: bool) -> Size:
        if self._is_worth_copying(node, loops, vector):
            return self._trips(node.free, vector, guessed) * _GATHER + self._trips(loops, vector, guessed) * 2
        if node.kind == "reduce":
            return self._reduction_work(node, self._axis_of(node, vector), guessed)
        if node.kind == "load" and self.columns(node.address, node.dtype, vector):
            turning = self._trips(node.free, vector, guessed) * (self._weight(node, vector) - 1)
            return turning + self._trips(loops, vector, guessed) * 2
        return self._trips(loops, vector, guessed) * self._weight(node, vector)

    def _is_worth_copying(self, node: Expr, loops: frozenset[str], vector: str | None) -> bool:
        """Whether a load gathers the same lanes so often that a copy which has them side by side pays."""
        if node.kind != "load" or self._access(node.address, node.dtype, vector) < _GATHER or node.children():
            return False
        repeats = poly.product(poly.guess(self.extents[name]) for name in loops - node.free - self.joined)
        is_certain = all(isinstance(self.extents[name], int) for name in node.free - self.joined)
        return is_certain and poly.guess(repeats) >= _REPEATS and node.detail not in {s.pointer for s in self.stores}

    def _loops_around(self, node: Expr) -> frozenset[str]:
        names = [name for name, _ in self.axes]
        return frozenset(names[: max((at + 1 for at, name in enumerate(names) if name in node.free), default=0)])

    def _reduction_work(self, reduction: Expr, vector: str | None, guessed: bool) -> Size:
        own = frozenset(name for name, _ in self.inner[reduction])
        work = self._trips(reduction.free | own, vector, guessed) * 3
        for node in self._bodies[reduction]:
            work = work + self._node_work(node, node.free | reduction.free, vector, guessed)
        across = 40 if expressions.position(reduction) in self.nodes else 16
        return work + (self._trips(reduction.free, None, guessed) * across if vector in own else 0)

    def _work(self, vector: str | None, guessed: bool) -> Size:
        everywhere = self._trips(frozenset(name for name, _ in self.axes), vector, guessed)
        stores = sum(self._access(store.address, store.value.dtype, vector) for store in self.stores)
        work = everywhere * (stores + 3 * (len(self.outputs) - len(self.stores)))
        for node in self._outside:
            work = work + self._node_work(
                node, self._loops_around(node), vector if vector in node.free else None, guessed
            )
        return work

    def _axis_of(self, reduction: Expr, vector: str | None) -> str | None:
        return vector if vector in reduction.free else self._own_axes[reduction]

    def copies(self) -> dict[Expr, Axes]:
        """The loads that should read a copy, with the axes of that copy."""
        places = [(node, self._loops_around(node), self.vector) for node in self._outside]
        for outer, _, around in places:  # It grows meanwhile.
            for node in self._bodies.get(outer, ()):
                places.append((node, node.free | outer.free, self._axis_of(outer, around)))
        return {
            node: tuple((name, self.extents[name]) for name in self.extents if name in node.free and name != vector)
            + ((vector, self.extents[vector]),)
            for node, loops, vector in places
            if vector and self._is_worth_copying(node, loops, vector)
        }

    def interleaved(self, splits: bool, lanes: int = LANES) -> tuple[str | None, int]:
        """The loop whose trips should run side by side, for the sake of the reductions in them, and how many."""
        most = 0 if self.scattered else min(4, _INTERLEAVED_NODES // len(self.nodes))
        for name, extent in reversed(self.axes):
            if isinstance(extent, int) and any(name in reduction.free for reduction in self.inner):
                trips = -(-extent // lanes) if name == self.vector else extent
                # Threads share the first axis, and want an even number of pieces where there are few.
                pieces = 2 if splits and name == self.axes[0][0] else 1
                counts = [count for count in range(most, 1, -1) if trips % (count * pieces) == 0 or trips > 8 * count]
                if counts:
                    return name, counts[0]
        return None, 1

    @functools.cached_property
    def work(self) -> tuple[Size, int]:
        """Nanoseconds of one core, as a numerator and a denominator."""
        return self._work(self.vector, False), LANES * UNITS_PER_NANOSECOND

    def cost(self) -> float:
        return poly.guess(self._work(self.vector, True)) / (LANES * UNITS_PER_NANOSECOND)


def is_close(step: Size, dtype: DType) -> bool:
    return dtype is DType.float32 and step in _CLOSE


def is_flag(step: Size) -> bool:
    """Whether a stride is a product of the variables that are 0 for a broadcast and else 1."""
    if isinstance(step, int) or len(step.terms) != 1:
        return False
    names, scale = step.terms[0]
    return scale == 1 and all(name.startswith("$w") for name in names)
