"""Who shares memory with whom: writes, and results that must be tensors of their own."""

from __future__ import annotations

import weakref
from collections.abc import Collection

from anabranch.ir import Node, TensorType, Value, ops
from anabranch.torchlib.arguments import length_of
from anabranch.torchlib.blocks import build_list
from anabranch.torchlib.context import MODE, Unsupported

# Tensors that share memory in eager but not in the graph, with the operator that made it so. Reading them is exact.
_parted: weakref.WeakKeyDictionary[Value, str] = weakref.WeakKeyDictionary()
_SAME_ORDER = (ops.detach, ops.watch, ops.clone, ops.slice_, ops.flip)
_ROW_MAJOR = (ops.reshape, ops.unsqueeze)


def root(x: Value) -> Value:
    while x.node is not None and x.node.op.view:
        x = x.node.operands[0]
    return x


def part(view: Value, base: Value, name: str) -> None:
    _parted[root(view)] = _parted[root(base)] = name


def write(target: Value, value: Value, tracked: bool = True) -> None:
    if _parted and root(target) in _parted:
        raise Unsupported(f"this writes to memory that {_parted[root(target)]} made a view of; clone one of the two")
    ops.write(target, value, tracked=tracked and MODE.get().grad)


def memory_order(x: Value) -> list[int]:
    """The axes of `x` from eager's largest stride to its smallest, taking inputs and loop variables as row-major."""
    order, rank = list(range(x.rank)), x.rank  # Each axis of the current tensor, as an axis of the first one.
    while (node := x.node) is not None:
        if node.op is ops.permute:
            order = [order[node.attrs["dims"].index(axis)] for axis in range(rank)]
        elif not (node.op.elementwise or node.op in _SAME_ORDER):
            break
        x = next(operand for operand in node.operands if operand.is_tensor and operand.rank == rank)
    return order


def copy(x: Value) -> Value:
    """A row-major tensor of its own."""
    return ops.clone(ops.contiguous(x))


def fresh(x: Value, made: Collection[Node]) -> Value:
    """`x` if one of the nodes just `made` allocated it whole, else a copy. So definitions may use views freely."""
    if x.is_list and isinstance(x.type.item, TensorType):
        return build_list(length_of(x), lambda place: copy(ops.list_get(x, place)))
    if not x.is_tensor:
        return x
    if x.rank > 1 and any(node.op is ops.permute for node in made):  # Its strides may follow those of the workings.
        return copy(x)
    node = x.node
    while node is not None and node.op in _ROW_MAJOR:
        node = node.operands[0].node
    if node is None or node not in made or node.op is ops.detach:
        return ops.clone(x)
    return copy(x) if node.op.view or node.regions else x
