"""Tells each call of Python which of its tensors the graph writes to afterwards.

Python gets and gives copies. If it keeps such a tensor, or returns it under a second name, then in eager the write
shows there too. Only a run can see that, so the call itself refuses it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anabranch.ir import Module, Node, Value, ops
from anabranch.ir.ops.effects import Loans
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.memory.aliases import Aliases


class _Lender(Rewriter):
    def __init__(self, source: Module) -> None:
        super().__init__(source)
        self.aliases = aliases = Aliases(source)
        self.writes = [node for node in aliases.order if node.op is ops.write]
        self.cycles = [set(node.walk()) for node in aliases.order if node.op is ops.loop]
        self.in_main = set(source.main.walk())

    def is_fresh(self, root: Value) -> bool:
        return root.node is not None and self.aliases.allocates(root.node)

    def reaches(self, write: Node, call: Node, x: Value) -> bool:
        """Whether the write may come after the call, and go to the storage that `x` had there."""
        aliases, root = self.aliases, self.aliases.root(write.operands[0])
        if write.operands[1].node is call or aliases.class_of(root) is not aliases.class_of(x):
            return False
        made = root.node if self.is_fresh(root) else None
        if call not in self.in_main or write not in self.in_main:
            return made is None or (root is aliases.root(x) and aliases.born[write] > aliases.born[call])
        if aliases.born[write] > aliases.born[call]:
            return made is None or aliases.born[made] <= aliases.born[call]
        return any(write in loop and call in loop and made not in loop for loop in self.cycles)

    def is_needed(self, call: Node, x: Value) -> bool:
        root = self.aliases.root(x)
        return not self.is_fresh(root) or self.aliases.last.get(root, 0) > self.aliases.born[call]

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if not _borrows(node):
            return super().node(node, operands)
        tensors = {place: x for place, x in enumerate([*node.operands, *node.results]) if not x.is_scalar}
        written = {
            place: write.location
            for write in reversed(self.writes)
            for place, x in tensors.items()
            if self.reaches(write, node, x)
        }
        loans = Loans(written, frozenset(place for place, x in tensors.items() if self.is_needed(node, x)))
        results = tuple(map(self.translated, node.attrs["results"]))
        function = replace(node.attrs["function"], loans=loans)
        return ops.opaque(*operands, **node.attrs | {"function": function, "results": results})


def _borrows(node: Node) -> bool:
    return node.op is ops.opaque and hasattr(node.attrs["function"], "loans")


def with_loans(module: Module) -> Module:
    nodes = list(module.walk())
    return _Lender(module).run() if any(map(_borrows, nodes)) and any(x.op is ops.write for x in nodes) else module
