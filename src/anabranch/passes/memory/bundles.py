"""A rewrite in which one value may become several, and further values are threaded through control flow."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import Any

from anabranch.ir import Builder, CertainFailure, ListType, Module, Node, Region, Type, Value, current, ops, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import loosen
from anabranch.passes.memory.flow import CALLS, LIST_OPS, refers


def lifted(parts: Sequence[Type], type_: Type) -> list[Type]:
    """A list of bundles is a bundle of lists."""
    return [ListType(part) for part in lifted(parts, type_.item)] if isinstance(type_, ListType) else list(parts)


class Bundler(Rewriter):
    """Values that hand references to each other have bundles of one form. By default a bundle is one value."""

    def __init__(self, source: Module) -> None:
        super().__init__(source)
        self.state: dict[Any, Any] = {}
        self.probing = False  # What a probe does to the state is dropped.

    def parts(self, old: Value) -> list[Type]:
        """The loose types of the bundle."""
        return [loosen(old.type)]

    def is_bundled(self, old: Value) -> bool:
        """Whether the bundle is anything but the value itself."""
        return len(self.parts(old)) > 1

    def pack(self, old: Value) -> list[Any]:
        return [self.new[old]]

    def unpack(self, old: Value, bundle: Sequence[Any]) -> None:
        self.bind([old], bundle)

    def threaded(self, node: Node) -> Sequence[Hashable]:
        """The keys of `state` that a branch or loop changes."""
        return ()

    def end_iteration(self, loop: Node, before: dict[Any, Any]) -> list[Any]:
        """The bundles for the next iteration. `before` is the threaded state as it was ahead of the loop."""
        return self.gather(loop.regions[0].results)

    def operation(self, node: Node) -> None:
        """Emit a node that hands on no reference, and bind its results."""
        raise NotImplementedError

    def function(self, name: str, old: Region) -> Region:
        raise NotImplementedError

    def call(self, node: Node) -> None:
        types = tuple(part for result in node.results for part in self.parts(result))
        results = node.op(*self.gather(node.operands), callee=node.attrs["callee"], results=types)
        self.spread(node.results, iter(results))

    def rewrite(self) -> Module:
        with Builder() as builder:
            for name, old in self.source.functions.items():
                made = self.function(name, old)
                for param, original in zip(made.params, old.params if name == "main" else (), strict=False):
                    param.name = original.name
        return builder.module

    def gather(self, old: Sequence[Value]) -> list[Any]:
        return [part for value in old for part in self.pack(value)]

    def spread(self, old: Sequence[Value], new: Iterator[Any]) -> None:
        for value in old:
            self.unpack(value, list(islice(new, len(self.parts(value)))))

    def leave_undefined(self, old: Sequence[Value]) -> None:
        for value in old:
            self.unpack(value, [ops.undefined(type=part) for part in self.parts(value)])

    def nodes(self, region: Region) -> None:
        builder = current()
        outer = builder.location
        for node in region.nodes:
            builder.location = node.location
            try:
                self.dispatch(node)
            except CertainFailure as failure:
                structure.require(False, failure.kind, str(failure))
                self.leave_undefined(node.results)
        builder.location = outer

    def dispatch(self, node: Node) -> None:
        if node.op in (ops.if_, ops.loop):
            self.control(node)
        elif node.op is ops.probe:
            before, self.probing = (dict(self.state), self.probing), True
            with current().inside(Region()) as region:
                self.nodes(node.regions[0])
            self.state, self.probing = before
            self.bind(node.results, [structure.attempt(region)])
        elif node.op in CALLS:
            self.call(node)
        elif node.op is ops.undefined:
            self.leave_undefined(node.results)
        elif node.op in LIST_OPS and self.is_bundled(node.result):
            parts = self.parts(node.result)
            columns = [self.pack(x) if refers(x) else self.pack(x) * len(parts) for x in node.operands]
            attrs = [{"item": part.item} if node.op is ops.list_new else {} for part in parts]  # type: ignore[union-attr]
            self.unpack(node.result, [node.op(*row, **own) for own, *row in zip(attrs, *columns, strict=True)])
        else:
            self.operation(node)

    def control(self, node: Node) -> None:
        keys = self.threaded(node)
        before = [self.state[key] for key in keys]

        def take(old: Sequence[Value], new: Sequence[Any]) -> None:
            self.state.update(zip(keys, new[len(new) - len(keys) :], strict=True))
            self.spread(old, iter(new))

        def emit(region: Region, arguments: Sequence[Value]) -> list[Any]:
            take(region.params, arguments)
            self.nodes(region)
            is_loop = node.op is ops.loop
            results = (
                self.end_iteration(node, dict(zip(keys, before, strict=True)))
                if is_loop
                else self.gather(region.results)
            )
            return [*results, *(self.state[key] for key in keys)]

        (condition,), first = self.pack(node.operands[0]), node.regions[0]
        if node.op is ops.if_:
            results = structure.branch(condition, lambda: emit(first, before), lambda: emit(node.regions[1], before))
        else:
            initial, varying = self.gather(node.operands[1:]), self.loops.setdefault(node, structure.Varying())
            results = structure.repeat(condition, [*initial, *before], lambda *params: emit(first, params), varying)
        take(node.results, results)
