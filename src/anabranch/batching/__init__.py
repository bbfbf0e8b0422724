"""Rewrites code for one example, control flow included, into code for a batch.

A value that is the same in all rows stays as it is, and the others get a first axis (`slots`, `rules`, `numbers`).
A branch splits the rows (`branches`), a loop drops them as they finish (`loops`), and what has no batched form runs
in a graph loop over the rows (`serial`). `unused` keeps the rows that do not use a value out of its gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from anabranch import passes
from anabranch.batching.batcher import Batcher, common_count
from anabranch.batching.slots import Slot
from anabranch.ir import Module, Node, Value, ops
from anabranch.ir.rewrite import Rewriter

__all__ = ["expand_batches"]


class _Expander(Rewriter):
    def __init__(self, source: Module, callees: Module, trains: bool) -> None:
        super().__init__(source)
        self.callees, self.trains = callees, trains

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is not ops.batch_call:
            return super().node(node, operands)
        arguments = [Slot(*pair) for pair in zip(operands, node.attrs["batched"], strict=True)]
        stacked = [slot.value for slot in arguments if slot.per_row]
        copier = functools.partial(_Expander, self.source, self.callees, self.trains)
        batcher = Batcher(self.callees, node.attrs["callee"], copier, self.trains)
        batcher.refuse_effects()
        return batcher.call(common_count([x.size(0) for x in stacked]), stacked[0].device, arguments)


def _called(module: Module) -> Module:
    """The functions that are still needed once every `batch_call` is expanded."""
    seen, needed, pending = {"main"}, {"main"}, ["main"]
    while pending:
        for node in module.functions[pending.pop()].walk():
            if (callee := node.attrs.get("callee")) is not None:
                if node.op is not ops.batch_call:
                    needed.add(callee)
                if callee not in seen:
                    seen.add(callee)
                    pending.append(callee)
    return Module({name: function for name, function in module.functions.items() if name in needed})


def expand_batches(module: Module, trains: bool = False) -> Module:
    """Replace every `batch_call` of a pure module. Raises `CaptureError` for what cannot be batched.

    With `trains`, the module is to be differentiated. It may then gain `gradient` nodes, as may one that has any.
    """
    used = {node.op for node in module.walk()}
    if ops.batch_call not in used:
        return module
    if ops.gradient not in used:  # That refers to the very values that the program made.
        module = passes.optimise(module)  # Once a dead value is moved between rows, no pass can remove it.
    return _Expander(_called(module), module, trains or ops.gradient in used).run()
