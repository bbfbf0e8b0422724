"""Store forwarding: what one iteration stores and the next one loads passes in a variable, some cycles sooner.

    while going:  # i from 1 by 1                   passed: float32 = m0[i - 1]    (if that is in range)
        x: float32 = m0[i - 1]                      while going:
        ...                                   ->        x: float32 = passed
        m1[i] = y                                       ...
        ..., data m0, i = ..., m1, i + 1                ..., passed = ..., y

Where that element is one of several candidates for a minimum or maximum, the others are compared first, since they
need no waiting.
"""

from __future__ import annotations

import math
from dataclasses import replace

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Buffer, Expr, Var, affine, apply, expressions
from anabranch.ir import DType

_MOST_CANDIDATES = 8


def forward_stores(function: Block, program: loops.Program) -> None:
    for block in loops.all_blocks(function):
        for loop in [statement for statement in block if isinstance(statement, loops.While) and statement.inductions]:
            for carried in loop.carried:
                block[block.index(loop) : block.index(loop)] = _forward(loop, carried, program)


def _last_store(loop: loops.While, carried: Buffer) -> loops.Store | None:
    """The store that completes the buffer which the next iteration gets, if every iteration makes it."""
    *body, last = loop.body
    given = dict(last.pairs).get(loops.Data(carried)) if isinstance(last, loops.Assign) else None
    if not isinstance(given, loops.Pointer) or given.offset != 0:
        return None
    writer = next((statement for statement in reversed(body) if given.buffer in loops.written_in([statement])), None)
    return writer if isinstance(writer, loops.Store) and writer.value.kind in ("const", "var", "index") else None


def _forward(loop: loops.While, carried: Buffer, program: loops.Program) -> Block:
    """Changes the loop, and gives the statements that must come before it."""
    store, steps = _last_store(loop, carried), {each.variable: each.step for each in loop.inductions}
    if store is None or carried.length is None:
        return []
    rest, scales = affine.linear(store.address, steps.__contains__)
    others = [atom for part in (rest, *scales.values()) for atom in affine.atoms(part)]
    if not loops.written_in(loop.body).isdisjoint(others):
        return []
    earlier = store.address - affine.dot([steps[counter] for counter in scales], [*scales.values()])
    load, last = expressions.load(carried, earlier), loop.body[-1]
    reader = next((each for each in loop.body if isinstance(each, loops.Let) and each.value is load), None)
    if reader is None or not isinstance(last, loops.Assign):
        return []
    passed = program.variable(load.dtype)
    loop.body[loop.body.index(reader)] = replace(reader, value=passed)
    loop.body[-1] = replace(last, pairs=[*last.pairs, (passed, store.value)])
    _compare_last(loop.body, reader.variable)
    is_there = expressions.all_of(Expr("defined", DType.bool, detail=carried), apply("inside", earlier, carried.length))
    return [loops.Let(passed, expressions.const(0, load.dtype)), loops.If(is_there, [loops.Assign([(passed, load)])])]


def _compare_last(body: Block, late: Var) -> None:
    values: dict[Expr, Expr] = {each.variable: each.value for each in body if isinstance(each, loops.Let)}
    waiting: set[loops.Symbol] = {late}
    for place, each in enumerate(body):
        if not isinstance(each, loops.Let) or waiting.isdisjoint(each.access.reads):
            continue
        waiting.add(each.variable)
        fn = each.value.kind
        found = _candidates(each.variable, fn, values) if fn in ("minimum", "maximum") else []
        if each.value.dtype.is_float and 2 < len(found) <= _MOST_CANDIDATES:
            found.sort(key=lambda candidate: not waiting.isdisjoint(expressions.walk([candidate])))
            while found[1:]:
                found[:3] = [loops.operation(fn, *found[:3])]
            body[place] = replace(each, value=found[0])


def _candidates(x: Expr, fn: str, values: dict[Expr, Expr], depth: int = 0) -> list[Expr]:
    """What it is the extreme of. Adding a finite number keeps the order, even with rounding."""
    value = values.get(x, x)
    if depth == _MOST_CANDIDATES or value.kind not in (fn, "add", "sub"):
        return [x]
    if value.kind == fn:
        return [found for operand in value.operands for found in _candidates(operand, fn, values, depth + 1)]
    first, shift = value.operands
    inner = _candidates(first, fn, values, depth + 1) if shift.kind == "const" and math.isfinite(shift.detail) else []
    return [loops.operation(value.kind, each, shift) for each in inner] if inner[1:] else [x]
