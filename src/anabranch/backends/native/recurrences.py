"""Loops that fill a table, where each trip waits for the element that the last one wrote.

That element passes in a variable, since through memory it would arrive several cycles later. And where it is one of
several candidates for a minimum or maximum, the others are compared first, which needs no waiting.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import ctext, poly
from anabranch.backends.native.counters import Counter
from anabranch.backends.native.expressions import Expr
from anabranch.backends.native.lowering import Lowering
from anabranch.backends.native.poly import text
from anabranch.backends.native.steps import TOKEN, Block, Code
from anabranch.backends.native.tensors import Stored

_MOST_CANDIDATES = 8


def forward_stores(
    low: Lowering, body: Block, counters: Sequence[Counter], pairs: Sequence[tuple[Any, Any]], fixed: set[str]
) -> dict[str, str]:
    """`pairs` has each carried value as the body takes and gives it, and `fixed` the variables that no trip changes.

    Gives the new variables, each with the C of its value before the loop.
    """
    before: dict[str, str] = {}
    strides = {counter.name: counter.step for counter in counters}
    for taken, given in pairs:
        if not (isinstance(given, Stored) and given.whole and ("last written", given.buffer) in low.known):
            continue
        address, value = low.known["last written", given.buffer]
        rest, scales = poly.linear(address, strides.__contains__)
        if not fixed.issuperset(name for part in (rest, *scales.values()) for name in poly.variables(part)):
            continue
        data, earlier = taken.buffer.data, address - poly.dot([strides[name] for name in scales], [*scales.values()])
        name, trip = low.known.get(Expr("load", taken.dtype, detail=data, address=earlier)), _Trip(low, body)
        if name in trip.steps:
            passed, count = low.variable(ctext.NAMES[taken.dtype]), text(poly.product(taken.shape))
            before[passed] = f"{data} && (uint64_t){text(earlier)} < {count} ? {data}[{text(earlier)}] : 0"
            trip.steps[name].lines = [f"{name} = {passed};"]
            trip.compare_last(name)
            low.code(f"{passed} = {value};", pinned=True)
    return before


class _Trip:
    """The single elements that a loop's body computes outside its branches."""

    def __init__(self, low: Lowering, body: Block) -> None:
        self.low = low
        simple = (step for step in body.steps if isinstance(step, Code) and len(step.lines) == 1)
        steps = {step.lines[0].partition(" = ")[0]: step for step in simple}
        found = ((name, x) for x, name in low.known.items() if isinstance(x, Expr) and name in steps)
        self.expressions = dict(reversed(list(found)))  # The first of each name defines it.
        self.steps = {name: step for name, step in steps.items() if name in self.expressions}

    def compare_last(self, late: str) -> None:
        waiting = {late}
        for name, step in self.steps.items():
            if name == late or waiting.isdisjoint(TOKEN.findall(step.lines[0])):
                continue
            waiting.add(name)
            x = self.expressions[name]
            if x.kind in ("minimum", "maximum") and x.dtype.is_float:
                found = self._candidates(name, x.kind)
                if 2 < len(found) <= _MOST_CANDIDATES:
                    found.sort(key=lambda candidate: not waiting.isdisjoint(TOKEN.findall(candidate)))
                    while found[1:]:
                        few = found[:3]
                        found[:3] = [f"s_{x.kind[:3]}{'3' * (len(few) == 3)}_{ctext.NAMES[x.dtype]}({', '.join(few)})"]
                    step.lines = [f"{name} = {found[0]};"]

    def _candidates(self, name: str, fn: str, depth: int = 0) -> list[str]:
        """What it is the extreme of. Adding a finite number keeps the order, even with rounding."""
        x = self.expressions.get(name)
        if x is None or depth == _MOST_CANDIDATES or x.kind not in (fn, "add", "sub"):
            return [name]
        a, b = map(self.low.element, x.operands)
        if x.kind == fn:
            return self._candidates(a, fn, depth + 1) + self._candidates(b, fn, depth + 1)
        is_shift = x.operands[1].kind == "const" and math.isfinite(x.operands[1].detail)
        inner = self._candidates(a, fn, depth + 1) if is_shift else []
        return [f"({ctext.scalar(x.kind, x.dtype, x.dtype, [each, b])})" for each in inner] if inner[1:] else [name]
