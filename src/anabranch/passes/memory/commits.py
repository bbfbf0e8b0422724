"""Keeps `store`s current. A stored tensor is a reference, so a later write to it changes what a failure commits."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from anabranch.ir import Module, Node, Region, Value, as_value, ops, structure
from anabranch.ir.types import erase
from anabranch.passes.functions import reachable
from anabranch.passes.memory.aliases import Aliases
from anabranch.passes.memory.bundles import Bundler
from anabranch.passes.memory.flow import CALLS


def _slots(region: Region | Node) -> set[int]:
    return {node.attrs["result"] for node in region.walk() if node.op is ops.store}


def _store_again(committed: Value, slot: int) -> Any:
    """A list that is still needed after a write to one of its items would put them all in a heap."""
    made = committed.made_by(ops.list_new)
    return ops.store(ops.list_new(*made.operands, **made.attrs) if made else committed, result=slot)


class _Renewer(Bundler):
    """The state holds each result's latest early commit, and whether this function has made one."""

    def __init__(self, source: Module, aliases: Aliases, classes: dict[int, set[Value]]) -> None:
        super().__init__(source)
        self.aliases, self.classes = aliases, classes
        self.stored = {
            name: {slot for other in reachable(source, name) for slot in _slots(source.functions[other])}
            for name in source.functions
        }

    def function(self, name: str, old: Region) -> Region:
        def body(*params: Value) -> list[Value]:
            for slot in self.classes:
                self.state[slot, "value"] = ops.undefined(type=erase(self.source.main.results[slot].type))
                self.state[slot, "made"] = as_value(False)
            self.bind(old.params, params)
            self.nodes(old)
            return self.gather(old.results)

        return structure.function(name, [param.type for param in old.params], body)

    def threaded(self, node: Node) -> Sequence[Hashable]:
        slots = _slots(node).union(*(self.stored[each.attrs["callee"]] for each in node.walk() if each.op in CALLS))
        return [(slot, part) for slot in self.classes if slot in slots for part in ("value", "made")]

    def call(self, node: Node) -> None:
        super().call(node)
        for slot in self.stored[node.attrs["callee"]].intersection(self.classes):
            self.state[slot, "made"] = as_value(False)
        self.renew(node.operands)

    def operation(self, node: Node) -> None:
        self.bind(node.results, self.node(node, self.gather(node.operands)))
        if node.op is ops.store and (slot := node.attrs["result"]) in self.classes:
            self.state[slot, "value"], self.state[slot, "made"] = self.new[node.operands[0]], as_value(True)
        elif node.op is ops.write:
            self.renew(node.operands[:1])

    def renew(self, written: Sequence[Value]) -> None:
        for slot, classes in self.classes.items():
            if not self.probing and not classes.isdisjoint(map(self.aliases.class_of, written)):
                structure.branch(self.state[slot, "made"], partial(_store_again, self.state[slot, "value"], slot), list)


def renew_commits(module: Module) -> Module:
    """A copy in which each write that may change a stored tensor is followed by that `store` again."""
    aliases = Aliases(module)
    written = {aliases.class_of(node.operands[0]) for node in aliases.order if node.op is ops.write}
    classes: dict[int, set[Value]] = {}
    for node in aliases.order:
        if node.op is ops.store and (stored := aliases.class_of(node.operands[0])) in written:
            classes.setdefault(node.attrs["result"], set()).add(stored)
    return _Renewer(module, aliases, classes).rewrite()
