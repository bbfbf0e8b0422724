"""Removes what no result, effect or failure depends on: nodes, results of branches, carried values and stores.

    y = x.exp(); return x + 1    ->    return x + 1

A loop always stays, since that it may never end can be observed.
"""

from __future__ import annotations

from anabranch.ir import Module, Node, Region, Value, ops
from anabranch.passes.phis import keep_results

_READS = (ops.load, ops.snapshot)  # They keep their order among effects, but only their results matter.
Slot = int | tuple[int, ...]  # A result that is stored, or the inputs of an `overwrite`.


class _Liveness:
    def __init__(self, module: Module) -> None:
        self.live: set[Value | Node] = set()
        self.owner: dict[Node, Node] = {}
        self.sources: dict[Value, list[Value]] = {}
        self.pending: list[Value | Node] = []
        for function in module.functions.values():
            self.scan(function, None)
            self.pending += [*function.results, *self.roots(function)]
        while self.pending:
            item = self.pending.pop()
            if item not in self.live:
                self.live.add(item)
                self.pending += self.needs(item)

    def scan(self, region: Region, owner: Node | None) -> None:
        for node in region.nodes:
            if owner is not None:
                self.owner[node] = owner
            for inner in node.regions:
                self.scan(inner, node)
            if node.op is ops.if_:
                for result, *pair in zip(node.results, *(side.results for side in node.regions), strict=True):
                    self.sources[result] = pair
            elif node.op is ops.loop:
                (body,) = node.regions
                for place, (result, param) in enumerate(zip(node.results, body.params, strict=True), 1):
                    self.sources[result], self.sources[param] = [param], [node.operands[place], body.results[place]]

    def roots(self, region: Region) -> list[Node]:
        found = []
        for node in region.nodes:
            if node.fallible or node.op is ops.loop or (node.op.has_effect(node) and node.op not in _READS):
                found.append(node)
            if node.op is not ops.probe:
                found += [each for inner in node.regions for each in self.roots(inner)]
        return found

    def needs(self, item: Value | Node) -> list[Value | Node]:
        if isinstance(item, Value):
            return [*self.sources.get(item, ()), *([item.node] if item.node else [])]
        owner = [self.owner[item]] if item in self.owner else []
        if item.op is ops.probe:
            return [*owner, *self.roots(item.regions[0])]
        if item.op is ops.loop:
            return [*owner, item.operands[0], item.regions[0].results[0]]
        return [*owner, *item.operands]

    def sweep(self, region: Region) -> None:
        region.nodes = [node for node in region.nodes if node in self.live]
        for node in region.nodes:
            if node.op is ops.if_:
                keep_results(node, [result in self.live for result in node.results])
            elif node.op is ops.loop:
                keep_results(node, [param in self.live for param in node.regions[0].params])
            for inner in node.regions:
                self.sweep(inner)


def _observes(node: Node) -> bool:
    return node.may_fail or any(each.op in (ops.emit, ops.checkpoint, ops.load) for each in node.walk())


def _drop_stores(region: Region, unseen: frozenset[Slot], in_loop: bool = False) -> frozenset[Slot]:
    """`unseen` are the slots whose contents nothing observes from the region's end on. Gives those from its start.

    Ctrl-C observes them between the iterations of an outermost loop.
    """
    kept = []
    for node in reversed(region.nodes):
        if node.op is ops.store:
            if node.attrs["result"] in unseen:
                continue
            unseen |= {node.attrs["result"]}
        elif node.op is ops.overwrite and node.operands[0].constant == 0:
            if node.attrs["inputs"] in unseen:
                continue
            unseen |= {node.attrs["inputs"]} if len(node.operands) == 2 else set()
        elif node.op is ops.if_:
            unseen = frozenset.intersection(*(_drop_stores(side, unseen, in_loop) for side in node.regions))
        else:
            unseen = frozenset() if _observes(node) or (node.op is ops.loop and not in_loop) else unseen
            if node.op is ops.loop:
                _drop_stores(node.regions[0], unseen, True)
        kept.append(node)
    region.nodes = kept[::-1]
    return unseen


def remove_dead_code(module: Module, stores: bool = True) -> None:
    """In place. With `stores`, the early commits and overwrites that nothing can observe go too."""
    nodes = [node for node in module.walk() if node.op in (ops.store, ops.overwrite) or "callee" in node.attrs]
    if stores and any("callee" not in node.attrs for node in nodes):
        last = not any(node.attrs.get("callee") == "main" for node in nodes)
        for name, function in module.functions.items():
            _drop_stores(function, frozenset(range(len(function.results)) if name == "main" and last else ()))
    liveness = _Liveness(module)
    for function in module.functions.values():
        liveness.sweep(function)
