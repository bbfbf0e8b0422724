"""A rough model of how long nodes take, which is all that deciding what to overlap needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.ir import Node, TensorType, Value, ops, sizes
from anabranch.schedule.dependencies import Task

ASSUMED_SIZE = 64  # For a size that only a run can tell.
ASSUMED_ITERATIONS = 64
# Nanoseconds of one core.
_NODE, _ELEMENT, _MULTIPLY_ADD, _SORTED_ELEMENT, _UNKNOWN_CALL = 2.0, 0.1, 0.03, 20.0, 20_000.0
_FREE = frozenset({"constant", "size", "item", "undefined"})


def _count(shape: Sequence[Any]) -> int:
    return math.prod(size if isinstance(size, int) else ASSUMED_SIZE for size in shape)


def _elements(value: Value) -> int:
    return _count(value.type.shape) if isinstance(value.type, TensorType) else 0


def iterations(loop: Node) -> int:
    """How often a loop is expected to run: up to a known or hinted limit, if that is its only way out."""
    test = loop.regions[0].results[0].made_by(ops.scalar)
    if test is None or test.attrs["fn"] != "lt" or any(x.type.kind is not int for x in test.operands):
        return ASSUMED_ITERATIONS
    limit = sizes.hint(test.operands[1].type.value)
    return max(ASSUMED_ITERATIONS, limit or 0)


def node_cost(node: Node) -> float:
    """Nanoseconds of one core in native code, the node's regions included."""
    name = node.op.name
    if node.regions:
        dearest = max(sum(map(node_cost, region.nodes)) for region in node.regions)
        return _NODE + dearest * (iterations(node) if name == "loop" else 1)
    if name in ("call", "opaque"):
        return _UNKNOWN_CALL
    if node.op.view or name in _FREE:
        return _NODE
    written = sum(map(_elements, node.results))
    read = [*map(_elements, node.operands)]
    if name in ("index", "update", "index_put"):  # They touch a part of their first operand.
        return _NODE + _ELEMENT * (sum(read[1:]) + (written if name == "index" else 0))
    cost = _NODE + _ELEMENT * max([written, *read])
    if name in ("matmul", "linear"):
        return cost + _MULTIPLY_ADD * written * _count(node.operands[0].type.shape[-1:])
    if name == "conv":
        return cost + _MULTIPLY_ADD * written * _count(node.operands[1].type.shape[1:])
    if name == "conv_transpose":
        return cost + _MULTIPLY_ADD * read[0] * _count(node.operands[1].type.shape[1:])
    if name == "conv_weight_gradient":
        return cost + _MULTIPLY_ADD * read[1] * _count(node.result.type.shape[1:])
    if name == "attention_gradient":
        return cost + _MULTIPLY_ADD * 5 * read[0] * _count(node.operands[2].type.shape[-2:-1])
    if name == "attention":
        return cost + _MULTIPLY_ADD * 2 * written * _count(node.operands[1].type.shape[-2:-1])
    return cost + _SORTED_ELEMENT * read[0] if name == "argsort" else cost


def node_task(node: Node) -> Task:
    """The task of a node when every value has memory of its own."""
    name = node.op.name if node.location is None else f"{node.op.name} at {node.location}"
    may_not_end = any(inner.op.name == "loop" for inner in node.walk())
    return Task(name, node.inputs(), node.results, node.has_effect, node.may_fail or may_not_end, node_cost(node))
