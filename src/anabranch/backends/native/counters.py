"""What follows from a loop's counter: checks that cannot fail, and elements that the last trip has just written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.backends.native import ctext, poly
from anabranch.backends.native.expressions import Expr
from anabranch.backends.native.lowering import Lowering
from anabranch.backends.native.poly import Size, text
from anabranch.backends.native.steps import Block, Code
from anabranch.backends.native.tensors import Stored
from anabranch.ir import Node, Value, ops, sizes


@dataclass
class Counter:
    """A carried int that grows by `step` on each trip. Inside the body it is less than each of `limits`."""

    name: str
    start: Size
    step: int
    limits: list[Size]

    @property
    def trips(self) -> int | None:
        """At most."""
        spans = [span for limit in self.limits if isinstance(span := limit - self.start, int)]
        return max(0, -(-min(spans) // self.step)) if spans else None


def _limits(condition: Value, number: Any) -> set[Value] | None:
    """Values that a number is less than if the condition is true. None if it never is."""
    node = condition.node
    if condition.constant is False:
        return None
    if node is not None and node.op is ops.if_:
        sides = (_limits(side.results[node.results.index(condition)], number) for side in node.regions)
        possible = [found for found in sides if found is not None]
        return set.intersection(*possible) if possible else None
    fn = node.attrs["fn"] if node is not None and node.op is ops.scalar else None
    if node is not None and fn == "and":
        return set().union(*(_limits(operand, number) or () for operand in node.operands))
    return {node.operands[1]} if node is not None and fn == "lt" and _fact(node.operands[0]) == number else set()


def _fact(value: Value) -> Any:
    return value.type.value if value.is_scalar and value.type.kind is int else None


def find(low: Lowering, loop: Node, carried: Sequence[Any]) -> list[Counter]:
    """Before the loop's body is lowered, so that `low.values` has only what comes from outside."""
    (region,), found = loop.regions, []
    for param, initial, result, x in zip(region.params, loop.operands[1:], region.results[1:], carried, strict=True):
        first, now, following = map(_fact, (initial, param, result))
        if None in (first, now, following) or not isinstance(step := following - now, int) or step <= 0:
            continue
        at_first = [_fact(limit) for limit in _limits(loop.operands[0], first) or ()]
        limits = [
            fact if isinstance(fact, int) else low.known.get(fact, low.values[limit])
            for limit in _limits(region.results[0], following) or ()
            if (fact := _fact(limit)) is not None and (isinstance(fact, int) or limit in low.values)
            if fact in at_first or sizes.less(first, fact)
        ]
        found.append(Counter(text(x), low.values[initial], step, sorted(limits, key=text)))
    return found


def declare(low: Lowering, counters: Sequence[Counter]) -> None:
    """Tell the checks in the body."""
    spans = {each.name: (each.start, each.limits[0] - 1) for each in counters if each.limits}
    low.known["spans"] = {**low.known.get("spans", {}), **spans}


def forward_stores(
    low: Lowering, body: Block, counters: Sequence[Counter], pairs: Sequence[tuple[Any, Any]], fixed: set[str]
) -> list[str]:
    """Where a trip reads the element that the last one wrote, such as a table's left neighbour, let a variable pass it.

    Through memory it would arrive several cycles later. `pairs` has each carried value as the body takes and gives it,
    and `fixed` the variables that no trip changes. Gives the lines that must run before the loop.
    """
    before = []
    loads = [(x, name) for x, name in low.known.items() if isinstance(x, Expr) and x.kind == "load"]
    by_name = {counter.name: counter for counter in counters}
    for taken, given in pairs:
        if not (isinstance(given, Stored) and given.whole and ("last written", given.buffer) in low.known):
            continue
        address, value = low.known["last written", given.buffer]
        rest, scales = poly.linear(address, by_name.__contains__)
        if not fixed.issuperset(name for part in (rest, *scales.values()) for name in poly.variables(part)):
            continue
        back = poly.dot([by_name[name].step for name in scales], list(scales.values()))
        first = text(address - back)
        for load, name in loads:
            line = f"{name} = {load.detail}[{text(load.address)}];"
            reader = next((step for step in body.steps if isinstance(step, Code) and step.lines == [line]), None)
            if reader and load.detail == taken.buffer.data and load.address == address - back:
                passed, count = low.variable(ctext.NAMES[load.dtype]), text(poly.product(taken.shape))
                before.append(f"{passed} = {load.detail} && (uint64_t){first} < {count} ? {load.detail}[{first}] : 0;")
                reader.lines = [f"{name} = {passed};"]
                low.code(f"{passed} = {value};", pinned=True)
    return before
