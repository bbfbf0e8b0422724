"""The call graph."""

from __future__ import annotations

from anabranch.ir import Builder, Module, ops, structure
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
