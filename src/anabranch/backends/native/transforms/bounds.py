"""Bounds check elimination: drops the checks of indices and of overflow that range analysis proves.

while going:  # i from 0 by 1, below 8
    check inside(i, 8) else raise(...)          while going:  # i from 0 by 1, below 8
    x: float32 = m0[i]                    ->        x: float32 = m0[i]
    ...                                             ...
"""

from __future__ import annotations

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Expr

Replacements = dict[loops.Statement, frozenset[loops.Statement]]


def eliminate_checks(function: Block, program: loops.Program) -> None:
    _eliminate(function, loops.Ranges(), {})


def reorder_after(statement: loops.Statement, replaced: Replacements) -> None:
    """Make a statement come after what stands in for the checks that are gone."""
    if any(check in replaced for check in statement.after):
        statement.after = frozenset().union(*(replaced.get(check, {check}) for check in statement.after))


def _eliminate(block: Block, ranges: loops.Ranges, gone: Replacements) -> None:
    for statement in block:
        reorder_after(statement, gone)
        match statement:
            case loops.Assume(condition) if condition.kind == "natural":
                ranges.naturals.add(condition.address)
                gone[statement] = statement.after
            case loops.Check(condition) if _is_proved(condition, ranges):
                gone[statement] = statement.after
            case loops.Barrier([]) if len(statement.after) <= loops.Barrier.MOST_CHECKS:
                gone[statement] = statement.after
        for inner in statement.blocks:
            _eliminate(inner, ranges.inside(statement.inductions if isinstance(statement, loops.While) else ()), gone)
    block[:] = [statement for statement in block if statement not in gone]


def _is_proved(condition: Expr, ranges: loops.Ranges) -> bool:
    if (found := loops.margins(condition)) is None:
        return False
    if condition.kind == "inside":
        return all(map(ranges.is_natural, found))
    # Whatever is at least 0, or at most the limit of a counter, is also clear of that end of the ints.
    result = found[0] - 2**63
    ceilings = [2**63 - 1, *(last + 1 for _, last in ranges.spans.values())]
    has_floor = ranges.is_natural(result) or ranges.is_natural(found[0])
    return has_floor and any(ranges.is_natural(ceiling - result) for ceiling in ceilings)
