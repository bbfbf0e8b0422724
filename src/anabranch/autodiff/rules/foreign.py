"""Gradients that something else defines: the user's own backward function, or PyTorch's autograd."""

from __future__ import annotations

from typing import Any

from anabranch.autodiff import adjoints, opaque
from anabranch.autodiff.adjoints import Adjoint
from anabranch.autodiff.rules.table import rule
from anabranch.autodiff.state import Gradients
from anabranch.errors import CaptureError
from anabranch.ir import INT, Node, Value, current, ops, structure
from anabranch.ir.types import instantiate, loosen


@rule(ops.custom_gradient)
def _custom(d: Gradients, node: Node, *given: Adjoint | None) -> None:
    count, name = node.attrs["outputs"], node.attrs["callee"]
    inputs, saved = node.operands[count:][: node.attrs["inputs"]], node.operands[count + node.attrs["inputs"] :]
    # A result that was saved has the history of that result, which a second derivative follows.
    results = {y: result for y, result in zip(node.operands, node.results, strict=False) if y not in inputs}
    saved = [results.get(x, x) for x in saved]
    cotangents: list[Any] = [
        adjoints.tensor_or_zeros(adjoint, y) for adjoint, y in zip(given, node.results, strict=True)
    ]
    if node.attrs.get("flags"):
        cotangents += [False if adjoint is None else adjoint.live for adjoint in given]
    declared = current().module.functions[name].results  # It has none if it always raises.
    found = ops.call(*cotangents, *saved, callee=name, results=tuple(loosen(value.type) for value in declared))
    for x, g, result, live in zip(inputs, found, declared, found[len(inputs) :] or [True] * len(inputs), strict=False):
        if not structure.is_undefined(result):
            d.when(live, lambda: d.give(x, lambda: _fitted(g, x)))  # noqa: B023


def _fitted(g: Value, x: Value) -> Value:
    """PyTorch sums a gradient of a broadcast shape, converts its dtype, and rejects any other shape."""
    if g.rank < x.rank:
        structure.require(False, RuntimeError, f"a backward function gave a gradient of rank {g.rank}, not {x.rank}")
        return adjoints.zeros_like(x)
    if g.rank > x.rank:
        g = ops.reduce(g, fn="sum", axes=tuple(range(g.rank - x.rank)))
    g = g if g.type.shape == x.type.shape else ops.sum_to(g, *x.shape)
    return g if g.dtype is x.dtype else ops.cast(g, dtype=x.dtype)


@rule(ops.opaque)
def _opaque(d: Gradients, node: Node, *given: Adjoint | None) -> None:
    """A pure call is made again under autograd. One with an effect keeps its autograd graph, under a ticket."""
    function, name = node.attrs["function"], node.attrs["name"]
    if isinstance(function, opaque.KeptPullback) or (isinstance(function, opaque.Keeping) and node not in d.extras):
        raise CaptureError(f"{node.location}: {name} has an effect, and can be differentiated only once")
    inputs = {place: x for place, x in enumerate(node.operands) if d.wants(x)}
    seeded = {place: adjoint for place, adjoint in enumerate(given) if adjoint is not None}
    layout = opaque.Layout(
        {place: adjoints.depth(x.type) for place, x in inputs.items()},
        {place: len(adjoint.parts) - 1 for place, adjoint in seeded.items()},
        function.inputs if isinstance(function, opaque.OnInputs) else {},
    )
    seeds = [value for adjoint in seeded.values() for value in adjoints.flatten(adjoint, ())]
    types = tuple(type_ for x in inputs.values() for type_ in adjoints.flat_types(x.type))
    attrs = {"name": f"{name} (backward)", "results": types, "effect": node.attrs["effect"]}
    if not node.attrs["effect"]:
        found = ops.opaque(*node.operands, *seeds, function=opaque.Pullback(function, layout), **attrs)
    else:
        if node not in d.extras:
            d.extras[node] = Value(instantiate(INT), node)
            keeper = opaque.Keeping(function, frozenset(inputs), name)
            node.attrs = node.attrs | {"function": keeper, "results": (*node.attrs["results"], INT)}
            node.results.append(d.extras[node])
        # It does not read the inputs, but depends on them: a second derivative by them must find it, to be refused.
        found = ops.opaque(d.extras[node], *seeds, *inputs.values(), function=opaque.KeptPullback(layout), **attrs)
    values = iter(found)
    for x in inputs.values():
        d.add(x, adjoints.unflatten(values, x.type))
