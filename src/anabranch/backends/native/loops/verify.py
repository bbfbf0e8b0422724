"""Checks that a program is well formed. The tests run this on every program, before and after the passes."""

from __future__ import annotations

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Expr, Var, affine, expressions
from anabranch.backends.native.loops.printer import block_text
from anabranch.ir import DType

_IN_PROCEDURES = (
    loops.Let,
    loops.Assign,
    loops.Store,
    loops.For,
    loops.If,
    loops.Reduce,
    loops.Fold,
    loops.CopyRow,
    loops.SetElement,
    loops.Assume,
    loops.Call,
)
_ONLY_IN_PROCEDURES = (loops.For, loops.Reduce, loops.Fold, loops.CopyRow, loops.SetElement)
_ELEMENTWISE = expressions.FAST | expressions.SLOW


class InvalidLoopIR(AssertionError):
    """A bug in a rule or in a pass."""


def verify(program: loops.Program) -> None:
    for procedure in program.procedures:
        _block(procedure.body, set(procedure.parameters), True)
    for body in program.functions.values():
        _block(body, set(), False)
        seen: set[loops.Statement] = set()
        for statement in loops.walk(body):
            _insist(statement, statement not in seen, "it stands in two places")
            _insist(statement, statement.after <= seen, "it must come after a check that is not before it")
            seen.add(statement)


def _insist(statement: loops.Statement, condition: object, complaint: str) -> None:
    if not condition:
        raise InvalidLoopIR(f"{complaint}:\n{block_text([statement])}")


def _block(block: Block, defined: set[loops.Symbol], in_procedure: bool) -> set[loops.Symbol]:
    """Gives what is defined at its end."""
    for statement in block:
        access = statement.access
        fits = isinstance(statement, _IN_PROCEDURES) if in_procedure else not isinstance(statement, _ONLY_IN_PROCEDURES)
        _insist(statement, fits and not (in_procedure and statement.may_fail), "it cannot stand here")
        defined.update(statement.allocates)
        for symbol in (*access.reads, *access.takes, *access.borrows, *access.changes):
            is_axis = isinstance(symbol, Var) and symbol.role is loops.Role.AXIS and not in_procedure
            _insist(statement, is_axis or symbol in defined, f"{symbol.name} is not defined, or has been released")
        _types(statement)
        defined -= {statement.buffer} if isinstance(statement, loops.Release) else statement.moves
        defined.update(access.sets, access.fills)
        if isinstance(statement, loops.Parallel):
            for task in statement.tasks:
                _block(task.body, defined, in_procedure)
        elif isinstance(statement, loops.If):
            ends = [_block(side, set(defined), in_procedure) for side in statement.blocks]
            defined.clear()
            defined |= ends[0] & ends[1]
        elif statement.blocks:
            end = _block(statement.blocks[0], set(defined), in_procedure)
            _insist(statement, defined <= end, "its body releases what came from outside")
            defined.update(each.row for each in loops.walk(statement.blocks[0]) if isinstance(each, loops.SetElement))
    return defined


def _types(statement: loops.Statement) -> None:
    match statement:
        case loops.Let(variable, value) | loops.Fold(variable, _, value):
            _insist(statement, _type(variable) == _type(value), "the value has another type than its variable")
        case loops.Assign(pairs):
            numbers = [(x, expressions.as_expr(y)) for x, y in pairs if isinstance(x, Var)]  # type: ignore[arg-type]
            _insist(statement, all(_type(x) == _type(y) for x, y in numbers), "a value has another type than its place")
        case loops.Store(buffer, _, value, lanes=lanes):
            _insist(statement, _type(value) == (buffer.dtype, lanes is not None), "the buffer takes another type")
        case loops.If(condition) | loops.While(condition) | loops.Check(condition):
            _insist(statement, _type(condition) == (DType.bool, False), "the condition is not a bool")
        case loops.Kernel(axes, outputs):
            free = frozenset().union(*(x.free for x in loops.roots(outputs)))
            _insist(statement, free <= dict(axes).keys(), "it uses an axis that it lacks")
            for output in outputs:
                _types(output)
        case loops.Launch(procedure, arguments, results):
            wanted = [each.dtype for each in (*procedure.parameters, *(value for _, value in procedure.results))]
            given = [x.buffer if isinstance(x, loops.OnBuffer) else x for x in (*arguments, *results)]
            agree = all(getattr(x, "dtype", dtype) is dtype for x, dtype in zip(given, wanted, strict=False))
            _insist(statement, agree and len(given) == len(wanted), "the procedure takes other arguments")
    for expr in expressions.walk(x for x in statement.operands() if isinstance(x, Expr)):
        operands = expr.operands[1:] if expr.kind == "where" else expr.operands
        agree = expr.kind not in _ELEMENTWISE or len({*map(_type, operands)}) == 1
        _insist(statement, agree, f"{expr.kind} mixes types")
        factors = {*map(_type, affine.atoms(expr.address))}
        _insist(statement, factors <= {(DType.int64, False)}, "an address is no int")


def _type(expr: Expr) -> tuple[DType, bool]:
    return expr.dtype, expr.is_vector
