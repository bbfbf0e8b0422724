"""Turns the inputs that no call changes, such as weights, into constants.

main(%x, %weight): linear(%x, %weight)    ->    main(%x): linear(%x, constant(...))
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anabranch.ir import Builder, Module, Value, ops, structure
from anabranch.ir.interface.signature import Signature
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.memory.aliases import Aliases
from anabranch.passes.memory.purify import purify


def changing_inputs(module: Module, signature: Signature) -> set[int]:
    """The inputs that a call may rebind or write, be it a later call through state that now refers to them."""
    carried, main = {carry.input for carry in signature.carries}, module.main
    if not any(node.op is ops.write for node in module.walk()):
        return carried
    written, aliases, before = set(purify(module).written), Aliases(module), -1
    while len(written) > before:
        before = len(written)
        reached = {aliases.class_of(main.results[c.result]) for c in signature.carries if c.input in written}
        written.update(place for place, param in enumerate(main.params) if aliases.class_of(param) in reached)
    return carried | written


def freeze_inputs(module: Module, kept: Sequence[int], emit: Callable[[int], Value]) -> Module:
    """The module with only the `kept` inputs. `emit` adds the nodes for another, given its place, if that is read."""
    old = module.main
    read = {value for node in old.walk() for value in node.operands}
    read.update(old.results, *(region.results for node in old.walk() for region in node.regions))

    def main(*params: Value) -> list[Value]:
        inputs = dict(zip(kept, params, strict=True))
        for place, param in enumerate(old.params):
            if place not in inputs:
                inputs[place] = emit(place) if param in read else Value(param.type)
        return Rewriter(module).region(old, [inputs[place] for place in range(len(old.params))])

    with Builder() as builder:
        made = structure.function("main", [old.params[place].type for place in kept], main)
        builder.module.functions.update((name, each) for name, each in module.functions.items() if name != "main")
    for param, place in zip(made.params, kept, strict=True):
        param.name = old.params[place].name
    return builder.module
