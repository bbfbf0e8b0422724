"""Keeps an input size within a range in which a branch goes one way. Unlike a pin, that lets the size change.

If the body of `if len(x) > len(self.table):` cannot be captured and the table has 512 rows, the graph serves every
`len(x)` up to 512.
"""

from __future__ import annotations

import bisect
import operator
from typing import TYPE_CHECKING

from anabranch.capture.interpreter.signals import Restart
from anabranch.capture.plan import InputKey
from anabranch.ir import Value, ops, sizes

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

ANY_INT = range(-(2**63), 2**63)
_REACH = 2**40  # A comparison that has not changed this far from the example is taken never to.
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def keep_from(m: Machine, condition: Value, truth: bool, why: str) -> None:
    """Start again with ranges in which the condition never has this truth, if the example lies in such ranges.

    They are only guesses. If the next attempt cannot decide the condition by them, it comes here for the same ones.
    """
    found: list[tuple[InputKey, range]] = []
    if m.plan.portable or not m.plan.allows_bounds or _for_example(m, condition, found) in (None, truth):
        return
    before = dict(m.plan.bounds)
    for (label, axis), new in found:
        old = m.plan.bounds.get((label, axis), ANY_INT)
        m.plan.bounds[label, axis] = both = range(max(old.start, new.start), min(old.stop, new.stop))
        if both != old:
            m.plan.pins.append((m.location, _describe(label if axis is None else f"{label}.shape[{axis}]", both), why))
    if m.plan.bounds != before:
        raise Restart


def _describe(name: str, values: range) -> str:
    low = f"{values.start} <= " if values.start > ANY_INT.start else ""
    return low + name + (f" <= {values.stop - 1}" if values.stop < ANY_INT.stop else "")


def _for_example(m: Machine, condition: Value, found: list[tuple[InputKey, range]]) -> bool | None:
    """Its truth, if comparisons of one input each decide that. The ranges in which they hold are added."""
    node = condition.node
    if condition.constant is not None or node is None:
        return condition.constant
    if node.op is ops.if_:
        taken = _for_example(m, node.operands[0], found)
        place = node.results.index(condition)
        return None if taken is None else _for_example(m, node.regions[not taken].results[place], found)
    function = node.attrs["fn"] if node.op is ops.scalar else None
    if function == "not" and node.operands[0].type.kind is bool:
        inner = _for_example(m, node.operands[0], found)
        return None if inner is None else not inner
    if function not in _COMPARISONS or any(x.type.kind is not int for x in node.operands):
        return None
    gap = node.operands[0].type.value - node.operands[1].type.value
    symbols = sizes.symbols(gap)
    if len(symbols) != 1 or (symbol := symbols.pop()) not in m.outside.pinnable:
        return None

    def side(value: int) -> tuple[bool | None, bool]:
        """Whether the comparison holds, and where: `!=` does on both sides of a value, and a range lies on only one."""
        at = sizes.substitute(gap, {symbol: value})
        if not isinstance(at, int):
            return None, False
        return getattr(operator, function)(at, 0), at < 0 and function in ("eq", "ne")

    example = m.outside.examples[symbol]
    own, lowest = side(example), int(max(sizes.lower(symbol), example - _REACH))
    down, up = range(example, lowest - 1, -1), range(example, example + _REACH)
    below, above = (bisect.bisect(way, False, key=lambda value: side(value) != own) for way in (down, up))
    start = example - below + 1 if below < len(down) else ANY_INT.start
    found.append((m.outside.pinnable[symbol], range(start, example + above if above < len(up) else ANY_INT.stop)))
    return own[0]


def symbol_within(values: range, lowest: int | None) -> sizes.Expr:
    """A new unknown in such a range, of a kind that is never below `lowest`."""
    low = lowest if values.start == ANY_INT.start else values.start
    return sizes.symbol(low, high=None if values.stop == ANY_INT.stop else values.stop - 1)
