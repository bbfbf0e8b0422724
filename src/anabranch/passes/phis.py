"""Removes the results of branches, and the carried values of loops, that always equal another value.

y = (x if c else x); f(y)    ->    f(x)
"""

from __future__ import annotations

from collections.abc import Hashable

from anabranch.ir import Module, Node, Region, Value, ops
from anabranch.ir.structure import is_undefined


class _Finder:
    def __init__(self) -> None:
        self.same: dict[Value, Value] = {}

    def resolve(self, value: Value) -> Value:
        while value in self.same:
            value = self.same[value]
        return value

    def key(self, value: Value) -> Hashable:
        value = self.resolve(value)
        # Not `value.constant`: an int that is known where it is defined may yet be undefined.
        return repr(value.node.attrs["value"]) if value.node and value.node.op is ops.const else value

    def region(self, region: Region) -> None:
        for node in region.nodes:
            for inner in node.regions:
                self.region(inner)
            if node.op is ops.if_:
                self.branch(node)
            elif node.op is ops.loop:
                self.loop(node)

    def branch(self, node: Node) -> None:
        inner = {value for region in node.regions for each in region.nodes for value in each.results}
        first: dict[Hashable, Value] = {}
        for result, *pair in zip(node.results, *(region.results for region in node.regions), strict=True):
            defined = {value for value in map(self.resolve, pair) if not is_undefined(value)}
            if len(defined) == 1 and not defined & inner:
                self.same[result] = defined.pop()
            elif first.setdefault(key := tuple(map(self.key, pair)), result) is not result:
                self.same[result] = first[key]

    def loop(self, node: Node) -> None:
        (body,) = node.regions
        first: dict[Hashable, tuple[Value, Value]] = {}
        for result, param, start, after in zip(
            node.results, body.params, node.operands[1:], body.results[1:], strict=True
        ):
            key = self.key(start), self.key(after)
            if key[1] in (key[0], param):
                self.same[result] = self.same[param] = start
            elif first.setdefault(key, (result, param))[0] is not result:
                self.same[result], self.same[param] = first[key]


def keep_results(node: Node, kept: list[bool]) -> None:
    """Narrow an `if` or a `loop` to some of its results."""

    def narrow(values: list[Value]) -> list[Value]:
        extra = len(values) - len(kept)
        return values[:extra] + [value for value, keep in zip(values[extra:], kept, strict=True) if keep]

    node.results = narrow(node.results)
    for region in node.regions:
        region.results = narrow(region.results)
    if node.op is ops.loop:
        node.operands, node.regions[0].params = narrow(node.operands), narrow(node.regions[0].params)


def remove_trivial_phis(module: Module) -> bool:
    """In place. True if there were any, and then there may be more."""
    finder = _Finder()
    for function in module.functions.values():
        finder.region(function)
    if finder.same:
        new = {value: finder.resolve(value) for value in finder.same}
        for function in module.functions.values():
            function.substitute(new)
        for node in module.walk():
            if node.op in (ops.if_, ops.loop):
                keep_results(node, [result not in new for result in node.results])
    return bool(finder.same)
