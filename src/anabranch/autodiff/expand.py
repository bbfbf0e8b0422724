"""Replaces each `gradient` node by the backward code that it asks for."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from anabranch.autodiff import adjoints
from anabranch.autodiff.activity import choices
from anabranch.autodiff.adjoints import Adjoint
from anabranch.autodiff.reverse import Level, Reverser, Scope
from anabranch.autodiff.sweep import Sweep
from anabranch.autodiff.variables import promote
from anabranch.errors import CaptureError
from anabranch.ir import Module, Node, Region, Value, ops, structure
from anabranch.ir.derivatives import is_differentiable, sources


def expand_gradients(module: Module) -> Module:
    """A pure module with no `gradient` node. One that has none comes back as it is."""
    if not any(node.op is ops.gradient for node in module.walk()):
        return module
    module = promote(module)
    while found := _next_gradient(module):
        name, scope = found
        if _expand(module, name, scope):
            module = promote(module)
    return promote(module)


def _next_gradient(module: Module) -> tuple[str, Scope] | None:
    """Callees come first, and then program order, so that a gradient never passes through one that is still a node."""
    seen: set[str] = set()

    def search(name: str) -> tuple[str, Scope] | None:
        seen.add(name)
        for node in module.functions[name].walk():
            callee = node.attrs.get("callee")
            if callee is not None and callee not in seen and (found := search(callee)):
                return found
        return next(((name, scope) for scope in _gradients(module.functions[name])), None)

    return search("main")


def _gradients(region: Region) -> Iterator[list[Level]]:
    for place, node in enumerate(region.nodes):
        if node.op is ops.gradient:
            yield [Level(region, region.nodes[:place])]
        for inner in node.regions:
            yield from ([Level(region, region.nodes[:place]), *scope] for scope in _gradients(inner))


def _origins(value: Value) -> list[Value]:
    """The value and, for a result of an `if`, what it was called inside the side that made it. Innermost first."""
    node, found = value.node, []
    if node is not None and node.op is ops.if_:
        for side in node.regions:
            inner = side.results[node.results.index(value)]
            found += _origins(inner) if inner.node in side.nodes and not structure.is_undefined(inner) else []
    return [*found, value]


def _expand(module: Module, name: str, scope: Scope) -> bool:
    """True if the forward code has changed too."""
    region = scope[-1].region
    node = region.nodes[len(scope[-1].nodes)]
    count = node.attrs["outputs"]
    outputs, cotangents, inputs = node.operands[:count], node.operands[count : 2 * count], node.operands[2 * count :]
    seeds = [origin for x in inputs for origin in _origins(x)]
    paths = _Paths(scope, node, set(seeds), outputs)
    paths.require_visible(name == "main")
    paths.mark_loops()
    structured = False

    def seed(sweep: Sweep) -> None:
        for y, g in zip(outputs, cotangents, strict=True):
            sweep.add(y, Adjoint((g,)))

    def harvest(sweep: Sweep) -> list[Value]:
        nonlocal structured
        structured = bool(sweep.mirrors or sweep.extras)
        found = [[sweep.state.get(origin) for origin in _origins(x)] for x in inputs]
        gradients = [_first_live(candidates, x)[0] for candidates, x in zip(found, inputs, strict=True)]
        return [*gradients, *(map(_any_live, found) if node.attrs.get("flags") else ())]

    reverser = Reverser(module)
    backward = reverser.backward(scope, reverser.activity(scope, seeds), seeds, seed, harvest)
    place = region.nodes.index(node)
    region.nodes[place : place + 1] = backward.nodes
    # Each result stays a value of its own, since a later gradient may name it as an input.
    for result, gradient in zip(node.results, backward.results, strict=True):
        if result.is_tensor:
            result.node = Node(ops.watch, [gradient], {}, node.location, [], [result])
        else:
            result.node = Node(ops.scalar, [gradient, gradient], {"fn": "or"}, node.location, [], [result])
        region.nodes.insert(place + len(backward.nodes), result.node)
    return structured


def _any_live(candidates: Sequence[Adjoint | None]) -> Any:
    return functools.reduce(operator.or_, (each.live for each in candidates if each is not None), False)


def _first_live(candidates: Sequence[Adjoint | None], x: Value) -> list[Any]:
    if not candidates:
        return [adjoints.zeros_like(x)]
    return adjoints.parts_or(candidates[0], lambda: _first_live(candidates[1:], x))


class _Paths:
    """Follows the outputs back to the inputs, for what a sweep of one iteration of one call would miss."""

    def __init__(self, scope: Scope, node: Node, inputs: set[Value], outputs: Sequence[Value]) -> None:
        self.scope, self.node, self.inputs = scope, node, inputs
        self.same = choices(scope[0].region)
        self.edges = {y: sources(each) for each in scope[0].region.walk() for y in each.results} | self.same
        self.used = self.behind(outputs, self.edges) - inputs

    def behind(self, start: Iterable[Value], edges: dict[Value, Sequence[Value]]) -> set[Value]:
        """What `start` comes from, as far as the inputs."""
        found, waiting = set(), list(start)
        while waiting:
            value = waiting.pop()
            if value not in found and is_differentiable(value.type):
                found.add(value)
                waiting += () if value in self.inputs else edges.get(value, ())
        return found

    def require_visible(self, in_main: bool) -> None:
        for x in self.inputs:
            if not self.used.isdisjoint(self.behind(self.same.get(x, ()), self.same)):
                self.refuse("an input is chosen by a branch or a loop, and the output also depends on what was chosen")
        params = self.scope[0].region.params
        if not in_main and self.inputs.intersection(params) and self.used.intersection(params):
            self.refuse("an input is an argument of a recursive function, whose other arguments may depend on it")

    def mark_loops(self) -> None:
        """Find the enclosing loops whose carried values lead from an input outside them to an output."""
        outer: set[Value] = set()
        for around, level in itertools.pairwise(self.scope):
            outer |= self.inputs & {*around.region.params, *(y for node in around.nodes for y in node.results)}
            carried = self.used.union(self.inputs).intersection(level.region.params)
            if outer & self.behind((x for param in carried for x in self.same[param]), self.edges):
                level.loop = around.region.nodes[len(around.nodes)]

    def refuse(self, why: str) -> NoReturn:
        raise CaptureError(
            f"{self.node.location or 'gradient'}: cannot take this gradient: {why}\n"
            "hint: take it with respect to a new variable, as `ab.grad` does"
        )
