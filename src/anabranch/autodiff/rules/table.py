"""The table of rules. A rule takes the gradients, the node, and the live adjoint of each result or None."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anabranch.autodiff.adjoints import Adjoint
from anabranch.autodiff.state import Gradients
from anabranch.ir import Node, Op, Value, ops, sizes

Rule = Callable[..., None]
RULES: dict[Op, Rule] = {}
CONDITIONS: dict[Op, Callable[[Gradients, Node], bool]] = {}  # For composites whose rule serves only some nodes.


def has_rule(d: Gradients, node: Node) -> bool:
    return node.op in RULES and (node.op not in CONDITIONS or CONDITIONS[node.op](d, node))


def rule(*operations: Op) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def tensor_rule(*operations: Op) -> Callable[[Rule], Rule]:
    """A rule of the form `(gradients, g, result, *operands, **attributes)`, for the first result alone."""

    def register(function: Rule) -> Rule:
        @rule(*operations)
        def apply(d: Gradients, node: Node, adjoint: Adjoint, *others: Any) -> None:
            function(d, adjoint.tensor, node.results[0], *node.operands, **node.attrs)

        return function

    return register


def keep_axes(x: Value, axes: Any) -> Value:
    """Put back the axes that a reduction took, with size 1."""
    for axis in sorted(axes):
        x = ops.unsqueeze(x, axis=axis)
    return x


def fold(x: Value, *axes: int, fn: str = "sum") -> Value:
    return keep_axes(ops.reduce(x, fn=fn, axes=axes), axes)


def unbroadcast(g: Value, x: Value, shape: tuple[Any, ...]) -> Value:
    """Sum `g` down to the shape of `x`, which the forward pass broadcast to `shape`."""
    extra = len(shape) - x.rank
    pairs = list(enumerate(zip(x.type.shape, shape[extra:], strict=True)))
    ones = [axis for axis, (have, full) in pairs if have == 1 != full]
    if extra or ones:
        g = keep_axes(ops.reduce(g, fn="sum", axes=(*range(extra), *(extra + axis for axis in ones))), ones)
    unsure = [axis for axis, (have, full) in pairs if have != full and sizes.equal(have, 1) is None]
    return ops.sum_to(g, *((x if axis in unsure else g).size(axis) for axis in range(x.rank))) if unsure else g


def transpose(x: Value) -> Value:
    return ops.permute(x, dims=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def conjugate(x: Value) -> Value:
    """The gradient of an analytic function is that of the real one, taken at the conjugates of its values."""
    return ops.conj(x) if x.dtype.is_complex else x


def where(condition: Value, a: Any, b: Any) -> Value:
    return ops.apply("where", condition, a, b)
