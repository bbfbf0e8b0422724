"""Finds the tensors that PyTorch would save for a gradient, and that the program then changes behind autograd's back.

After a write under `no_grad` eager's backward pass fails, and after one through `.data` it reads the new elements. The
compiled one would read the old elements.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anabranch.autodiff.flow import Flow, merged
from anabranch.ir import Location, Module, Node, Value, ops
from anabranch.passes.memory.aliases import closure

# The gradients of these, and of views, do not depend on the elements of any float tensor.
_LINEAR = {ops.add, ops.sub, ops.neg, ops.cast, ops.concat, ops.update, ops.list_stack, ops.list_cat, ops.where}
_LINEAR |= {ops.index, ops.index_put, ops.flip, ops.sum_to, ops.to_device, ops.clone, ops.keep_history}
_LINEAR |= {ops.floor, ops.ceil, ops.round_, ops.trunc}
_BILINEAR = {ops.mul, ops.matmul, ops.linear, ops.conv}
_SAVE_RESULTS = {ops.exp, ops.expm1, ops.sqrt, ops.rsqrt, ops.sigmoid, ops.tan, ops.tanh, ops.relu, ops.softmax}


def is_linear(node: Node) -> bool:
    return node.op.view or node.op in _LINEAR or (node.op in (ops.reduce, ops.scan) and node.attrs["fn"] == "sum")


def _saved(node: Node, flow: Flow) -> Iterator[Value]:
    if node.op in _BILINEAR:
        first, second = node.operands[:2]
        yield from (x for x, other in ((first, second), (second, first)) if other in flow.values)
    elif node.op is ops.div:
        yield from node.operands[node.operands[1] not in flow.values :]
    elif node.op is ops.custom_gradient:
        yield from node.operands[node.attrs["outputs"] + node.attrs["inputs"] :]
    elif node.op in _SAVE_RESULTS:
        yield from node.results
    elif not is_linear(node):
        yield from node.operands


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
        saved = closure((x for node in nodes for x in _saved(node, flow)), memory)
        found.update((place, location) for old, location in writes.items() if old in saved)
    return found
