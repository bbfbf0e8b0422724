"""Builds a module again, node by node. Types are inferred afresh, so what a rewrite learns reaches later nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anabranch.ir import ops, sizes, structure
from anabranch.ir.builder import Builder, current
from anabranch.ir.graph import Module, Node, Region, Value
from anabranch.ir.op import CertainFailure, as_value
from anabranch.ir.types import Type, dims, loosen, map_dims


class Rewriter:
    """Copies a module, which stays as it is. Override `node` to emit something else for a node."""

    def __init__(self, source: Module) -> None:
        self.source = source
        self.new: dict[Value, Value] = {}
        self.loops: dict[Node, structure.Varying] = {}
        self._facts: dict[sizes.Expr, sizes.Dim] = {}  # What the old sizes have become, but for those of `_bound`.
        self._bound: list[tuple[Value, Value]] = []

    def run(self, main_types: Sequence[Type] | None = None) -> Module:
        with Builder() as builder:
            for name, old in self.source.functions.items():
                types = main_types if name == "main" and main_types is not None else [p.type for p in old.params]
                types = list(map(self.parameter, types))
                made = structure.function(name, types, lambda *params, old=old: self.region(old, params))
                for param, original in zip(made.params, old.params, strict=True):
                    param.name = original.name
        return builder.module

    def parameter(self, type_: Type) -> Type:
        """The new type of a function's parameter."""
        return type_

    def region(self, region: Region, arguments: Sequence[Value] = ()) -> list[Value]:
        """Emit the nodes of `region` into the current one, and give its results."""
        builder, new = current(), self.new
        outer = builder.location
        self.bind(region.params, arguments)
        for node in region.nodes:
            builder.location = node.location
            try:
                results = self.node(node, [new[operand] for operand in node.operands])
            except CertainFailure as failure:
                structure.require(False, failure.kind, str(failure))
                results = [self.placeholder(result) for result in node.results]
            self.bind(node.results, results)
        builder.location = outer
        return [new[result] for result in region.results]

    def bind(self, old: Sequence[Value], new: Sequence[Any]) -> None:
        for before, after in zip(old, new, strict=True):
            self.new[before] = value = as_value(after)
            self._bound.append((before, value))

    def translated(self, type_: Type) -> Type:
        """For the types that attributes hold."""
        for old, new in self._bound:
            if not old.is_list and not structure.is_undefined(old):
                self._facts.update(zip(dims(old.type), dims(new.type), strict=False))
        self._bound.clear()
        return map_dims(type_, lambda dim: dim if isinstance(dim, int) else self._facts.get(dim))

    def placeholder(self, old: Value) -> Any:
        """What stands for a result of a node that always fails."""
        return ops.undefined(type=loosen(old.type))

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        """The new results of `node`, given its new operands."""
        if node.op is ops.if_:
            then, otherwise = node.regions
            return structure.branch(operands[0], lambda: self.region(then), lambda: self.region(otherwise))
        if node.op is ops.loop:
            if node not in self.loops:
                self.loops[node] = self.varying(node)
            body = node.regions[0]
            return structure.repeat(operands[0], operands[1:], lambda *a: self.region(body, a), self.loops[node])
        if node.op is ops.probe:
            with current().inside(Region()) as region:
                self.region(node.regions[0])
            return [structure.attempt(region)]
        if node.op is ops.const:
            return [node.attrs["value"]]
        if node.op is ops.scalar:
            return [ops.apply(node.attrs["fn"], *operands)]
        if node.op is ops.size:
            return [operands[0].size(node.attrs["axis"])]
        if node.op is ops.list_new:
            return [ops.list_new(*operands, item=operands[0].type if operands else self.translated(node.attrs["item"]))]
        return node.op.emit(operands, node.attrs).results

    def varying(self, loop: Node) -> structure.Varying:
        """The first guess at which sizes change in a loop. An empty one finds the most, in more passes."""
        return structure.Varying.of(loop)


class _Expander(Rewriter):
    def __init__(self, source: Module, keep: Callable[[Node], bool]) -> None:
        super().__init__(source)
        self.keep = keep

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op.decomposition is None or self.keep(node):
            return super().node(node, operands)
        with current().inside(Region()) as parts:
            parts.results = [node.op.decomposition(*operands, **node.attrs)]
        self.new.update((value, value) for value in parts.free_values())
        return self.region(parts)


def expand_composites(module: Module, keep: Callable[[Node], bool] = lambda node: False) -> Module:
    """Replace each composite that `keep` rejects by its decomposition, which may hold `detach` nodes."""
    return _Expander(module, keep).run()
