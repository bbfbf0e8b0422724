"""Removes what only automatic differentiation reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import Node, Value, ops
from anabranch.passes.simplify import Simplifier

MARKS = {ops.detach, ops.watch, ops.tap, ops.keep_history, ops.custom_gradient, ops.checkpoint, ops.requires_grad}


class Stripper(Simplifier):
    """The marks may have hidden common subexpressions."""

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is ops.requires_grad:  # `autodiff` has answered those that may be true.
            return [False]
        if node.op is ops.checkpoint:
            return ops.call(*operands, **node.attrs)
        return operands[: len(node.results)] if node.op in MARKS else super().node(node, operands)
