"""Splits a costly branch in two where only its end depends on an earlier branch, so that their work can overlap.

    if wanted:                               if wanted:
        out[rows] = expert(x[rows])    ->        y = expert(x[rows])
                                             if wanted:
                                                 out[rows] = y

A whole branch is one task. With one such branch for each expert, only the updates of `out` then have to take turns.
Work only moves past nodes that cannot fail and have no effect, so the new order cannot be seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import Module, Node, Region, Value, ops, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import loosen
from anabranch.passes.masked_updates import is_in_range
from anabranch.schedule.cost import node_cost
from anabranch.schedule.stages import LIGHT_COST, WORTHWHILE_SAVING

Cut = tuple[int, list[Node]]  # A side of a branch, and those of its nodes that go first.


def _may_wait(node: Node) -> bool:
    if node.op is ops.index and len(node.operands) == 2:
        return is_in_range(node.operands[1], node.operands[0].type.shape[0])
    return not (node.fallible or node.regions or node.has_effect)


def _early_work(side: Region, waited_for: set[Value]) -> list[Node]:
    """The nodes that need not wait, up to the last costly one. Nothing if they save too little."""
    early, late = [], set(waited_for)
    for node in side.nodes:
        if late.isdisjoint(node.inputs()) and not node.has_effect:
            early.append(node)
        elif _may_wait(node):
            late.update(node.results)
        else:
            break
    while early and node_cost(early[-1]) <= LIGHT_COST:
        early.pop()
    return early if sum(map(node_cost, early)) > WORTHWHILE_SAVING else []


def _cuts(region: Region) -> dict[Node, Cut]:
    cuts: dict[Node, Cut] = {}
    late: set[Value] = set()  # What waits for a costly branch.
    for node in region.nodes:
        waits = bool(late) and not late.isdisjoint(node.inputs())
        if node.op is ops.if_ and waits and node.operands[0] not in late:
            for side, inner in enumerate(node.regions):
                if early := _early_work(inner, late):
                    cuts[node] = side, early
        if waits or (node.op is ops.if_ and node_cost(node) > WORTHWHILE_SAVING):
            late.update(node.results)
        for inner in node.regions:
            cuts |= _cuts(inner)
    return cuts


class _Cutter(Rewriter):
    def __init__(self, source: Module, cuts: dict[Node, Cut]) -> None:
        super().__init__(source)
        self.cuts = cuts

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node not in self.cuts:
            return super().node(node, operands)
        (side, early), sides = self.cuts[node], list(node.regions)
        rest = [each for each in sides[side].nodes if each not in early]
        constants = [each for each in early if each.op in (ops.const, ops.constant)]
        sides[side] = Region([], [*constants, *rest], sides[side].results)
        needed = set(sides[side].free_values())
        passed = [result for each in early for result in each.results if result in needed]
        first = [
            lambda: self.region(Region([], early, passed)),
            lambda: [ops.undefined(type=loosen(value.type)) for value in passed],
        ]
        self.bind(passed, structure.branch(operands[0], first[side], first[1 - side]))
        return structure.branch(operands[0], lambda: self.region(sides[0]), lambda: self.region(sides[1]))


def split_branches(module: Module) -> Module:
    cuts = _cuts(module.main)
    return _Cutter(module, cuts).run() if cuts else module
