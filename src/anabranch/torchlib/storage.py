"""Who shares memory with whom: writes, and results that must be tensors of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from anabranch.ir import Node, Op, TensorType, Value, ops
from anabranch.torchlib.arguments import length_of
from anabranch.torchlib.blocks import build_list
from anabranch.torchlib.context import MODE

_ROW_MAJOR = (ops.reshape, ops.unsqueeze)


def root(x: Value, until: Collection[Op] = ()) -> Value:
    while x.node is not None and x.node.op.view and x.node.op not in until:
        x = x.node.operands[0]
    return x


def alias(x: Value) -> Value:
    """A view of all of it, which autograd tells from the tensor itself."""
    return ops.permute(x, dims=tuple(range(x.rank))) if x.is_tensor else x


def parted(copy: Value, *bases: Value) -> Value:
    """A tensor that shares memory in eager, with these or with something outside, but that the graph has as a copy."""
    return ops.arranged(copy, *bases, rule="parted")


def may_share(a: Value, b: Value) -> bool:
    a, b = root(a), root(b)
    are_handed_on = [x.node is None or bool(x.node.regions) or x.node.op in (ops.call, ops.list_get) for x in (a, b)]
    return a is b or (a.dtype is b.dtype and all(are_handed_on))


def write(
    target: Value, value: Value, tracked: bool = True, sources: Iterable[Value] = (), mask: Value | None = None
) -> None:
    """`sources` are the operands for which eager refuses a partial overlap with the target.

    Outside the `mask`, the value holds what the target does, and eager stores nothing.
    """
    checked = [x for x in sources if x.is_tensor and x is not target and may_share(x, target)]
    if mask is None:
        ops.write(target, value, *checked, tracked=tracked and MODE.get().grad)
    else:
        ops.write(target, value, *checked, mask, tracked=tracked and MODE.get().grad, masked=True)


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
