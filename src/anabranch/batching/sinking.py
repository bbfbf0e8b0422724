"""Computes again, inside a branch, what was made before it from an operation whose derivative may be infinite.

Given `r = x.sqrt()` and then `if x > 0: return r`, the rows that skip the branch would send a zero back through the
square root, and get NaN. With its own copy in the branch, no gradient passes through the first one.
"""

from __future__ import annotations

from anabranch.ir import Node, Region, Value, ops

MAX_DEPTH = 6  # Of cheap operations from the singular one to the branch.
_SINGULAR = {ops.div, ops.pow_, ops.sqrt, ops.rsqrt, ops.log, ops.log1p, ops.log2, ops.exp, ops.expm1, ops.lgamma}
_SINGULAR |= {ops.asin, ops.acos, ops.acosh, ops.atanh, ops.atan2, ops.tan}
_CHEAP = {ops.reduce, ops.reshape, ops.permute, ops.unsqueeze, ops.expand, ops.select, ops.slice_}


def _is_singular(node: Node) -> bool:
    if node.op is ops.div and (divisor := node.operands[1].made_by(ops.full)):
        return not divisor.operands[0].constant
    return node.op in _SINGULAR


def _copy(x: Value, depth: int, copies: dict[Value, Value], nodes: list[Node]) -> Value:
    """A copy of `x`, made by new `nodes`, if a singular operation leads to it. Else `x` itself."""
    node = x.node
    if x in copies or node is None or not depth or not (x.is_tensor and x.dtype.is_float):
        return copies.get(x, x)
    if not node.op.elementwise and node.op not in _CHEAP:
        return x
    operands = [_copy(operand, depth - 1, copies, nodes) for operand in node.operands]
    if operands == node.operands and not _is_singular(node):
        return x
    nodes.append(Node(node.op, operands, node.attrs, node.location, fallible=node.fallible))
    nodes[-1].results = [copies.setdefault(x, Value(x.type, nodes[-1]))]
    return copies[x]


def sink_singularities(function: Region) -> None:
    """It changes the function in place."""
    for node in function.walk():
        if node.op is ops.if_:
            reads = [side.free_values() for side in node.regions]
            for side, own, other in zip(node.regions, reads, reads[::-1], strict=True):
                copies: dict[Value, Value] = {}
                nodes: list[Node] = []
                side.substitute({x: _copy(x, MAX_DEPTH, copies, nodes) for x in own if x not in other})
                side.nodes[:0] = nodes
