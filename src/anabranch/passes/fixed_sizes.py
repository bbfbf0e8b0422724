"""Finds the sizes of inputs that a program leaves no choice of, such as the width that a layer's weights expect."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from anabranch.ir import CertainFailure, Module, Node, Region, ops, sizes
from anabranch.ir.types import dims, map_dims


def fixed_sizes(module: Module) -> dict[tuple[int, int], int]:
    """By input and axis: hinted sizes that some node accepts, although it would fail on others.

    This is a guess, to be guarded: the node may be in a loop that does not run, or a size of 1 may broadcast.
    """
    nodes = list(_outside_branches(module.main))
    read = {value for node in nodes for value in node.operands}
    places: dict[sizes.Expr, tuple[int, int]] = {}
    for place, param in enumerate(module.main.params):
        for axis, dim in enumerate(param.type.shape if param.is_tensor and param in read else ()):
            if sizes.symbols(dim) == {dim}:
                places.setdefault(dim, (place, axis))
    found = {}
    for node in nodes:
        for symbol in _checked_symbols(node) & places.keys():
            if (size := sizes.hint(symbol)) and size > 1 and _demands(node, symbol, size):
                found[places.pop(symbol)] = size
    return found


def _outside_branches(region: Region) -> Iterator[Node]:
    for node in region.nodes:
        yield node
        if node.op is ops.loop:
            yield from _outside_branches(node.regions[0])


def _compared(node: Node) -> list[sizes.Dim]:
    """The two ints that a `check` wants to be equal."""
    test = node.operands[0].made_by(ops.scalar) if node.op is ops.check else None
    return [dim for x in test.operands for dim in dims(x.type)] if test and test.attrs["fn"] == "eq" else []


def _checked_symbols(node: Node) -> set[sizes.Expr]:
    if node.regions or not node.fallible:
        return set()
    found = _compared(node) if node.op is ops.check else [dim for x in node.operands for dim in dims(x.type)]
    return {dim for dim in found if isinstance(dim, sizes.Expr)}


def _demands(node: Node, symbol: sizes.Expr, size: int) -> bool:
    if node.op is ops.check:
        return set(_compared(node)) == {symbol, size}
    fails = functools.partial(_fails, node, symbol)
    return fails(size + 1) and fails(2 * size) and (size == 2 or fails(size - 1)) and not fails(size)


def _fails(node: Node, symbol: sizes.Expr, size: int) -> bool:
    types = [map_dims(x.type, lambda dim: sizes.substitute(dim, {symbol: size})) for x in node.operands]
    try:
        node.op.infer(types, node.attrs)
    except CertainFailure:
        return True
    return False
