"""Drops the snapshots of values that are used up before the next write, so that an update in place is one kernel."""

from __future__ import annotations

from collections import Counter

from anabranch.ir import Module, Region, Value, ops


def _thin(region: Region, uses: Counter[Value]) -> dict[Value, Value]:
    """Gives the operand for the result of each snapshot that it has dropped."""
    timely: Counter[Value] = Counter()  # The uses that are computed by the time of the next write.
    dropped: dict[Value, Value] = {}
    for node in reversed(region.nodes):
        is_used_up = all(timely[y] == uses[y] for y in node.results)
        if node.op is ops.snapshot:
            (x,) = node.operands
            if is_used_up and x.node is not None and x.node.op.elementwise:
                dropped[node.result] = x
            timely[x] += 1
        elif node.op is ops.size or ((node.op.elementwise or node.op.view) and is_used_up):
            timely.update(node.operands)
        elif node.op not in (ops.load, ops.check, ops.store) and node.has_effect:
            timely = Counter(node.operands if node.op is ops.overwrite else ())
    region.nodes = [node for node in region.nodes if node.op is not ops.snapshot or node.result not in dropped]
    return dropped


def thin_snapshots(module: Module) -> None:
    for function in module.functions.values():
        regions = [function, *(region for node in function.walk() for region in node.regions)]
        uses = Counter(x for node in function.walk() for x in node.operands)
        uses.update(y for region in regions for y in region.results)
        function.substitute({y: x for region in regions for y, x in _thin(region, uses).items()})
