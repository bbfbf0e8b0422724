"""Which values a node reads, and where each is read for the last time."""

from __future__ import annotations

from collections.abc import Iterable

from anabranch.ir.graph import Node, Region, Value


class Reads:
    """`Node.inputs` and `Region.free_values`, remembered, so that nesting does not multiply their cost."""

    def __init__(self) -> None:
        self._free: dict[Region, list[Value]] = {}

    def of(self, node: Node) -> list[Value]:
        if not node.regions:
            return node.operands
        return [*node.operands, *(value for region in node.regions for value in self.free(region))]

    def free(self, region: Region) -> list[Value]:
        if region not in self._free:
            defined = {*region.params, *(result for node in region.nodes for result in node.results)}
            used = [value for node in region.nodes for value in self.of(node)] + region.results
            self._free[region] = [value for value in dict.fromkeys(used) if value not in defined]
        return self._free[region]

    def deaths(self, region: Region, given: Iterable[Value] = ()) -> dict[Node | Region | None, list[Value]]:
        """Where the region's own values, and those `given` to it, are last needed.

        The key is a node, the region for its results, or None for what is given and never read.
        """
        last: dict[Value, Node | Region | None] = dict.fromkeys([*given, *region.params])
        for node in region.nodes:
            last.update((value, node) for value in self.of(node) if value in last)
            last.update((value, node) for value in node.results)
        last.update((value, region) for value in region.results if value in last)
        found: dict[Node | Region | None, list[Value]] = {}
        for value, place in last.items():
            found.setdefault(place, []).append(value)
        return found
