"""Unroll-and-jam: several iterations of a loop run as one, statement by statement, and share their inner loops.

A reduction is a chain in which each step waits for the last. Chains of different iterations share nothing, so side by
side they keep the processor busy. No order of operations within an iteration changes, and so no result.

    for j0 in 0 .. 8:                               for j0 in 0 .. 8 by 2:
        reduce t0 by sum:                               reduce t0_0 by sum, t0_1 by sum:
            for j1 in 0 .. n:                 ->            for j1 in 0 .. n:
                t0 sum= p0[j0 + 8 * j1]                         t0_0 sum= p0[j0 + 8 * j1]
                                                                t0_1 sum= p0[j0 + 8 * j1 + 1]
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Expr, Var, apply, expressions
from anabranch.backends.native.target import Target

Renaming = dict[Expr, Expr]


def unroll_and_jam(procedure: loops.Procedure, program: loops.Program) -> None:
    for block in loops.all_blocks(procedure.body):
        for loop in [statement for statement in block if isinstance(statement, loops.For) and statement.plan.jam > 1]:
            block[block.index(loop) : block.index(loop) + 1] = _jammed(loop, program.target)


def _jammed(loop: loops.For, target: Target) -> Block:
    """Whole groups of iterations, and then any that are left."""
    plan = loop.plan
    made: Block = [_groups(loop, plan.jam)]
    if plan.narrow_jam != plan.jam:  # Narrower vectors make another number of iterations, such as three for two.
        made = [loops.If(apply("eq", loops.LANES, target.lanes), made, [_groups(loop, plan.narrow_jam)])]
    if not isinstance(plan.extent, int) or plan.extent % (plan.jam * (target.lanes if plan.vectorise else 1)):
        made.append(loops.For(loop.counter, None, loop.stop, loop.body, step=loop.step))
    return made


def _groups(loop: loops.For, count: int) -> loops.For:
    counter, body = loop.counter, loop.body
    copies: list[Renaming] = [{counter: expressions.from_size(counter.size + k * loop.step)} for k in range(count)]
    head = []
    match body[0]:
        case loops.Let(in_use, left) if left.kind == "lanes_for":  # Only the last vector of a group may be partial.
            head, body = [_renamed(body[0], copies[-1])], body[1:]
            for copy in copies[:-1]:
                copy[in_use] = loops.LANES
    body = [*head, *_side_by_side(body, copies)]
    return loops.For(counter, loop.start, loop.stop, body, step=count * loop.step, reach=(count - 1) * loop.step)


def _side_by_side(block: Block, copies: list[Renaming]) -> Block:
    made: Block = []
    # A local row belongs to the block that stores it. Iterations inside that block fill one row together.
    _add_names([each.row for each in block if isinstance(each, loops.CopyRow) and each.is_store], copies)
    for statement in block:
        match statement:
            case loops.For(body=body):
                made.append(replace(statement, body=_side_by_side(body, copies)))
            case loops.If(condition, then):
                made.append(loops.If(condition, _side_by_side(then, copies)))
            case loops.Reduce(accumulators, body, is_speculative):
                _add_names(statement.access.sets, copies)
                accumulators = [loops.Accumulator(*_renamed([*each], copy)) for each in accumulators for copy in copies]
                made.append(loops.Reduce(accumulators, _side_by_side(body, copies), is_speculative))
            case loops.Let() if all(symbol not in copies[0] for symbol in statement.access.reads):
                made.append(statement)  # It is the same in all iterations.
            case _:
                is_update = isinstance(statement, loops.Fold | loops.SetElement)
                _add_names(() if is_update else statement.access.sets, copies)
                made += [_renamed(statement, copy) for copy in copies]
    return made


def _add_names(variables: Iterable[Any], copies: list[Renaming]) -> None:
    for old in variables:
        for number, copy in enumerate(copies):
            copy[old] = Var(f"{old.name}_{number}", old.dtype, is_vector=old.is_vector)


def _renamed(x: Any, copy: Renaming) -> Any:
    match x:
        case loops.Statement():
            return type(x)(*_renamed(loops.fields(x), copy))
        case list():
            return [_renamed(part, copy) for part in x]
        case Expr():
            return expressions.substitute(x, copy)
        case loops.Poly():
            return expressions.substitute_size(x, copy)
    return x
