"""Finds the tensors that PyTorch would save for a gradient, and that the program then changes behind autograd's back.

After a write under `no_grad` eager's backward pass fails, and after one through `.data` it reads the new elements. The
compiled one would read the old elements.
"""

from __future__ import annotations

from collections.abc import Sequence

from anabranch.autodiff.flow import Flow, merged
from anabranch.ir import Location, Module, ops
from anabranch.ir.derivatives import saved
from anabranch.passes.memory.aliases import closure


def overwritten(module: Module, wanted: Sequence[bool]) -> dict[int, Location | None]:
    """For each result whose gradient needs such a tensor, where the write is. Copies must be values of their own."""
    marks = (node for node in module.walk() if node.op is ops.keep_history)
    writes = {node.operands[1]: node.location for node in marks}
    if not writes:
        return {}
    flow = Flow(module, wanted)
    found: dict[int, Location | None] = {}
    views = (node for node in module.walk() if node.op.view and (node.op is not ops.watch or node.attrs))
    memory = merged(flow.handed, {node.result: node.operands[:1] for node in views})
    for place, y in flow.results.items():
        nodes = {x.node for x in flow.behind([y]) if x in flow.computed and x.node is not None}
        kept = closure((x for node in nodes for x in saved(node, flow.values)), memory)
        found.update((place, location) for old, location in writes.items() if old in kept)
    return found
