"""The gradient of a returned intermediate, which the caller may want to see and to replace."""

from __future__ import annotations

from anabranch.autodiff.adjoints import Adjoint, each, get_item
from anabranch.autodiff.rules.table import rule
from anabranch.autodiff.state import Gradients
from anabranch.ir import Node, Value, ops, structure


@rule(ops.tap)
def _tap(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    """The adjoint of the probes brings the replacements in and takes the gradients out, all of them flat."""
    x, number, probes = node.operands
    g, shown = adjoint.tensor, d.state[probes]

    def swap() -> list[Value]:
        given, flat = get_item(shown.parts, number), Adjoint((ops.reshape(g, ops.product(g.shape)),))
        passed_on = structure.branch(given.live, lambda: [ops.reshape(given.tensor, *g.shape)], lambda: [g])
        return [*passed_on, *each(ops.list_set, shown.parts, number, item=flat)]

    passed_on, *parts = structure.branch(shown.live, swap, lambda: [g, *shown.parts])
    d.state[probes] = Adjoint(tuple(parts), shown.live)
    d.add(x, Adjoint((passed_on,)))
