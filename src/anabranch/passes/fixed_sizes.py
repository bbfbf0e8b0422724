"""Finds the sizes of inputs that a program leaves no choice of, such as the width that a layer's weights expect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from anabranch.ir import CertainFailure, Module, Node, Region, Value, ops, sizes
from anabranch.ir.types import dims, map_dims


def fixed_sizes(module: Module) -> dict[Any, sizes.Dim]:
    """By input and axis: what some node wants a size to be, in agreement with its hint. That is a constant, or else the
    symbol of another size, which is then among these too.

    This is a guess, to be guarded: the node may be in a loop that does not run, or a size of 1 may broadcast.
    """
    nodes = list(_outside_branches(module.main))
    read = {value for node in nodes for value in node.operands}
    places: dict[Any, tuple[int, int]] = {}
    for place, param in enumerate(module.main.params):
        for axis, dim in enumerate(param.type.shape if param.is_tensor and param in read else ()):
            if sizes.symbols(dim) == {dim}:
                places.setdefault(dim, (place, axis))
    found: dict[Any, Any] = {}
    for node in nodes:
        symbols = [dim for dim in _checked(node) if dim in places and (sizes.hint(dim) or 0) > 1]
        for at, symbol in enumerate(symbols):
            if (symbol := found.get(symbol, symbol)) not in places:
                continue
            size = sizes.hint(symbol)
            others = (found.get(other, other) for other in symbols[:at] if sizes.hint(other) == size)
            for wanted in (size, *(other for other in others if other != symbol)):
                if _demands(node, found, symbol, wanted):
                    found = {key: wanted if old == symbol else old for key, old in found.items()} | {symbol: wanted}
                    break
    return {places[dim]: found.get(dim, dim) for dim in (*found, *found.values()) if dim in places}


def _outside_branches(region: Region) -> Iterator[Node]:
    for node in region.nodes:
        yield node
        if node.op is ops.loop:
            yield from _outside_branches(node.regions[0])


def _compared(node: Node) -> list[sizes.Dim]:
    """The two ints that a `check` wants to be equal."""
    test = node.operands[0].made_by(ops.scalar) if node.op is ops.check else None
    return _dims(test.operands) if test and test.attrs["fn"] == "eq" else []


def _checked(node: Node) -> list[Any]:
    if node.regions or not node.fallible:
        return []
    return list(dict.fromkeys(_compared(node) if node.op is ops.check else _dims(node.operands)))


def _dims(values: list[Value]) -> list[Any]:
    return [dim for x in values for dim in dims(x.type)]


def _demands(node: Node, found: Mapping[Any, sizes.Dim], symbol: sizes.Expr, wanted: Any) -> bool:
    """Whether the node takes `wanted` for the symbol, and no other size near it."""
    if node.op is ops.check:
        return {found.get(dim, dim) for dim in _compared(node)} == {symbol, wanted}
    size = sizes.hint(symbol) or 0

    def fails(value: int) -> bool:
        def tried(dim: sizes.Dim) -> sizes.Dim:
            return sizes.substitute(sizes.substitute(dim, found), {wanted: size, symbol: value})

        try:
            node.op.infer([map_dims(x.type, tried) for x in node.operands], node.attrs)
        except CertainFailure:
            return True
        return False

    return fails(size + 1) and fails(2 * size) and (size == 2 or fails(size - 1)) and not fails(size)
