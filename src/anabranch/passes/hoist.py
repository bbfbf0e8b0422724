"""Moves work that is the same in every iteration out of its loop.

    while going: x = x @ w.exp()    ->    e = w.exp(); while going: x = x @ e

What could fail, or read an undefined value, is never run on speculation: it moves only if nothing observable comes
before it in the body, and then the loop's first condition guards it.
"""

from __future__ import annotations

from anabranch.ir import BOOL, Module, Node, Region, Value, ops
from anabranch.ir.types import instantiate, loosen

_STAYS = {ops.watch, ops.gradient, ops.custom_gradient, ops.batch_call, ops.opaque, ops.undefined}
# A back end fuses these into their users, or gets them for nothing. They move only for the sake of other nodes.
_CHEAP = {ops.const, ops.constant, ops.full, ops.iota, ops.size, ops.scalar, ops.keep_history}


def is_defined(value: Value) -> bool:
    """Whether it certainly is."""
    node = value.node
    return node is not None and not (node.regions or node.op.many or node.op in (ops.undefined, ops.list_get))


def _is_safe(node: Node) -> bool:
    return not node.fallible and all(map(is_defined, node.operands))


def _is_work(node: Node) -> bool:
    return node.op not in _CHEAP and not node.op.view and any(not result.is_list for result in node.results)


def _invariants(body: Region) -> list[Node]:
    varying, found = set(body.params), []
    observed = guarded = False
    for node in body.nodes:
        stays = node.regions or node.op in _STAYS or node.op.has_effect(node)
        fixed = not stays and varying.isdisjoint(node.operands)
        if fixed and not (node.fallible and observed) and (not guarded or all(map(is_defined, node.operands))):
            found.append(node)
        else:
            varying.update(node.results)
            observed = observed or bool(node.regions) or node.fallible or node.op.has_effect(node)
            guarded = guarded or bool(node.regions) or node.op in (ops.check, ops.call, ops.checkpoint)
    moved: list[Node] = []
    needed: set[Value] = set()
    ordered = False  # Once a node moves that is not safe, the checks before it must move too.
    for node in reversed(found):
        if _is_work(node) or not needed.isdisjoint(node.results) or (ordered and node.fallible):
            moved.append(node)
            needed.update(node.operands)
            ordered = ordered or not _is_safe(node)
    return moved[::-1]


def _guarded(loop: Node, moved: list[Node]) -> Node:
    """`if condition: moved; loop`, which takes over the loop's results."""
    always = Node(ops.const, [], {"value": True}, loop.location)
    always.results = [Value(BOOL, always)]
    branch = Node(ops.if_, loop.operands[:1], {}, loop.location, results=loop.results)
    for result in branch.results:
        result.node = branch
    loop.results = [Value(instantiate(loosen(result.type)), loop) for result in branch.results]
    branch.regions = [Region([], [*moved, always, loop], list(loop.results)), Region([], [], loop.operands[1:])]
    loop.operands = [always.result, *loop.operands[1:]]
    return branch


def _hoist_within(region: Region) -> bool:
    nodes: list[Node] = []
    changed = False
    for node in region.nodes:
        for inner in node.regions:
            changed |= _hoist_within(inner)
        moved = _invariants(node.regions[0]) if node.op is ops.loop else []
        if moved:
            changed, gone = True, set(moved)
            node.regions[0].nodes = [each for each in node.regions[0].nodes if each not in gone]
            safe = all(map(_is_safe, moved))
            nodes += [*moved, node] if safe or node.operands[0].constant else [_guarded(node, moved)]
        else:
            nodes.append(node)
    region.nodes = nodes
    return changed


def hoist_invariants(module: Module) -> bool:
    """In place. True if anything moved."""
    return any([_hoist_within(function) for function in module.functions.values()])  # noqa: C419
