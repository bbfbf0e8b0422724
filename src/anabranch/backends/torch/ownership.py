"""Decides where the generated Python may change a tensor or a list in place.

A value is *owned* if nothing else referred to its memory when it was made. That is certain for a kernel's new result,
and false for inputs, constants and the items of lists. Across branches, loops and calls it is a flag known at run time.
Whatever refers to the memory later was derived from the value. So where the value is used for the last time and nothing
derived from it is alive, that use can *move* it: change it in place, or hand the flag on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from anabranch.ir import ListType, Module, Node, Region, Value, ops
from anabranch.ir.uses import Reads

LIST_CHANGES = {ops.list_append, ops.list_set, ops.list_insert, ops.list_delete, ops.list_concat}
CHANGES = {ops.update, ops.index_put, *LIST_CHANGES}
# Views of all of a tensor, with no element twice.
REARRANGEMENTS = {ops.reshape, ops.permute, ops.unsqueeze}
_NEW_LISTS = {ops.list_new, ops.list_slice, *LIST_CHANGES}
_NEW_TENSORS = {ops.update, ops.index_put, ops.clone, ops.full, ops.iota, ops.random, ops.bernoulli, ops.concat}
_NEW_TENSORS |= {ops.flip, ops.matmul, ops.linear, ops.conv, ops.max_pool, ops.attention, ops.softmax, ops.logsumexp}
_NEW_TENSORS |= {ops.conv_transpose, ops.conv_weight_gradient, ops.max_pool_gradient, ops.normalise}
_NEW_TENSORS |= {ops.layer_norm, ops.arg_reduce, ops.scan, ops.argsort, ops.nonzero}
_NEW_TENSORS |= {ops.list_stack, ops.list_cat, ops.list_tensor, ops.snapshot}


def allocates(node: Node) -> bool:
    """Whether the node's results are certain to be owned. The items of a new list are not."""
    if node.op is ops.reduce:
        return bool(node.attrs["axes"])
    if node.op is ops.index:  # PyTorch takes an index of rank 0 for an int, and gives a view.
        return any(at.rank for at in node.operands[1:])
    if node.op is ops.cast:
        return node.result.dtype is not node.operands[0].dtype
    return node.op.elementwise or node.op in _NEW_TENSORS or node.op in _NEW_LISTS


def _depth(value: Value) -> int:
    type_, depth = value.type, 0
    while isinstance(type_, ListType):
        type_, depth = type_.item, depth + 1
    return depth


def _derivations(node: Node, module: Module) -> Iterator[tuple[Value, Value]]:
    """Pairs of a value, and one that may refer to its memory or to that of its items."""
    if node.op is ops.if_:
        for region in node.regions:
            yield from zip(region.results, node.results, strict=True)
    elif node.op is ops.loop:
        (body,) = node.regions
        for sources in (node.operands[1:], body.results[1:]):
            yield from zip(sources * 2, [*body.params, *node.results], strict=True)
    elif node.op is ops.call:
        callee = module.functions[node.attrs["callee"]]
        yield from zip([*node.operands, *callee.results], [*callee.params, *node.results], strict=True)
    elif node.op in _NEW_LISTS or not allocates(node):
        yield from ((operand, result) for operand in node.operands for result in node.results)


class Ownership:
    def __init__(self, module: Module, reads: Reads) -> None:
        self._reads = reads
        self._derived: dict[Value, list[Value]] = defaultdict(list)
        self._lent: set[Value] = set()  # To Python code, which may keep them.
        self._moves: set[tuple[Node | Region, Value]] = set()
        self.overlapping: dict[Node, list[Value]] = {}  # The other operands of a change that may lie in its base.
        self.changed: dict[Value, set[int]] = {}  # What may share memory with a change's base, and its stores.
        nodes = list(module.walk())
        if any(node.op in CHANGES for node in nodes):
            self._link(nodes, module)
            for function in module.functions.values():
                self._visit(function, (), set())

    def moves(self, user: Node | Region, value: Value) -> bool:
        """Whether an operand of a node, or a result of a region, is the last thing that refers to its memory."""
        return (user, value) in self._moves

    def _link(self, nodes: Sequence[Node], module: Module) -> None:
        related: dict[Value, list[Value]] = defaultdict(list)
        for node in nodes:
            pairs = [pair for pair in _derivations(node, module) if not (pair[0].is_scalar or pair[1].is_scalar)]
            for source, derived in pairs:
                self._derived[source].append(derived)
            for first, second in pairs + ([(node.operands[0], node.result)] if node.op in CHANGES else []):
                related[first].append(second)
                related[second].append(first)
            if node.op is ops.opaque and node.attrs["effect"]:
                self._lent.update(node.operands)
        for node in nodes:
            waiting, slots = node.operands[:1] if node.op in CHANGES else [], set[int]()
            while waiting:
                if (value := waiting.pop()) not in self.changed:
                    self.changed[value] = slots
                    waiting += related[value]
        for node in nodes:
            if node.op is ops.store and node.operands[0] in self.changed:
                self.changed[node.operands[0]].add(node.attrs["result"])

    def _holders(self, value: Value) -> set[Value]:
        """The value, and all that may be it, be a view of it, or contain it."""
        depth, found, waiting = _depth(value), {value}, [value]
        while waiting:
            for derived in self._derived[waiting.pop()]:
                is_another_list = _depth(derived) == depth and derived.node and derived.node.op in _NEW_LISTS
                if derived not in found and _depth(derived) >= depth and not is_another_list:
                    found.add(derived)
                    waiting.append(derived)
        return found

    def _visit(self, region: Region, given: Sequence[Value], outer: set[Value]) -> None:
        """`outer` is what stays alive throughout the region."""
        deaths = self._reads.deaths(region, given)
        alive = {value for value in (*outer, *given, *region.params) if value in self.changed}
        alive.difference_update(deaths.get(None, ()))
        for node in region.nodes:
            dead = [value for value in deaths.get(node, ()) if value not in node.results]
            if node.op in CHANGES:
                self._change(node, dead, alive)
            elif node.op in REARRANGEMENTS or node.op in (ops.loop, ops.call):
                self._hand_on(node, self._reads.of(node), dead, alive)
            for inner in node.regions:
                if node.op is ops.if_:
                    self._visit(inner, dead, alive.difference(dead))
                else:
                    self._visit(inner, (), alive.difference(dead).union(self._reads.free(inner)))
            alive.update(value for value in node.results if value in self.changed)
            alive.difference_update(deaths.get(node, ()))
        self._hand_on(region, region.results, deaths.get(region, ()), alive)

    def _rivals(self, value: Value, used: list[Value], dead: Iterable[Value], alive: set[Value]) -> set[Value] | None:
        """What else is alive and may refer to the value's memory. None if the value itself is needed elsewhere."""
        if value not in self.changed or value not in dead or used.count(value) > 1:
            return None
        holders = self._holders(value)
        return (holders & alive) - {value} if holders.isdisjoint(self._lent) else None

    def _hand_on(self, user: Node | Region, used: list[Value], dead: Iterable[Value], alive: set[Value]) -> None:
        self._moves.update((user, value) for value in used if self._rivals(value, used, dead, alive) == set())

    def _change(self, node: Node, dead: list[Value], alive: set[Value]) -> None:
        base = node.operands[0]
        rivals = self._rivals(base, node.operands, dead, alive)
        if rivals is not None and all(rival in dead and rival.is_tensor for rival in rivals):
            self._moves.add((node, base))
            self.overlapping[node] = [operand for operand in dict.fromkeys(node.operands) if operand in rivals]
