"""The counters of a loop, whose spans rule out many checks of an index or of an overflow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.backends.native.hopes import Hopes
from anabranch.backends.native.lowering import Lowering
from anabranch.backends.native.poly import Size, text
from anabranch.ir import Node, Value, ops, sizes

_LIGHT_NODES, _LIGHT_ELEMENTS = 150, 4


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


def exact_trips(loop: Node) -> int | None:
    """Of a loop that counts between two constants, and has no other way out."""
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
    """For each carried value that is an int, the constant by which every trip changes it, or else 0."""
    pairs = zip(*(map(_fact, row) for row in _carried(loop)[1:]), strict=True)
    changes = (None if None in pair else pair[1] - pair[0] for pair in pairs)
    return [change if isinstance(change, int) else 0 for change in changes]


def _carried(loop: Node) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
    """The values before the loop, at the start of a trip, and at its end."""
    return loop.operands[1:], loop.regions[0].params, loop.regions[0].results[1:]


def find(low: Lowering, loop: Node, carried: Sequence[Any]) -> list[Counter]:
    """Before the loop's body is lowered, so that `low.values` has only what comes from outside."""
    (region,), found = loop.regions, []
    for initial, _, result, step, x in zip(*_carried(loop), steps(loop), carried, strict=True):
        first, following = _fact(initial), _fact(result)
        if first is None or step <= 0:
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


def declare(low: Lowering, loop: Node, counters: Sequence[Counter], fixed: set[str]) -> Hopes | None:
    """Tell the checks in the body. `fixed` has the variables that no trip changes."""
    spans = {each.name: (each.start, each.limits[0] - 1) for each in counters if each.limits}
    low.known["spans"] = {**low.known.get("spans", {}), **spans}
    low.known["hopes"] = Hopes(low.variable("b8"), fixed, spans) if spans and _is_light(loop) else None
    return low.known["hopes"]


def _is_light(loop: Node) -> bool:
    """Whether it only works on a few elements at a time, so that checks are much of its work."""
    nodes = list(loop.regions[0].walk())
    if len(nodes) > _LIGHT_NODES or any(node.op in (ops.loop, ops.call) for node in nodes):
        return False
    made = (x for node in nodes if node.op not in (ops.select, ops.update, ops.if_) for x in node.results)
    shapes = (x.type.shape for x in made if x.is_tensor)
    return all(all(isinstance(n, int) for n in shape) and math.prod(shape) <= _LIGHT_ELEMENTS for shape in shapes)
