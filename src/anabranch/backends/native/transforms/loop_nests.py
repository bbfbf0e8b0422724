"""The explicit loops of a planned kernel. Each part of an expression runs in the outermost loop that it can.

    kernel i0 < 4, i1 < 8:                          for j0 in 0 .. 4:
        m1[8 * i0 + i1] = exp(m0[i0])         ->        t0: float32 = p0[j0]
                                                        t1: float32 = exp(t0)
                                                        for j1 in 0 .. 8:
                                                            p1[8 * j0 + j1] = t1

The loops work on single elements, and say what later passes should do with them. Whatever differs between uses is a
parameter, so that like kernels become one procedure.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Buffer, Expr, Size, Var, affine, apply, expressions
from anabranch.ir import DType

_PEELED_NODES = 16  # A loop with no more than this gets a second body for its last, partial vector.
_UNROLLED_NODES = 64  # In all steps of a reduction together.
_SPECULATIVE_NODES = 6  # With more, looking for NaN is a small part of a search.
_ANY_NUMBER = frozenset({"add", "sub", "eq", "ne", "lt", "le", "where", "minimum", "maximum"})


def as_launch(kernel: loops.Statement, plan: loops.Plan, splits: bool, program: loops.Program) -> loops.Launch:
    nest = _Nest(plan, splits, program)
    procedure = program.add(nest.procedure())
    totals = [out.total for out in plan.outputs if isinstance(out, loops.Fold)]
    launch = loops.Launch(procedure, list(nest.parameters), totals, kernel.access.changes, **kernel.origin)
    launch.allocates, launch.cost = kernel.allocates, plan.cost()
    launch.is_threaded, launch.is_timed = plan.may_split or not plan.axes, True
    return launch


def _is_parameter(x: Expr, reader: str) -> bool:
    """Kernels that differ only in a number are one kernel, unless the C compiler could make use of that number."""
    if x.kind != "const" or x.dtype is DType.bool or not math.isfinite(x.detail) or x.detail == 0:
        return False
    return not (reader == "div" and abs(math.frexp(x.detail)[0]) == 0.5) if x.dtype.is_float else reader in _ANY_NUMBER


@dataclass
class _Scope:
    """The body of a loop."""

    parent: _Scope | None
    bound: frozenset[Var]
    vector: Var | None = None  # The axis that lanes will follow.
    block: Block = field(default_factory=list)
    closing: Block = field(default_factory=list)  # What comes after the block.
    known: dict[Any, Any] = field(default_factory=dict)
    piece: tuple[Size, Size] = (loops.LOW.size, loops.HIGH.size)  # Of the iterations of the shared loops inside it.

    def outermost(self, axes: frozenset[Var]) -> _Scope:
        return self.parent.outermost(axes) if self.parent and axes <= self.parent.bound else self


class _Nest:
    def __init__(self, plan: loops.Plan, splits: bool, program: loops.Program) -> None:
        self.plan, self.splits, self.program = plan, splits, program
        self.parameters: dict[loops.Operand, Any] = {}  # By their arguments.
        self._counters: dict[Var, Var] = {}
        self._temporaries = itertools.count()
        self._searches = {node.operands[0] for node in plan.nodes if node.kind == "position"}
        self._jammed, self._jam = plan.jammed(splits, plan.lanes)
        self._shared = plan.axes[: plan.shared_loops(self._jammed)] if splits else ()

    def procedure(self) -> loops.Procedure:
        plan, top = self.plan, _Scope(None, frozenset(self.plan.joined))
        folds = [out for out in plan.outputs if isinstance(out, loops.Fold)]
        totals = {out: loops.Accumulator(out.fn, self._temporary(out.value.dtype)) for out in folds if out.fn != "set"}

        def body(scope: _Scope) -> None:
            for out in plan.outputs:
                if isinstance(out, loops.Store):
                    self._store(out, scope)
                elif out in totals:
                    self._fold(totals[out], out.value, scope)

        nest = self._loops(plan.axes, plan.vector, top, body, may_peel=not (plan.inner and self.splits))
        top.block += [loops.Reduce(list(totals.values()), nest)] if totals else nest
        results = [(out.fn, totals[out].total if out in totals else self._value(out.value, top)) for out in folds]
        extents = [self._size(size) for _, size in plan.axes if not isinstance(size, int)]
        split = self._split() if self.splits else None
        return loops.Procedure(list(self.parameters.values()), top.block, results, extents, split)

    def _split(self) -> loops.Split:
        axis, (work, unit) = self._shared[-1][0], self.plan.work
        extent = affine.product(self._size(size) for _, size in self._shared)
        is_vector = axis is self.plan.vector
        iterations = self._jam if axis is self._jammed else 4 if is_vector else 1
        grain = iterations * (self.plan.lanes if is_vector else 1)
        return loops.Split(extent, grain, apply("div", self._size(work), unit))

    def _loops(
        self,
        axes: loops.Axes,
        vector: Var | None,
        outer: _Scope,
        body: Callable[[_Scope], None],
        may_peel: bool = True,
        unroll: int = 1,
    ) -> Block:
        if not axes:
            body(outer)
            return []
        (axis, extent), plan = axes[0], self.plan
        counter = self._counters.setdefault(axis, expressions.axis(f"j{len(self._counters)}"))
        size = self._size(extent)
        scope = _Scope(outer, outer.bound | {axis}, vector if axis is vector else outer.vector)
        start, stop = self._share(axis, outer, scope) if axis in dict(self._shared) else (0, size)
        inner = self._loops(axes[1:], vector, scope, body, may_peel)
        peels = may_peel and len(plan.nodes) <= _PEELED_NODES and affine.guess(extent) > plan.lanes
        how = loops.LoopPlan(size, axis is vector, axis is vector and peels, unroll=unroll)
        if axis is self._jammed:
            other, narrow = plan.jammed(self.splits, plan.lanes // 2)
            differs = other is axis is vector and not self.splits and affine.guess(extent) % plan.lanes
            how = how._replace(peel=False, jam=self._jam, narrow_jam=narrow if differs else self._jam)
        return [loops.For(counter, start, stop, [*scope.block, *inner, *scope.closing], how)]

    def _share(self, axis: Var, outer: _Scope, scope: _Scope) -> tuple[Size, Size]:
        """The iterations of a shared loop that a piece reaches into."""
        (low, high), later = outer.piece, self._shared[[*dict(self._shared)].index(axis) + 1 :]
        if not later:
            return low, high
        span = affine.product(self._size(size) for _, size in later)

        def size(fn: str, a: Size, b: Size, within: _Scope) -> Size:
            return expressions.as_size(self._steps(apply(fn, a, b), within))

        done = self._counters[axis].size * span
        scope.piece = size("maximum", low - done, 0, scope), size("minimum", high - done, span, scope)
        return size("div", low, span, outer), size("div", high + span - 1, span, outer)

    def _parameter(self, argument: Expr, role: loops.Role = loops.Role.PLAIN) -> Var:
        return self.parameters.setdefault(argument, Var(f"p{len(self.parameters)}", argument.dtype, role))

    def _size(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        role = loops.Role.FLAG if loops.is_flag(size) else loops.Role.PLAIN
        return self._parameter(expressions.from_size(size), role).size

    def _temporary(self, dtype: DType) -> Var:
        return Var(f"t{next(self._temporaries)}", dtype)

    def _let(self, value: Expr, scope: _Scope) -> Var:
        variable = self._temporary(value.dtype)
        scope.block.append(loops.Let(variable, value))
        return variable

    def _steps(self, value: Expr, scope: _Scope) -> Expr:
        """Compute an expression of the procedure's own variables, one operation at a time."""
        operands = [self._steps(x, scope) for x in value.operands]
        return self._let(Expr(value.kind, value.dtype, operands), scope) if operands else value

    def _offset(self, scales: dict[Expr, Size], scope: _Scope) -> Size:
        """The part of an address that the loops compute."""
        atoms = [atom for atom in scales if atom not in self.plan.joined]
        factors = [self._counters[atom] if isinstance(atom, Var) else self._value(atom, scope) for atom in atoms]
        return affine.dot([*map(expressions.as_size, factors)], [self._size(scales[atom]) for atom in atoms])

    def _place(self, buffer: Buffer, address: Size, scope: _Scope) -> tuple[Buffer, Size]:
        rest, scales = affine.linear(address, expressions.is_inner)
        parameter = self.program.parameter(len(self.parameters), buffer.storage)
        return self.parameters.setdefault(loops.Pointer(buffer, rest), parameter), self._offset(scales, scope)

    def _value(self, expr: Expr, scope: _Scope) -> Expr:
        """A variable or a constant."""
        if expr.kind == "const":
            return expr
        if expr.kind in ("var", "index") and not any(map(expressions.is_inner, affine.atoms(expr.address))):
            return self._parameter(expr)
        scope = scope.outermost(expr.free)
        if expr not in scope.known:
            scope.known[expr] = self._compute(expr, scope)
        return scope.known[expr]

    def _compute(self, expr: Expr, scope: _Scope) -> Expr:
        if expr.kind == "reduce":
            return self._reduce(expr, scope)
        if expr.kind == "position":
            self._value(expr.operands[0], scope)
            return scope.known[expr]
        if expr.kind == "load":
            return self._load(expr.detail, expr.address, scope)
        if expr.kind == "index":
            rest, scales = affine.linear(expr.address, expressions.is_inner)
            return self._let(Expr("index", expr.dtype, address=self._size(rest) + self._offset(scales, scope)), scope)
        operands = [self._parameter(x) if _is_parameter(x, expr.kind) else self._value(x, scope) for x in expr.operands]
        return self._let(Expr(expr.kind, expr.dtype, operands), scope)

    def _in_row(self, buffer: Buffer, address: Size, is_store: bool, scope: _Scope) -> tuple[Var, Size] | None:
        """A local copy of a short row and the index into it, if the plan has such rows transposed."""
        columns = self.plan.columns(address, buffer.dtype, scope.vector)
        if columns is None:
            return None
        axis, length = columns
        first = address - axis.size
        scope, key = scope.outermost(expressions.axes_of(first)), (buffer, first, length, is_store)
        if key not in scope.known:
            scope.known[key] = self._temporary(buffer.dtype)
            copy = loops.CopyRow(scope.known[key], length, *self._place(buffer, first, scope), is_store)
            (scope.closing if is_store else scope.block).append(copy)
        return scope.known[key], self._counters[axis].size

    def _load(self, buffer: Buffer, address: Size, scope: _Scope) -> Var:
        if found := self._in_row(buffer, address, False, scope):
            return self._let(Expr("element", buffer.dtype, found[:1], address=found[1]), scope)
        return self._let(expressions.load(*self._place(buffer, address, scope)), scope)

    def _store(self, store: loops.Store, scope: _Scope) -> None:
        if store.combine == "set" and not store.is_scattered:  # It need not be repeated in loops that it ignores.
            outer = scope.outermost(store.value.free | expressions.axes_of(store.address))
            key = store.buffer, store.address, store.value
            if outer is not scope and key in outer.known:
                return
            scope, outer.known[key] = outer, None
        value = self._value(store.value, scope)
        if store.combine != "set":
            fn = expressions.combination(store.combine, value.dtype)
            value = self._steps(loops.operation(fn, value, self._load(store.buffer, store.address, scope)), scope)
        if found := self._in_row(store.buffer, store.address, True, scope):
            scope.block.append(loops.SetElement(*found, value))
        else:
            scope.block.append(loops.Store(*self._place(store.buffer, store.address, scope), value))

    def _fold(self, into: loops.Accumulator, value: Expr, scope: _Scope, at: Size = 0) -> None:
        fn, is_square = into.fn, value.kind == "mul" and value.operands[0] is value.operands[1]
        if fn == "sum" and is_square and value.dtype is DType.float32 and scope.vector:
            fn, value = "add_square", value.operands[0]  # Squares cannot cancel, so one rounding will do.
        scope.block.append(loops.Fold(into.total, fn, self._value(value, scope), into.place, at))

    def _reduce(self, expr: Expr, scope: _Scope) -> Expr:
        (value,), axes, in_lanes = expr.operands, self.plan.inner[expr], scope.vector in expr.free
        place = self._temporary(DType.int32) if expr in self._searches else None
        into, (axis, steps) = loops.Accumulator(expr.detail[0], self._temporary(expr.dtype), place), axes[0]
        nodes = expressions.walk([value])
        is_plain = in_lanes and len(axes) == 1 and isinstance(steps, int) and all(x.kind != "reduce" for x in nodes)
        is_float_search = place is not None and expr.dtype is DType.float32
        # Where a reduction is very short, counting its steps would be much of its work.
        unrolls = is_plain and not is_float_search and affine.guess(steps) * len(nodes) <= _UNROLLED_NODES

        def body(inner: _Scope) -> None:
            self._fold(into, value, inner, self._counters[axis].size if place else 0)

        # A scope of its own, so that the loops see the outer vector axis only if they depend on it.
        around = _Scope(scope, scope.bound, scope.vector if in_lanes else None)
        own_axis = None if in_lanes else self.plan.own_axis(expr)
        nest = self._loops(axes, own_axis, around, body, unroll=affine.guess(steps) if unrolls else 1)
        speculates = is_plain and is_float_search and len(nodes) <= _SPECULATIVE_NODES
        scope.block.append(loops.Reduce([into], nest, speculates))
        if place:
            scope.known[expressions.position(expr)] = self._let(expressions.cast(place, DType.int64), scope)
        return into.total
