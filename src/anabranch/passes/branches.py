"""Merges neighbouring branches on one condition.

    if c: a = f(x)    ->    if c: a = f(x); b = g(a)
    if c: b = g(a)

`simplify` prepares for this, by turning a flag that a branch sets into that branch's condition.
"""

from __future__ import annotations

from anabranch.ir import Module, Node, Region, Value, ops


def _merge_within(region: Region) -> bool:
    kept: list[Node] = []
    # The last branch, while all after it can go before it, and what its results are on each side.
    last: Node | None = None
    sides: tuple[dict[Value, Value], ...] = ()
    merged = False
    for node in region.nodes:
        if last is not None and node.op is ops.if_ and node.operands == last.operands:
            for mine, other, known in zip(last.regions, node.regions, sides, strict=True):
                other.substitute(known)
                mine.nodes += other.nodes
                mine.results += other.results
                known.update(zip(node.results, other.results, strict=True))
            for result in node.results:
                result.node = last
            last.results += node.results
            merged = True
        elif node.op is ops.if_:
            last, sides = node, tuple(dict(zip(node.results, side.results, strict=True)) for side in node.regions)
            kept.append(node)
        elif last is None or _is_pinned(node) or any(value in sides[0] for value in node.operands):
            last = None
            kept.append(node)
        else:
            kept.insert(-1, node)
    region.nodes = kept
    return any([merged, *(_merge_within(inner) for node in kept for inner in node.regions)])


def _is_pinned(node: Node) -> bool:
    """A branch may hold a check that makes a later node safe, so only nodes that read nothing, or flags, move."""
    return bool(node.operands or node.regions or node.op.has_effect(node) or node.fallible) and not (
        node.op is ops.scalar and node.attrs["fn"] == "not"
    )


def merge_branches(module: Module) -> bool:
    """In place. True if any were merged."""
    return any([_merge_within(function) for function in module.functions.values()])  # noqa: C419
