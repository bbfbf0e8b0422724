"""The call graph."""

from __future__ import annotations

from collections import defaultdict

from anabranch.ir import Builder, Module, Node, Region, ops, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import loosen
from anabranch.passes.memory.flow import CALLS


def reachable(module: Module, start: str = "main") -> list[str]:
    """`start`, and the functions that it may lead to."""
    found = [start]
    for name in found:
        callees = (node.attrs["callee"] for node in module.functions[name].walk() if "callee" in node.attrs)
        found += [callee for callee in dict.fromkeys(callees) if callee not in found]
    return found


def drop_uncalled(module: Module) -> Module:
    kept = set(reachable(module))
    return Module({name: function for name, function in module.functions.items() if name in kept})


def drop_steady_params(module: Module) -> bool:
    """Drop the parameters that are never read, or that always bring the same number. True if there were any."""
    users: dict[str, list[Node]] = defaultdict(list)
    for node in module.walk():
        if "callee" in node.attrs:
            users[node.attrs["callee"]].append(node)
    called = [name for name, nodes in users.items() if name != "main" and all(node.op is ops.call for node in nodes)]
    return sum(_drop_params(module.functions[name], users[name]) for name in called) > 0


def _drop_params(function: Region, calls: list[Node]) -> bool:
    """To hand a parameter on to itself is not to read it."""
    read, is_call, kept = set(function.results), set(calls).__contains__, []
    for node in function.walk():
        passed_on = function.params if is_call(node) else [None] * len(node.operands)
        read.update(x for x, param in zip(node.operands, passed_on, strict=True) if x is not param)
        read.update(result for region in node.regions for result in region.results)
    for place, param in enumerate(function.params):
        makers = [call.operands[place].made_by(ops.const) for call in calls if call.operands[place] is not param]
        if param in read and all(makers) and len({repr(node.attrs["value"]) for node in makers}) == 1:
            with Builder() as builder, builder.inside(Region()) as start:
                function.substitute({param: ops.const(**makers[0].attrs)})
            function.nodes[:0] = start.nodes
        elif param in read:
            kept.append(place)
    for call in calls:
        call.operands = [call.operands[place] for place in kept]
    before, function.params = function.params, [function.params[place] for place in kept]
    return function.params != before


def separate_entries(module: Module) -> Module:
    """Give a function that is both called and entered from outside a second name, since only calls share storages."""
    nodes = [node for node in module.walk() if "callee" in node.attrs]
    entered = {"main", *(node.attrs["callee"] for node in nodes if node.op not in CALLS)}
    both = [
        name
        for name in module.functions
        if name in entered and any(n.attrs["callee"] == name for n in nodes if n.op in CALLS)
    ]
    if not both:
        return module
    module = Rewriter(module).run()
    for name in both:
        inner, old = module.unused_name(name + "_body"), module.functions[name]
        module.functions[inner] = old
        for node in module.walk():
            if node.op in CALLS and node.attrs["callee"] == name:
                node.attrs = {**node.attrs, "callee": inner}
        attrs = {"callee": inner, "results": tuple(loosen(result.type) for result in old.results)}
        with Builder(module):
            made = structure.function(name, [p.type for p in old.params], lambda *a, attrs=attrs: ops.call(*a, **attrs))
        for param, original in zip(made.params, old.params, strict=True):
            param.name = original.name
    return module
