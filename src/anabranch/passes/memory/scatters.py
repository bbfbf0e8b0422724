"""Finds the writes that change only some elements of their target.

`x[i] = v`, `x.scatter_(...)` and `x.masked_fill_(...)` are captured as a write of all of `x`:

    y = index_put(x, v, i)
    write(x, y)

Eager stores only the chosen elements, which another thread, and the clock, can tell.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from anabranch.ir import Module, Node, Region, Value, ops

_RESHAPES = (ops.reshape, ops.unsqueeze, ops.expand)  # An `expand` that added elements would make the write fail.


class Scatter(NamedTuple):
    """`node` is an `index_put` or a `where`. It works on `reshaped`, a reshape of the target, in `order`."""

    write: Node
    node: Node
    reshaped: Value
    order: tuple[int, ...]


def _without(value: Value, passed: tuple[object, ...], stop: Value | None = None) -> tuple[Value, list[Node]]:
    """What the value is made from by these views, and their nodes, the last first."""
    nodes = []
    while value is not stop and value.node is not None and value.node.op in passed:
        nodes.append(value.node)
        value = value.node.operands[0]
    return value, nodes


def _order(rank: int, permutes: list[Node]) -> tuple[int, ...]:
    order = tuple(range(rank))
    for node in reversed(permutes):
        order = tuple(order[axis] for axis in node.attrs["dims"])
    return order


def _match(write: Node, uses: Counter[Value], since: set[Node]) -> Scatter | None:
    """`since` are the nodes of its region after the last one that may have written anything."""
    target, value = write.operands[:2]
    value, reshapes = _without(value, _RESHAPES)
    value, after = _without(value, (ops.permute,))
    node = value.made_by(ops.index_put, ops.where)
    if node not in since or any(uses[each.result] > 1 for each in (*reshapes, *after, node)):
        return None
    reshaped, before = _without(node.operands[0 if node.op is ops.index_put else 2], (ops.permute,), target)
    if _without(reshaped, (*_RESHAPES, ops.detach), target)[0] is not target or reshaped.rank != value.rank:
        return None
    if _order(value.rank, after + before) != tuple(range(value.rank)) or (
        node.op is ops.where and node.operands[1].rank
    ):
        return None
    return Scatter(write, node, reshaped, _order(value.rank, before))


def _search(region: Region, uses: Counter[Value]) -> Iterator[Scatter]:
    since: set[Node] = set()
    for node in region.nodes:
        if node.op is ops.write and (found := _match(node, uses, since)):
            yield found
        for inner in node.regions if node.op is not ops.probe else ():
            yield from _search(inner, uses)
        if node.has_effect:
            since.clear()
        since.add(node)


def find_scatters(module: Module) -> list[Scatter]:
    regions = [*module.functions.values(), *(region for node in module.walk() for region in node.regions)]
    uses = Counter(x for node in module.walk() if node.op is not ops.size for x in node.operands)
    uses.update(x for region in regions for x in region.results)
    return [found for function in module.functions.values() for found in _search(function, uses)]
