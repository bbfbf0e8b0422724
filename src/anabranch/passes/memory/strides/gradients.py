"""Refuses a random draw whose order rests on the strides of a gradient, unless that is certain to be row-major.

In eager those strides follow from the backward formula of each operator. Those are row-major if all that they read is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from anabranch.ir import Node, Value, ops
from anabranch.passes.memory.aliases import Aliases, closure
from anabranch.passes.memory.flow import refers, transfers
from anabranch.passes.memory.refusals import refusal

# The gradients of their operands lie in memory in a way that does not depend on the gradient of their result.
_START_AFRESH = {ops.linear, ops.matmul, ops.layer_norm, ops.select, ops.slice_, ops.index}


def _flows(aliases: Aliases) -> Iterator[tuple[Node, Value, Value]]:
    """(node, result, operand) wherever a gradient can go back from the one to the other."""
    for node in aliases.order:
        if passed := list(transfers(node, aliases.module)):
            yield from ((node, *pair) for pair in passed)
        elif node.op is ops.write:
            yield node, aliases.root(node.operands[0]), node.operands[1]
        elif node.op is not ops.detach:
            yield from ((node, y, x) for y in filter(refers, node.results) for x in filter(refers, node.operands))


def _deciding(aliases: Aliases, gradient: Node, variable: Value) -> set[Value]:
    """The tensors whose strides may decide those of one gradient."""
    count, flows = gradient.attrs["outputs"], list(_flows(aliases))
    sources, later = defaultdict[Value, list[Value]](list), defaultdict[Value, list[Value]](list)
    for _, result, operand in flows:
        sources[result].append(operand)
    used = closure(gradient.operands[:count], sources)
    flows = [flow for flow in flows if flow[1] in used]
    for node, result, operand in flows:
        later[operand] += [] if node.op in _START_AFRESH else [result]
    path = closure([variable], later)
    read = {x for node, _, operand in flows if operand in path and node.op.elementwise for x in node.operands}
    return {*path, *read, *gradient.operands[count : 2 * count]}


def guard_draw(aliases: Aliases, draw: Node, gradient: Value) -> set[int]:
    """Gives the inputs that must be row-major for the gradient to be so."""
    node, layouts = gradient.node, aliases.layouts
    assert node is not None
    variable = node.operands[2 * node.attrs["outputs"] + node.results.index(gradient)]
    found = [layouts[x] for x in _deciding(aliases, node, variable) if x in layouts]
    if not all(layout.in_order for layout in found):
        cause = "the order of these random numbers depends on the strides of a gradient, which only eager can tell"
        raise refusal(draw, cause, "draw by its shape, as in `torch.randn(g.shape)`")
    return set[int]().union(*(layout.inputs for layout in found))
