"""The C of a kernel. Whatever differs between uses is an argument, so that like kernels have the same text."""

from __future__ import annotations

import math
from collections.abc import Callable

from anabranch.backends.native import ctext, expressions, poly
from anabranch.backends.native.ctext import NAMES
from anabranch.backends.native.expressions import COMBINATIONS, Axes, Expr
from anabranch.backends.native.folding import Folding
from anabranch.backends.native.interleaving import interleave
from anabranch.backends.native.kernels import Fold, Plan, Store
from anabranch.backends.native.statements import WIDEST, Scope, indent
from anabranch.ir import DType

_REPEATED_NODES = 16  # A loop with no more than this gets a second body for its last, partial vector.
_ANY_NUMBER = frozenset({"add", "sub", "eq", "ne", "lt", "le", "where", "minimum", "maximum"})


def _as_argument(x: Expr, reader: str) -> Expr:
    """Kernels that differ only in a number are one kernel, unless the compiler could make use of that number."""
    if x.kind != "const" or x.dtype is DType.bool or not math.isfinite(x.detail) or x.detail == 0:
        return x
    helps = (reader == "div" and abs(math.frexp(x.detail)[0]) == 0.5) if x.dtype.is_float else reader not in _ANY_NUMBER
    return x if helps else Expr("scalar", x.dtype, detail=ctext.literal(x.detail, x.dtype))


class KernelWriter(Folding):
    """After `write`, `arguments` holds the words that control code passes to the function `KERNEL` of the text."""

    def __init__(self, plan: Plan, splits: bool) -> None:
        super().__init__(plan)
        self._splits = splits
        self._interleaved, self._together = plan.interleaved(self._splits)

    def write(self) -> str:
        plan, top = self.plan, Scope(bound=frozenset(self.plan.joined))
        (work, unit), splits = plan.work, self._splits
        folds = [out for out in plan.outputs if isinstance(out, Fold)]
        totals = {fold: self._start(fold.fn, fold.value.dtype, top, plan.vector) for fold in folds if fold.fn != "set"}

        def body(scope: Scope) -> None:
            for out in plan.outputs:
                if isinstance(out, Store):
                    self._store(out, scope)
                elif out in totals:
                    self._accumulate(out.fn, totals[out], out.value, scope, True)
                else:
                    totals[out] = self._value(out.value, scope)

        self._nest(plan.axes, plan.vector, top, body, ("low", "high") if splits else None, not (plan.inner and splits))
        results = [self._across(f.fn, f.value.dtype, totals[f], top) if plan.vector else totals[f] for f in folds]
        targets = ["*" + self._parameter(f"{NAMES[f.value.dtype]} *", f"&{f.variable}") for f in folds]
        # Nothing is read unless every loop runs, since what was moved out of a loop is valid only then.
        empty = [f"{self._size(size)} > 0" for _, size in plan.axes if not isinstance(size, int)]
        leave = ""
        if empty and folds:
            nothing = [ctext.literal(expressions.identity(f.fn, f.value.dtype).detail, f.value.dtype) for f in folds]
            leave = "".join(f"{target} = {value}; " for target, value in zip(targets, nothing, strict=True))
        guard = [f"if (!({' && '.join(empty)})) {{ {leave}return; }}"] if empty else []
        if not splits:
            ending = [f"{target} = {result};" for target, result in zip(targets, results, strict=True)]
            lines = [*self._unpacking, *guard, *top.lines, *ending]
            return "\n".join(["void KERNEL(const ab_word *a) {", *indent(lines), "}"])
        grain = self._together if plan.axes[0][0] == self._interleaved else 4 if plan.axes[0][0] == plan.vector else 1
        grain *= WIDEST if plan.axes[0][0] == plan.vector else 1
        split = f"a, {self._size(plan.axes[0][1])}, {grain}, {self._size(work)} / {unit}"
        return self._split(top.lines, guard, split, folds, results, targets)

    def _split(
        self, body: list[str], guard: list[str], split: str, folds: list[Fold], results: list[str], targets: list[str]
    ) -> str:
        lines = [f"ab_word partial[AB_MAX_CHUNKS * {len(folds)} + 1];"]
        lines.append(f"{'int chunks = ' * bool(folds)}ab_split(KERNEL_part, {split}, partial, {len(folds)});")
        for place, (fold, result, target) in enumerate(zip(folds, results, targets, strict=True)):
            dtype, member = fold.value.dtype, NAMES[fold.value.dtype]
            body.append(f"partial[{place}].{member} = {result};")
            step = ctext.scalar(
                COMBINATIONS[fold.fn], dtype, dtype, [f"partial[c * {len(folds)} + {place}].{member}", target]
            )
            lines += [f"{target} = partial[{place}].{member};", f"for (int c = 1; c < chunks; c++) {target} = {step};"]
        return "\n".join(
            [
                "static void KERNEL_part(const ab_word *a, i64 low, i64 high, ab_word *partial) {",
                *indent([*self._unpacking, *body]),
                "}",
                "void KERNEL(const ab_word *a) {",
                *indent([*self._unpacking, *guard, *lines]),
                "}",
            ]
        )

    def _nest(
        self,
        axes: Axes,
        vector: str | None,
        outer: Scope,
        body: Callable[[Scope], None],
        bounds: tuple[str, str] | None = None,
        repeatable: bool = True,
    ) -> None:
        if not axes:
            return body(outer)
        (variable, extent), rest = axes[0], axes[1:]
        name = self._loops.setdefault(variable, f"j{len(self._loops)}")
        low, high = bounds or ("0", self._size(extent))

        def inside(count: str | None = None) -> list[str]:
            scope = Scope(outer, outer.bound | {variable}, outer.vector, outer.count)
            if variable == vector:
                scope.vector, scope.count = vector, "V_LANES" if count is None else f"n{name[1:]}"
                scope.lines += [] if count is None else [f"int {scope.count} = {count};"]
            self._nest(rest, vector, scope, body, None, repeatable)
            return [*scope.lines, *scope.closing]

        def block(head: str, count: str | None = None) -> list[str]:
            return [f"{head} {{", *indent(inside(count)), "}"]

        head = f"for (i64 {name} = {low}; {name} < {high}; {name}"
        if variable == self._interleaved and isinstance(extent, int):
            lines = self._interleaved_loop(name, low, high, extent, variable == vector, inside)
        elif variable != vector:
            lines = block(f"{head}++)")
        elif isinstance(extent, int) and extent % WIDEST == 0:
            lines = block(f"{head} += V_LANES)")
        elif repeatable and len(self.plan.nodes) <= _REPEATED_NODES and poly.guess(extent) > WIDEST:
            whole = block(f"for (; {name} + V_LANES <= {high}; {name} += V_LANES)")
            lines = [
                "{",
                *indent([f"i64 {name} = {low};", *whole, *block(f"if ({name} < {high})", f"{high} - {name}")]),
                "}",
            ]
        else:
            lines = block(f"{head} += V_LANES)", f"v_count({high} - {name})")
        outer.lines += lines

    def _interleaved_loop(
        self, name: str, low: str, high: str, extent: int, vector: bool, inside: Callable[[str | None], list[str]]
    ) -> list[str]:
        """Whole groups of trips, in which only the last vector may be partial, and then any trips that are left."""
        step, count = "V_LANES" if vector else "1", f"n{name[1:]}"
        is_partial = vector and extent % WIDEST != 0
        body = inside(f"v_count({high} - {name})" if is_partial else None)

        def groups(together: int) -> list[str]:
            trips = [{name: f"({name} + {place} * {step})", count: "V_LANES"} for place in range(together)]
            last = trips[-1][name]
            trips[-1][count] = f"v_count({high} - {last})"
            head = f"for (; {last} < {high}; {name} += {together} * {step}) {{"
            return [head, *indent(interleave(body[is_partial:], trips)), "}"]

        lines = groups(self._together)
        axis, narrow = self.plan.interleaved(self._splits, WIDEST // 2)
        if is_partial and not self._splits and axis == self._interleaved and narrow != self._together:
            # Narrower vectors make another number of trips, such as three for two.
            lines = [f"#if V_LANES == {WIDEST}", *lines, "#else", *groups(narrow), "#endif"]
        if extent % (self._together * (WIDEST if vector else 1)):
            lines += [f"for (; {name} < {high}; {name} += {step}) {{", *indent(body), "}"]
        return ["{", *indent([f"i64 {name} = {low};", *lines]), "}"]

    def _value(self, expr: Expr, scope: Scope) -> str:
        """A name or literal for the expression: a vector if it depends on the vector axis of its scope."""
        if expr.kind == "const":
            return ctext.literal(expr.detail, expr.dtype)
        if expr.kind == "scalar" or (
            expr.kind == "index" and not any(map(expressions.is_inner, poly.variables(expr.address)))
        ):
            return self._parameter(NAMES[expr.dtype], expr.detail or repr(expr.address))
        scope = scope.outermost(expr.free)
        if expr not in scope.known:
            scope.known[expr] = self._compute(expr, scope, scope.vector in expr.free)
        return scope.known[expr]

    def _compute(self, expr: Expr, scope: Scope, vector: bool) -> str:
        if expr.kind == "reduce":
            return self._reduce(expr, scope, vector)
        if expr.kind == "position":
            self._value(expr.operands[0], scope)
            return scope.known[expr]
        if expr.kind == "load":
            return self._let(expr.dtype, self._load(expr.detail, expr.dtype, expr.address, scope), scope, vector)
        if expr.kind == "index":
            rest, scales = poly.linear(expr.address, expressions.is_inner)
            offset, step, places = self._offsets(scales, scope)
            text = " + ".join([self._size(rest), *offset])
            return self._spread(text, step, places, scope) if vector else self._let(expr.dtype, text, scope, False)
        given = [_as_argument(x, expr.kind) for x in expr.operands]
        operands = [self._lanes(x, scope) if vector else self._value(x, scope) for x in given]
        return self._apply(expr.kind, expr.dtype, expr.operands[-1].dtype, operands, scope, vector)
