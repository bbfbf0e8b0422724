"""Works out at run time whether a result depends on an input that needs a gradient: eager's `requires_grad`.

It is exact through branches and loops. A list has one answer for all its items, and a call one for all its results.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from anabranch.autodiff.activity import Activity, sources
from anabranch.ir import BOOL, Node, Region, Value, as_value, current, ops


class Tracker:
    """Adds the bools to a function. Most are constant, and optimisation removes those again."""

    def __init__(self, active: Activity, inputs: Sequence[Value]) -> None:
        self.active = active
        self.flags: dict[Value, Any] = dict.fromkeys(inputs, True)

    def region(self, region: Region, results: Sequence[Value]) -> None:
        """Append the flags of `results` to the region's results."""
        nodes, region.nodes = region.nodes, []
        with current().inside(region, closed=True):
            for node in nodes:
                self.node(node)
                region.nodes.append(node)
            region.results += [as_value(self.flags.get(value, False)) for value in results]

    def node(self, node: Node) -> None:
        places = [place for place, result in enumerate(node.results) if result in self.active]
        if not places:
            return
        if node.op is ops.if_:
            for side in node.regions:
                self.region(side, [side.results[place] for place in places])
        elif node.op is ops.loop:
            (body,) = node.regions
            for place in places:
                node.operands.append(as_value(self.flags.get(node.operands[place + 1], False)))
                body.params.append(Value(BOOL))
                self.flags[body.params[place]] = body.params[-1]
            self.region(body, [body.results[place + 1] for place in places])
        else:
            flag = functools.reduce(operator.or_, (self.flags.get(x, False) for x in sources(node)))
            self.flags.update((node.results[place], flag) for place in places)
            return
        for place in places:
            node.results.append(Value(BOOL, node))
            self.flags[node.results[place]] = node.results[-1]
