"""Loop versioning: a short innermost loop makes its checks once, before it begins, and then runs a copy without them.

An index that is linear in a counter stays in range if it is so at both ends of the counter's span. If the test fails,
the loop runs as it was, and so fails in the right iteration or wraps its index.

    while going:  # i from 0 by 1, below n          if natural(m - n):
        check inside(i, m) else raise(...)    ->        while going: ...    (without the check)
        ...                                         else:
                                                        while going: ...    (with it)
"""

from __future__ import annotations

from dataclasses import replace

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Size, Var, affine, expressions
from anabranch.backends.native.transforms.bounds import reorder_after

_MOST_STATEMENTS = 200
_LIGHT_COST, _LIGHT_BYTES = 20, 32  # Beside more nanoseconds of a kernel, or a larger result, checks do not matter.
_LARGEST_SCALE = 2**31  # So that no sum leaves 128 bits.


def version_loops(function: Block, program: loops.Program) -> None:
    for block in loops.all_blocks(function):
        block[:] = [_versioned(each) if isinstance(each, loops.While) and _is_light(each) else each for each in block]


def _is_light(loop: loops.While) -> bool:
    inside = list(loops.walk(loop.body))
    has_span = any(each.limits for each in loop.inductions)
    return has_span and len(inside) <= _MOST_STATEMENTS and not any(map(_is_heavy, inside))


def _is_heavy(statement: loops.Statement) -> bool:
    if any(not isinstance(buffer.size, int) or buffer.size > _LIGHT_BYTES for buffer in statement.allocates):
        return True
    if isinstance(statement, loops.Call):
        return statement.is_timed or statement.routine.library is None
    return isinstance(statement, loops.While) or (isinstance(statement, loops.Launch) and statement.cost > _LIGHT_COST)


def _versioned(loop: loops.While) -> loops.Statement:
    copier = _Copier(loop)
    fast = replace(loop, body=copier.block(loop.body, True))
    if not copier.conditions:
        return loop
    test = expressions.all_of(*map(expressions.natural, copier.conditions))
    return loops.If(test, [fast], [loop], **loop.origin)


class _Copier:
    """Copies a loop's body without its checks, and collects the sizes that must not be negative in their place."""

    def __init__(self, loop: loops.While) -> None:
        self.conditions: dict[Size, None] = {}
        self.written, self.spans = loops.written_in(loop.body), loops.Ranges().inside(loop.inductions).spans
        self.counted: set[loops.Symbol] = {
            each.variable for each in loop.inductions
        }  # What follows from counters alone.
        self.replaced: dict[loops.Statement, frozenset[loops.Statement]] = {}

    def block(self, block: Block, may_drop: bool) -> Block:
        copies = []
        for statement in block:
            copy = self.statement(statement, may_drop)
            reorder_after(copy, self.replaced)
            margins = loops.margins(copy.condition) if may_drop and isinstance(copy, loops.Check) else None
            if margins and self.requires(*margins):
                self.replaced[statement] = copy.after
            else:
                self.replaced[statement] = frozenset([copy])
                copies.append(copy)
        return copies

    def statement(self, statement: loops.Statement, may_drop: bool) -> loops.Statement:
        match statement:
            case loops.If(_, then, otherwise):
                # A test of a counter may be just what keeps an index in range, so that the copy would never run.
                may_drop &= self.counted.isdisjoint(statement.access.reads)
                return replace(statement, then=self.block(then, may_drop), otherwise=self.block(otherwise, may_drop))
            case loops.Try(_, body):
                return replace(statement, body=self.block(body, may_drop))
            case loops.Let(variable, value):
                if value.kind != "load" and not self.counted.isdisjoint(statement.access.reads):
                    self.counted.add(variable)
                if may_drop and value.kind == "wrap" and self.requires(place := expressions.as_size(value.operands[0])):
                    self.spans[variable] = place, place
                    return replace(statement, value=value.operands[0])
        return replace(statement)

    def requires(self, *sizes: Size) -> bool:
        """Whether a test before the loop can tell that none of these is ever negative. If so, it will be made."""
        bounds = [affine.least(size, self.spans) for size in sizes]
        if not all(map(self._can_be_tested, bounds)):
            return False
        self.conditions.update(dict.fromkeys(bound for bound in bounds if not isinstance(bound, int)))
        return True

    def _can_be_tested(self, bound: Size) -> bool:
        if isinstance(bound, int):
            return bound >= 0
        is_invariant = all(isinstance(atom, Var) and atom not in self.written for atom in affine.atoms(bound))
        is_small = (
            len(atoms) <= 1 and abs(scale) < (_LARGEST_SCALE if atoms else 2**100) for atoms, scale in bound.terms
        )
        return is_invariant and all(is_small)
