"""The C of the reductions in a kernel: sums, extremes, and searches for the place of an extreme."""

from __future__ import annotations

import abc
from collections.abc import Callable

from anabranch.backends.native import ctext, expressions
from anabranch.backends.native.addressing import Addressing
from anabranch.backends.native.ctext import NAMES
from anabranch.backends.native.expressions import COMBINATIONS, Axes, Expr
from anabranch.backends.native.kernels import Plan
from anabranch.backends.native.statements import Scope, indent
from anabranch.ir import DType

_HASTY_NODES = 6
_UNROLLED_NODES = 64  # In all steps of a reduction together.


def _whole(axes: Axes, value: Expr) -> int:
    """The steps of a reduction so short that counting them would be much of its work, and else 1."""
    nodes = expressions.walk([value])
    if len(axes) != 1 or any(node.kind == "reduce" for node in nodes):
        return 1
    steps = axes[0][1]
    return steps if isinstance(steps, int) and steps * len(nodes) <= _UNROLLED_NODES else 1


class Folding(Addressing):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._positions = {node.operands[0] for node in plan.nodes if node.kind == "position"}

    @abc.abstractmethod
    def _nest(self, axes: Axes, vector: str | None, outer: Scope, body: Callable[[Scope], None]) -> None: ...

    def _loop(self, axes: Axes, own: str | None, outer: Scope, body: Callable[[Scope], None], unroll: int) -> list[str]:
        around = Scope(outer, outer.bound, outer.vector, outer.count)
        self._nest(axes, own, around, body)
        if unroll > 1:
            around.lines[0] = f'_Pragma("GCC unroll {unroll}") {around.lines[0]}'
        return around.lines

    def _start(self, fn: str, dtype: DType, scope: Scope, vector: object) -> str:
        nothing = ctext.literal(expressions.identity(fn, dtype).detail, dtype)
        return self._let(dtype, f"v_splat_{NAMES[dtype]}({nothing})" if vector else nothing, scope, vector)

    def _in_use(self, fn: str, value: Expr, scope: Scope, masked: bool) -> str:
        """The value, with lanes past the end made harmless."""
        if not scope.vector:
            return self._value(value, scope)
        lanes = self._lanes(value, scope)
        if not masked or scope.count == "V_LANES":
            return lanes
        operands = [f"v_first({scope.count})", lanes, self._lanes(expressions.identity(fn, value.dtype), scope)]
        return self._apply("where", value.dtype, value.dtype, operands, scope, True)

    def _accumulate(self, fn: str, total: str, value: Expr, scope: Scope, masked: bool) -> None:
        is_square = value.kind == "mul" and value.dtype is DType.float32 and len(set(value.operands)) == 1
        if fn == "sum" and is_square and scope.vector:  # Squares cannot cancel, so one rounding will do.
            root = self._let(value.dtype, self._in_use(fn, value.operands[0], scope, masked), scope, True)
            scope.lines.append(f"{total} = ab_fma_f32({root}, {root}, {total});")
            return
        operands = [self._in_use(fn, value, scope, masked), total]
        spell = ctext.vector if scope.vector else ctext.scalar
        scope.lines.append(f"{total} = {spell(COMBINATIONS[fn], value.dtype, value.dtype, operands)};")

    def _across(self, fn: str, dtype: DType, lanes: str, scope: Scope) -> str:
        """Fold the lanes of a vector."""
        if dtype is DType.bool:
            text = f"!!ab_mask_bits_f32({lanes})" if fn == "any" else f"!ab_mask_bits_f32(~{lanes})"
            return self._let(dtype, text, scope, False)
        function = f"{'ab' if dtype.is_float else 'v'}_fold_{'max' if fn == 'peak' else fn}_{NAMES[dtype]}"
        if dtype.itemsize == 8:
            both = self._apply(COMBINATIONS[fn], dtype, dtype, [lanes, f"V_SWAP({NAMES[dtype]}, {lanes})"], scope, True)
            lanes = f"{both}.low"
        return self._let(dtype, f"{function}({lanes})", scope, False)

    def _reduce(self, expr: Expr, scope: Scope, in_lanes: bool) -> str:
        fn, dtype, (value,), axes = expr.detail[0], expr.dtype, expr.operands, self.plan.inner[expr]
        own = None if in_lanes else self.plan.own_axis(expr)
        vector, located = bool(in_lanes or own), expr in self._positions
        # A scope of its own, so that the loops see the outer vector axis only if they depend on it.
        inner = Scope(scope, scope.bound, scope.vector if in_lanes else None, scope.count)
        total = self._start(fn, dtype, inner, vector)
        place = self._let(DType.int32, "{0}" if vector else "0", inner, vector) if located else ""

        def body(at: Scope) -> None:
            if not located:
                return self._accumulate(fn, total, value, at, bool(own))
            new = self._let(dtype, self._in_use(fn, value, at, bool(own)), at, vector)
            self._improve(fn, dtype, (total, place), (new, self._loops[axes[0][0]]), at)

        if located and vector and dtype is DType.float32:
            self._search(expr, own, total, place, inner)
        else:
            inner.lines += self._loop(axes, own, inner, body, _whole(axes, value) if in_lanes else 1)
        best = self._across(fn, dtype, total, inner) if own else total
        if located:
            where = self._first_lane(dtype, total, best, place, inner) if own else place
            scope.known[expressions.position(expr)] = self._apply(
                "cast", DType.int64, DType.int32, [where], inner, in_lanes
            )
        scope.lines += inner.lines
        return best

    def _search(self, expr: Expr, own: str | None, total: str, place: str, scope: Scope) -> None:
        """On vectors of float32, by the steps of search.h. Where those are most of the work, it begins in haste."""
        fn, (value,), axes, lanes = expr.detail[0], expr.operands, self.plan.inner[expr], self._name()

        def loop(step: str, unroll: int, state: str, *more: str) -> list[str]:
            def body(at: Scope) -> None:
                new = self._in_use(fn, value, at, bool(own))
                arguments = ", ".join([f"&{total}, &{place}, &{state}", new, self._loops[axes[0][0]], *more])
                at.lines.append(f"v_{step}_{fn}({arguments});")

            return self._loop(axes, own, scope, body, unroll)

        careful = [f"v_open {lanes} = V_ALL_OPEN;", *loop("search", 1, lanes)]
        careful.append(f"{total} = v_end_search({total}, {lanes});")
        nodes = expressions.walk([value])
        is_light = len(nodes) <= _HASTY_NODES and all(node.kind != "reduce" for node in nodes)
        if own or not is_light or not isinstance(axes[0][1], int):
            scope.lines += careful
            return
        watch, nothing = f"w{lanes[1:]}", self._lanes(expressions.identity(fn, expr.dtype), scope)
        hasty = loop("hasty", 4, watch, scope.count)
        again = indent([f"{total} = {nothing}, {place} = v_splat_i32(0);", *careful])
        scope.lines += [f"v_watch {watch} = {{V_ALL_OPEN}};", *hasty]
        scope.lines += [f"if (v_is_alarmed({watch})) {{", *again, "}"]

    def _improve(self, fn: str, dtype: DType, best: tuple[str, str], new: tuple[str, str], scope: Scope) -> None:
        """Take a new element and its place if it beats the best so far. The first NaN beats everything."""
        vector, bool_ = scope.vector, DType.bool
        pair = [new[0], best[0]] if fn == "max" else [best[0], new[0]]
        better = self._apply("not", bool_, bool_, [self._apply("le", bool_, dtype, pair, scope, vector)], scope, vector)
        if dtype.is_float:
            is_number = self._apply("eq", bool_, dtype, [best[0], best[0]], scope, vector)
            better = self._apply("and", bool_, bool_, [better, is_number], scope, vector)
        place = f"v_splat_i32({new[1]})" if vector else new[1]
        scope.lines.append(
            f"{best[1]} = {self._apply('where', DType.int32, DType.int32, [better, place, best[1]], scope, vector)};"
        )
        scope.lines.append(
            f"{best[0]} = {self._apply(COMBINATIONS[fn], dtype, dtype, [new[0], best[0]], scope, vector)};"
        )

    def _first_lane(self, dtype: DType, lanes: str, best: str, starts: str, scope: Scope) -> str:
        """The first place of the best value, given where each lane's vector began when the lane found its own best."""
        bool_, int_ = DType.bool, DType.int32
        found = self._apply("eq", bool_, dtype, [lanes, f"v_splat_{NAMES[dtype]}({best})"], scope, True)
        if dtype.is_float:
            found = self._apply(
                "or", bool_, bool_, [found, self._apply("ne", bool_, dtype, [lanes, lanes], scope, True)], scope, True
            )
        places = f"v_where_i32({found}, {starts} + ab_lane_numbers_f32(), v_splat_i32(INT32_MAX))"
        return self._across("min", int_, places, scope)
