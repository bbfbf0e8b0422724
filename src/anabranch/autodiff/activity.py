"""Finds the values that depend differentiably on the inputs of a gradient. Only those get an adjoint."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anabranch.autodiff.variables import copy_function
from anabranch.ir import Module, Node, Region, Value, ops
from anabranch.ir.derivatives import is_differentiable, sources


def choices(function: Region) -> dict[Value, Sequence[Value]]:
    """The values that each result of a branch, and each carried value of a loop, may be."""
    found: dict[Value, Sequence[Value]] = {}
    for node in function.walk():
        if node.op is ops.if_:
            found.update(zip(node.results, zip(*(side.results for side in node.regions), strict=True), strict=True))
        elif node.op is ops.loop:
            (body,) = node.regions
            pairs = list(zip(node.operands[1:], body.results[1:], strict=True))
            found.update(zip([*body.params, *node.results], pairs * 2, strict=True))
    return found


class Activity:
    """A forward data-flow analysis. Each function that an active value enters is copied, for the caller to alter."""

    def __init__(self, module: Module, nodes: Sequence[Node], seeds: Iterable[Value]) -> None:
        self.module = module
        self.values = {seed for seed in seeds if is_differentiable(seed.type)}
        self.copies: dict[str, str] = {}
        count = -1
        while count != len(self.values):
            count = len(self.values)
            self.visit(nodes)
            for name in list(self.copies.values()):
                self.visit(module.functions[name].nodes)

    def __contains__(self, value: Value) -> bool:
        return value in self.values

    def callee(self, node: Node) -> Region:
        name = node.attrs["callee"]
        if name not in self.copies:
            self.copies[name] = copy = copy_function(self.module, name)
            self.copies[copy] = copy
        return self.module.functions[self.copies[name]]

    def flow(self, origins: Sequence[Value], targets: Sequence[Value]) -> None:
        self.values.update(target for origin, target in zip(origins, targets, strict=True) if origin in self.values)

    def visit(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op is ops.if_:
                for region in node.regions:
                    self.visit(region.nodes)
                    self.flow(region.results, node.results)
            elif node.op is ops.loop:
                (body,) = node.regions
                self.flow(node.operands[1:], body.params)
                self.visit(body.nodes)
                self.flow(body.results[1:], body.params)
                self.flow(body.params, node.results)
            elif self.values.isdisjoint(sources(node)):
                continue
            elif node.op in (ops.call, ops.checkpoint):
                self.flow(node.operands, self.callee(node).params)
                self.flow(self.callee(node).results, node.results)
            else:
                self.values.update(result for result in node.results if is_differentiable(result.type))
