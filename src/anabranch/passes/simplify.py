"""Folds constants, flags and identities, and computes each common subexpression once, while copying a module.

x.exp() * (1 + 2) + x.exp()    ->    e = x.exp(); e * 3 + e
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from anabranch.ir import Module, Node, Region, Value, as_value, current, ops, sizes, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.identities import RULES

# These may be given an undefined value, so they prove nothing about their operands.
PASS_THROUGH = {ops.if_, ops.loop, ops.call, ops.checkpoint, ops.batch_call, ops.custom_gradient, ops.opaque}
PASS_THROUGH |= {ops.store, ops.emit, ops.check, ops.list_new, ops.list_append, ops.list_set, ops.list_insert}
PASS_THROUGH |= {ops.snapshot}
_NEVER_MERGED = {ops.watch, ops.gradient, ops.custom_gradient, ops.batch_call, ops.opaque, ops.undefined, ops.list_new}


def _from_facts(dim: sizes.Dim) -> Any:
    """A size worked out from ints that are at hand, or None."""
    if isinstance(dim, int):
        return dim
    found = current().recall(dim)
    if found is not None:
        return found
    total: Any = 0
    for monomial, coefficient in dim.terms:
        factors = [_atom(atom) for atom in monomial]
        if any(factor is None for factor in factors):
            return None
        total = total + ops.product([*factors, coefficient])
    return total


def _atom(atom: sizes.Atom) -> Any:
    found = current().recall(sizes.Expr((((atom,), 1),)))
    if found is not None or not atom.arguments:
        return found
    parts = [_from_facts(argument) for argument in atom.arguments]
    if any(part is None for part in parts):
        return None
    if atom.kind == "positive":
        return ops.apply("maximum", parts[0], 0)
    if atom.kind != "broadcast" and sizes.equal(atom.arguments[1], 0) is not False:
        return None
    total = parts[0]
    for part in parts[1:]:
        total = ops.apply(atom.kind, total, part)
    return total


def _frozen(value: Any) -> Hashable:
    return id(value) if isinstance(value, np.ndarray) else value


class Simplifier(Rewriter):
    def __init__(self, source: Module) -> None:
        super().__init__(source)
        # Only the symbols that some `size` node asks for are read ahead.
        asked = (node.result.type.value for node in source.walk() if node.op is ops.size)
        self.asked = {symbol for dim in set(asked) for symbol in sizes.symbols(dim)}

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        builder, op = current(), node.op
        if op is ops.const:
            return [node.attrs["value"]]
        if op is ops.size:
            return [self.size(operands[0], node.attrs["axis"])]
        operands = [self.refined(operand) if operand.is_scalar else operand for operand in operands]
        if op is ops.if_:
            return self.branch(node, operands[0])
        if op is ops.check:
            if operands[0].constant is not True:
                op.emit(operands, node.attrs)
                self.assume(operands[0], True)
            return []
        if op not in PASS_THROUGH:
            self.note_sizes(node, operands)
        simpler = RULES[op](*operands, **node.attrs) if op in RULES else None
        if simpler is not None:
            return [simpler]
        if op is ops.scalar or node.regions or op in _NEVER_MERGED or op.has_effect(node):
            return super().node(node, operands)
        key = (op, *operands, *((name, _frozen(value)) for name, value in node.attrs.items()))
        found = builder.recall(key)
        if found is None:
            found = builder.remember(key, op.emit(operands, node.attrs).results[0])
        assert found.node is not None
        return found.node.results

    def size(self, x: Value, axis: int) -> Any:
        """From facts where possible: a `size` node would keep `x` alive, and so forbid an update in place."""
        found = _from_facts(x.type.shape[axis])
        return x.size(axis) if found is None else found

    def note_sizes(self, node: Node, operands: list[Value]) -> None:
        """An operand that is computed on is defined, so this is the earliest safe place to read its sizes."""
        builder = current()
        for old, new in zip(node.operands, operands, strict=True):
            if new.is_tensor:
                for axis, dim in enumerate(old.type.shape):
                    if dim in self.asked:
                        self.size(new, axis)
            elif new.is_scalar and isinstance(new.type.value, sizes.Expr) and builder.recall(new.type.value) is None:
                builder.remember(new.type.value, new)

    def refined(self, number: Value) -> Value:
        """What the enclosing branches and earlier checks make of a flag; for an int, the first with its fact."""
        fact = number.type.value
        if isinstance(fact, int):
            return as_value(fact)
        found = current().recall(("flag", number) if fact is None else fact)
        return number if found is None else found

    def assume(self, flag: Value, truth: bool) -> None:
        if flag.constant is not None:
            return
        current().remember(("flag", flag), as_value(truth))
        fn = flag.node.attrs["fn"] if flag.node is not None and flag.node.op is ops.scalar else None
        if flag.node is not None and fn in ("not", "and" if truth else "or"):
            for operand in flag.node.operands:
                current().remember(("flag", operand), as_value(truth != (fn == "not")))

    def branch(self, node: Node, condition: Value) -> Sequence[Any]:
        then, otherwise = node.regions
        if condition.node is not None and condition.node.attrs.get("fn") == "not":
            condition, then, otherwise = condition.node.operands[0], otherwise, then

        def side(region: Region, truth: bool) -> list[Value]:
            self.assume(condition, truth)
            return self.region(region)

        results = structure.branch(condition, lambda: side(then, True), lambda: side(otherwise, False))
        if condition.constant is not None or not results:
            return results
        for place, pair in enumerate(zip(*(region.results for region in results[0].node.regions), strict=True)):
            if pair[0].is_scalar and pair[0].type.kind is bool:
                a, b = (truth if x is condition else x.constant for x, truth in zip(pair, (True, False), strict=True))
                if a is not None and b is not None:
                    results[place] = a if a == b else condition if a else ~condition
        return results
