"""Removes what only automatic differentiation reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import Module, Node, Value, ops
from anabranch.ir.limits import raised_limits
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.functions import drop_uncalled

MARKS = {ops.detach, ops.watch, ops.tap, ops.keep_history, ops.custom_gradient, ops.checkpoint, ops.requires_grad}


class _Stripper(Rewriter):
    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is ops.requires_grad:  # `autodiff` has answered those that may be true.
            return [False]
        if node.op is ops.checkpoint:
            return ops.call(*operands, **node.attrs)
        return operands[: len(node.results)] if node.op in MARKS else super().node(node, operands)


@raised_limits()
def strip_marks(module: Module) -> Module:
    """The module as a back end takes it. One that has no mark comes back as it is."""
    if not any(node.op in MARKS for node in module.walk()):
        return module
    return drop_uncalled(_Stripper(module).run())
