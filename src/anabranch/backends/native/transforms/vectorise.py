"""Vectorisation: each loop that is planned for it runs several iterations at a time, one in each lane of a vector.

    for j0 in 0 .. n:                               for j0 in 0 .. n by lanes:
        t0: float32 = p0[j0]                            n0: int32 = lanes_for(n - j0)
        t1: float32 = t0 * p1                 ->        w1: float32 vector = load_lanes(p0[j0], 1) in n0 lanes
        p2[j0] = t1                                     w2: float32 vector = w1 * splat(p1) in n0 lanes
                                                        p2[j0] by 1 = w2 in n0 lanes

A value becomes a vector if it depends on that loop's counter. A reduction inside the loop keeps a result in each lane.
One around the loop folds the lanes afterwards.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Expr, Var, affine, apply, expressions
from anabranch.backends.native.target import Target
from anabranch.ir import DType


def vectorise(procedure: loops.Procedure, program: loops.Program) -> None:
    procedure.body = _Vectoriser(program.target).block(procedure.body, None)


class _Lanes(NamedTuple):
    counter: Var  # Of the loop whose iterations they hold.
    in_use: Expr  # How many.


def _splat(x: Expr) -> Expr:
    return Expr("splat", x.dtype, [x], is_vector=True)


def _has_vector_loop(block: Block) -> bool:
    """Apart from those of inner reductions."""
    return any(isinstance(each, loops.For) and (each.plan.vectorise or _has_vector_loop(each.body)) for each in block)


class _Vectoriser:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.vectors: dict[Any, Var] = {}  # For the variables that have become one.
        self.across: set[Var] = set()  # Totals whose lanes will be folded, so that those out of use must do no harm.
        self.numbers = itertools.count()

    def block(self, block: Block, lanes: _Lanes | None) -> Block:
        made: Block = []
        for statement in block:
            match statement:
                case loops.For() if statement.plan.vectorise:
                    made += self.loop(statement)
                case loops.For(counter, start, stop, body, plan):
                    made.append(loops.For(counter, start, stop, self.block(body, lanes), plan))
                case loops.Reduce():
                    self.reduction(statement, lanes, made)
                case _:
                    made.append(self.statement(statement, lanes, made) if lanes else statement)
        return made

    def loop(self, loop: loops.For) -> Block:
        counter, left = loop.counter, expressions.from_size(loop.stop - loop.counter.size)

        def partial(count: Expr) -> Block:
            variable = Var(f"n{next(self.numbers)}", DType.int32)
            return [loops.Let(variable, count), *self.block(loop.body, _Lanes(counter, variable))]

        is_whole = isinstance(loop.plan.extent, int) and loop.plan.extent % self.target.lanes == 0
        if is_whole or loop.plan.peel:
            body = self.block(loop.body, _Lanes(counter, loops.LANES))
        else:
            body = partial(Expr("lanes_for", DType.int32, [left]))
        if is_whole or not loop.plan.peel:
            return [loops.For(counter, loop.start, loop.stop, body, loop.plan, loops.LANES.size)]
        rest = loops.If(apply("lt", counter.size, loop.stop), partial(expressions.cast(left, DType.int32)))
        whole = loops.For(counter, loop.start, loop.stop, body, loop.plan, loops.LANES.size, loops.LANES.size - 1)
        return [whole, rest]

    def fresh(self, dtype: DType) -> Var:
        return Var(f"w{next(self.numbers)}", dtype, is_vector=True)

    def widened(self, variable: Var) -> Var:
        self.vectors[variable] = self.fresh(variable.dtype)
        return self.vectors[variable]

    def vector(self, x: Expr) -> Expr:
        return self.vectors.get(x) or _splat(x)

    def let(self, value: Expr, made: Block) -> Var:
        variable = self.fresh(value.dtype)
        made.append(loops.Let(variable, value))
        return variable

    def varies(self, symbols: Iterable[Any], lanes: _Lanes) -> bool:
        return any(symbol is lanes.counter or symbol in self.vectors for symbol in symbols)

    def statement(self, statement: loops.Statement, lanes: _Lanes, made: Block) -> loops.Statement:
        match statement:
            case loops.Let(variable, value) if self.varies([*value.operands, *affine.atoms(value.address)], lanes):
                value = self.value(value, lanes, made)
                return loops.Let(self.widened(variable), value, lanes.in_use)
            case loops.Store(buffer, address, value):
                stride = affine.coefficient(address, lanes.counter)
                return loops.Store(buffer, address, self.vector(value), stride=stride, lanes=lanes.in_use)
            case loops.CopyRow(row, length, buffer, address, is_store):
                row = self.vectors[row] if is_store else self.widened(row)
                stride = affine.coefficient(address, lanes.counter)
                return loops.CopyRow(row, length, buffer, address, is_store, stride, lanes.in_use)
            case loops.SetElement(row, index, value):
                return loops.SetElement(self.vectors.get(row) or self.widened(row), index, self.vector(value))
            case loops.Fold(total, fn, value, place, at):
                value = self.vector(value)
                if total in self.across and lanes.in_use is not loops.LANES:
                    mask = Expr("first_lanes", DType.bool, [lanes.in_use], is_vector=True)
                    harmless = _splat(expressions.identity(fn, value.dtype))
                    value = self.let(loops.operation("where", mask, value, harmless), made)
                return loops.Fold(self.vectors[total], fn, value, self.vectors.get(place), at, lanes.in_use)
        return statement

    def value(self, value: Expr, lanes: _Lanes, made: Block) -> Expr:
        if value.kind not in ("load", "index"):
            return Expr(value.kind, value.dtype, [*map(self.vector, value.operands)], None, value.address, True)
        first, scales = affine.linear(value.address, self.vectors.__contains__)
        stride = expressions.from_size(affine.coefficient(first, lanes.counter))
        if value.kind == "load" and not scales:
            return Expr("load_lanes", value.dtype, [stride], value.detail, first, True)
        terms = [_splat(expressions.from_size(first))] if value.kind == "index" and first != 0 else []
        terms += [Expr("ramp", DType.int64, [stride], is_vector=True)] if expressions.as_size(stride) != 0 else []
        for atom, scale in scales.items():
            factor = _splat(expressions.from_size(scale))
            term = self.vectors[atom]
            terms.append(term if scale == 1 else self.let(loops.operation("mul", term, factor), made))
        total = functools.reduce(lambda a, b: self.let(loops.operation("add", a, b), made), terms)
        return total if value.kind == "index" else Expr("gather", value.dtype, [total], value.detail, first, True)

    def reduction(self, reduction: loops.Reduce, lanes: _Lanes | None, made: Block) -> None:
        if lanes and not any(self.varies(each.access.reads, lanes) for each in loops.walk(reduction.body)):
            lanes = None
        is_across = lanes is None and _has_vector_loop(reduction.body)
        accumulators = list(reduction.accumulators)
        if lanes or is_across:
            accumulators = [
                loops.Accumulator(fn, self.widened(x), at and self.widened(at)) for fn, x, at in accumulators
            ]
        self.across.update(each.total for each in reduction.accumulators if is_across)
        made.append(loops.Reduce(accumulators, self.block(reduction.body, lanes), reduction.is_speculative))
        for fn, total, place in reduction.accumulators if is_across else ():
            totals = self.vectors.pop(total)
            made.append(loops.Let(total, Expr("across", total.dtype, [totals], fn)))
            if place:
                made.append(loops.Let(place, self.first_place(totals, total, self.vectors.pop(place), made)))

    def first_place(self, totals: Var, best: Var, starts: Var, made: Block) -> Expr:
        """The first place of the best value, given where each lane's vector began when the lane found its own best."""
        found = loops.operation("eq", totals, _splat(best))
        if best.dtype.is_float:
            found = loops.operation("or", found, loops.operation("ne", totals, totals))
        numbers = Expr("ramp", DType.int32, [expressions.const(1, DType.int32)], is_vector=True)
        nowhere = _splat(expressions.identity("min", DType.int32))
        places = self.let(loops.operation("where", found, loops.operation("add", starts, numbers), nowhere), made)
        return Expr("across", DType.int32, [places], "min")
