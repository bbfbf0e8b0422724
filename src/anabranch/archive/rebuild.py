"""Infers again all that a loaded graph claims about sizes and failures.

Back ends leave out a bounds check where the types prove it, so a false claim would let a file reach outside a tensor.
Inside a function the type rules decide. Across calls, and from one run to the next, a constant size is kept only if
every value that arrives there has it. The types of arguments stay, since each call checks them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import Builder, Module, Node, Value, ops, structure
from anabranch.ir.interface.signature import Signature
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import Type, common, erase, loosen


class _Rebuilder(Rewriter):
    def __init__(self, source: Module) -> None:
        super().__init__(source)
        self.params = {name: [loosen(v.type) for v in function.params] for name, function in source.functions.items()}
        self.results = {name: [loosen(v.type) for v in function.results] for name, function in source.functions.items()}
        self.settled = False

    def widen(self, declared: list[Type], place: int, value: Value) -> None:
        if not structure.is_undefined(value):
            wider = common(declared[place], loosen(value.type))
            self.settled &= wider == declared[place]
            declared[place] = wider

    def function(self, name: str, types: Sequence[Type]) -> None:
        old = self.source.functions[name]
        made = structure.function(name, types, lambda *params: self.region(old, params))
        for param, original in zip(made.params, old.params, strict=True):
            param.name = original.name
        for place, result in enumerate(made.results):
            self.widen(self.results[name], place, result)

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        attrs = node.attrs
        if "callee" not in attrs:
            return super().node(node, operands)
        callee = attrs["callee"]
        if callee == "main":
            raise TypeError('"main" is called')
        if node.op in (ops.call, ops.checkpoint):
            for place, operand in enumerate(operands):
                self.widen(self.params[callee], place, operand)
            return node.op.emit(operands, {**attrs, "results": tuple(self.results[callee])}).results
        # The other callers are expanded before they run, with the types that they then have.
        erased = [erase(type_) for type_ in self.params[callee]]
        self.settled &= erased == self.params[callee]
        self.params[callee] = erased
        loose = {"results": tuple(map(erase, attrs["results"]))} if "results" in attrs else {}
        return node.op.emit(operands, {**attrs, **loose}).results


def rebuild(module: Module, signature: Signature) -> Module:
    rebuilder, count = _Rebuilder(module), signature.arguments
    arguments, inputs = [param.type for param in module.main.params[:count]], rebuilder.params["main"]
    while True:
        rebuilder.settled = True
        with Builder() as builder:
            for name in module.functions:
                rebuilder.function(name, arguments + inputs[count:] if name == "main" else rebuilder.params[name])
        main, carried = builder.module.main, {carry.result: carry.input for carry in signature.carries}
        for carry in signature.carries:
            rebuilder.widen(inputs, carry.input, main.results[carry.result])
        for node in builder.module.walk():
            if node.op is ops.store and node.attrs["result"] in carried:
                rebuilder.widen(inputs, carried[node.attrs["result"]], node.operands[0])
        if rebuilder.settled:
            return builder.module
