"""The call graph."""

from __future__ import annotations

from anabranch.ir import Module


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
