"""Where a reference to a tensor is handed from one value to another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from anabranch.ir import ListType, Module, Node, Op, TensorType, Type, Value, ops
from anabranch.ir.interface.arrays import as_complex, as_pairs

CALLS = {ops.call, ops.checkpoint}
LIST_OPS = {ops.list_new, ops.list_append, ops.list_set, ops.list_insert, ops.list_delete, ops.list_slice}
LIST_OPS |= {ops.list_concat, ops.list_get}
# For each: its name in PyTorch, and how the caller makes the view of a tensor or an array.
COMPLEX_VIEWS: dict[Op, tuple[str, Callable[[Any], Any]]] = {
    ops.real: ("torch.real", lambda z: z.real),
    ops.imag: ("torch.imag", lambda z: z.imag),
    ops.conj: ("torch.conj", lambda z: z.conj()),
    ops.to_pairs: ("torch.view_as_real", as_pairs),
    ops.from_pairs: ("torch.view_as_complex", as_complex),
}


def tensor_in(type_: Type) -> TensorType | None:
    """The type itself, or that of the tensors in a list of any depth."""
    while isinstance(type_, ListType):
        type_ = type_.item
    return type_ if isinstance(type_, TensorType) else None


def refers(value: Value) -> bool:
    return tensor_in(value.type) is not None


def transfers(node: Node, module: Module) -> Iterator[tuple[Value, Value]]:
    """(target, source) for each reference that the node passes on, views aside."""
    rows = []
    if node.op is ops.if_:
        rows = [(node.results, side.results) for side in node.regions]
    elif node.op is ops.loop:
        (body,) = node.regions
        rows = [(body.params, node.operands[1:]), (body.params, body.results[1:]), (node.results, body.params)]
    elif node.op in CALLS:
        callee = module.functions[node.attrs["callee"]]
        rows = [(callee.params, node.operands), (node.results, callee.results)]
    elif node.op in LIST_OPS:
        rows = [(node.results, [operand]) for operand in node.operands]
    return (pair for row in rows for pair in zip(*row, strict=True) if refers(pair[1]))
