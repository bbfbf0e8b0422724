"""Finds the induction variables of a loop: the ints that each iteration changes by a constant, and their limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import Node, Value, ops, sizes


def _limits(condition: Value, number: Any) -> list[Value] | None:
    """Values that a number is less than if the condition is true. None if it never is."""
    node = condition.node
    if condition.constant is False:
        return None
    if node is not None and node.op is ops.if_:
        sides = (_limits(side.results[node.results.index(condition)], number) for side in node.regions)
        possible = [found for found in sides if found is not None]
        return [limit for limit in possible[0] if all(limit in side for side in possible)] if possible else None
    fn = node.attrs["fn"] if node is not None and node.op is ops.scalar else None
    if node is not None and fn == "and":
        return [limit for operand in node.operands for limit in _limits(operand, number) or ()]
    return [node.operands[1]] if node is not None and fn == "lt" and _fact(node.operands[0]) == number else []


def _fact(value: Value) -> Any:
    return value.type.value if value.is_scalar and value.type.kind is int else None


def exact_count(loop: Node) -> int | None:
    """The iterations of a loop that counts between two constants, and has no other way out."""
    (region,) = loop.regions
    test = region.results[0].made_by(ops.scalar)
    if loop.operands[0].constant is not True or test is None or test.attrs["fn"] != "lt":
        return None
    tested, limit = map(_fact, test.operands)
    for first, now, following in zip(*(map(_fact, row) for row in _carried(loop)), strict=True):
        if isinstance(first, int) and isinstance(limit, int) and now is not None and following == tested == now + 1:
            return max(1, limit - first)
    return None


def steps(loop: Node) -> list[int]:
    """For each carried value that is an int, the constant by which every iteration changes it, or else 0."""
    pairs = zip(*(map(_fact, row) for row in _carried(loop)[1:]), strict=True)
    changes = (None if None in pair else pair[1] - pair[0] for pair in pairs)
    return [change if isinstance(change, int) else 0 for change in changes]


def _carried(loop: Node) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
    """The values before the loop, at the start of an iteration, and at its end."""
    return loop.operands[1:], loop.regions[0].params, loop.regions[0].results[1:]


def limits(loop: Node, place: int) -> list[Value]:
    """Values that a carried int is less than at the start of every iteration, the first one too."""
    first, _, following = (_fact(row[place]) for row in _carried(loop))
    if first is None:
        return []
    at_first = [_fact(limit) for limit in _limits(loop.operands[0], first) or ()]
    later = ((limit, _fact(limit)) for limit in _limits(loop.regions[0].results[0], following) or ())
    return [limit for limit, fact in later if fact is not None and (fact in at_first or sizes.less(first, fact))]
