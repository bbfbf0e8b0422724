"""What PyTorch's autograd makes of each operation: where its gradient goes, and what is saved for that."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from anabranch.ir import ops
from anabranch.ir.graph import Node, Region, Value
from anabranch.ir.types import ListType, TensorType, Type

WRITTEN_LEAF = "a leaf Variable that requires grad, or a view of one, is being used in an in-place operation."
# The gradients of these, and of views, do not depend on the elements of any float tensor.
_LINEAR = {ops.add, ops.sub, ops.neg, ops.cast, ops.concat, ops.update, ops.list_stack, ops.list_cat, ops.where}
_LINEAR |= {ops.index, ops.index_put, ops.flip, ops.sum_to, ops.to_device, ops.clone, ops.keep_history}
_LINEAR |= {ops.floor, ops.ceil, ops.round_, ops.trunc}
_LINEAR |= {ops.real, ops.imag, ops.conj, ops.complex_, ops.to_pairs, ops.from_pairs, ops.fft}
_BILINEAR = {ops.mul, ops.matmul, ops.linear, ops.conv, ops.conv_transpose, ops.conv_weight_gradient}
_SAVE_RESULTS = {ops.exp, ops.expm1, ops.sqrt, ops.rsqrt, ops.sigmoid, ops.tan, ops.tanh, ops.relu, ops.softmax}
_SAVE_RESULTS |= {ops.linalg.cholesky, ops.linalg.lu, ops.linalg.qr, ops.linalg.eigh, ops.linalg.svd}


def is_differentiable(type_: Type) -> bool:
    if isinstance(type_, ListType):
        return is_differentiable(type_.item)
    return isinstance(type_, TensorType) and (type_.dtype.is_float or type_.dtype.is_complex)


def sources(node: Node) -> Sequence[Value]:
    """The operands that the gradient of a node without regions goes to."""
    if node.op is ops.detach:
        return ()
    if node.op is ops.keep_history:
        return node.operands[1:]
    if node.op is ops.custom_gradient:
        return node.operands[node.attrs["outputs"] :][: node.attrs["inputs"]]
    return node.operands


def keeps_flag(node: Node | None) -> bool:
    """Whether it is a `detach` whose result still shows the `requires_grad` of its operand."""
    return node is not None and node.op is ops.detach and node.attrs.get("keeps_flag", False)


def flag_sources(node: Node) -> Sequence[Value]:
    """The operands that may make the results of a node without regions require grad."""
    return node.operands if keeps_flag(node) else sources(node)


def is_linear(node: Node) -> bool:
    return node.op.view or node.op in _LINEAR or (node.op in (ops.reduce, ops.scan) and node.attrs["fn"] == "sum")


def saved(node: Node, active: Container[Value]) -> Iterator[Value]:
    """The tensors that PyTorch keeps for the gradient of a node, if these values require grad."""
    if node.op in _BILINEAR:
        first, second = node.operands[:2]
        yield from (x for x, other in ((first, second), (second, first)) if other in active)
    elif node.op is ops.div:
        yield from node.operands[node.operands[1] not in active :]
    elif node.op is ops.custom_gradient:
        yield from node.operands[node.attrs["outputs"] + node.attrs["inputs"] :]
    elif node.op is ops.normalise:
        yield from node.operands[:4]
    elif node.op in _SAVE_RESULTS:
        yield from node.results
    elif not is_linear(node):
        yield from node.operands


def is_leaf_mark(node: Node | None) -> bool:
    """Whether the node stands for a call of `requires_grad_()`."""
    return node is not None and node.op is ops.watch and node.attrs.get("leaf", False)


def follow_leaves(region: Region) -> None:
    """`requires_grad_()` changes a tensor in place, so later uses of its operand become uses of its result."""
    new: dict[Value, Value] = {}
    for node in region.nodes:
        if new:
            Region([], [node], []).substitute(new)
        for inner in node.regions:
            follow_leaves(inner)
        if is_leaf_mark(node):
            new = {old: node.result if x is node.operands[0] else x for old, x in new.items()}
            new[node.operands[0]] = node.result
    region.results = [new.get(value, value) for value in region.results]
