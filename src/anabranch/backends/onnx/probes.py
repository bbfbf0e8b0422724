"""`try` around an operation that may fail. An ONNX run cannot go on after a failure, so it is foreseen instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import Node, Region, Value, as_value, ops, structure
from anabranch.ir.interface import patterns
from anabranch.ir.rewrite import Rewriter


def _failure(node: Node) -> type[BaseException] | None:
    """What a fallible node raises, if `_succeeds` can tell when it does."""
    if node.op is ops.check:
        error = node.attrs["error"]
        kind: Any = error.cls.base_class if isinstance(error, patterns.Object) else object
        return kind if issubclass(kind, Exception) else None
    if node.op in (ops.select, ops.list_get, ops.list_set, ops.list_delete):
        return IndexError
    divides = node.op is ops.scalar and node.attrs["fn"] in ("div", "ratio", "floordiv", "mod")
    return ZeroDivisionError if divides else None


def _succeeds(node: Node, operands: Sequence[Value]) -> Any:
    if node.op is ops.check:
        return operands[0]
    if node.op is ops.scalar:
        return operands[1].ne(0)
    length = operands[0].size(node.attrs["axis"]) if node.op is ops.select else ops.list_len(operands[0])
    return (operands[1] >= -length) & (operands[1] < length)


def is_foreseeable(region: Region) -> bool:
    return all(not node.may_fail or (not node.regions and _failure(node)) for node in region.nodes)


def foresee(rewriter: Rewriter, nodes: Sequence[Node]) -> Any:
    """The result of a probe of these nodes: each runs only once it is known to succeed."""
    for place, node in enumerate(nodes):
        operands = [rewriter.new[operand] for operand in node.operands]

        def run(node: Node = node, operands: list[Value] = operands) -> None:
            results = [] if node.op is ops.check else rewriter.node(node, operands)
            rewriter.new.update(zip(node.results, map(as_value, results), strict=True))

        if not node.fallible:
            run()
            continue
        kind = _failure(node) or Exception
        code = next(at for at, cls in enumerate(ops.PROBED_ERRORS, 1) if issubclass(kind, cls))

        def go_on(rest: Sequence[Node] = nodes[place + 1 :]) -> list[Any]:
            run()
            return [foresee(rewriter, rest)]

        return structure.branch(_succeeds(node, operands), go_on, lambda code=code: [code])[0]  # type: ignore[misc]
    return 0
