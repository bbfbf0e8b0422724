"""Finds which tensors may share a storage while one of them is written.

A *root* is a tensor or list that is no certain view of another: an allocation, a parameter, or what a branch, loop,
call or list hands on. Treating each root as a variable with contents of its own is right unless some write goes
through one root while another that may share its storage is still needed. Roots that references flow between form
a *class*, and a class with such a conflict lives in a `Heap`.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from anabranch.ir import Module, Node, Region, Value, ops
from anabranch.ir.derivatives import is_differentiable, keeps_flag
from anabranch.passes.memory.flow import CALLS, LIST_OPS, refers, transfers
from anabranch.passes.memory.strides.layouts import Layouts

MARKS = (ops.detach, ops.watch)


@dataclass(eq=False)
class Heap:
    """A class whose storages are the items of one list, with handles to them in place of references."""

    example: Value
    moved: bool = False  # Whether a reference to less than a whole row-major storage is ever handed on.
    cut: bool = False  # Whether a detached one is.
    keeps_flag: bool = False  # Whether one is that was taken under `no_grad`.
    inputs: list[int] = field(default_factory=list)  # The written inputs among them.


class Aliases:
    def __init__(self, module: Module) -> None:
        self.module, self.layouts = module, Layouts(module)
        self.roots: dict[Value, Value] = {}
        self.clock = itertools.count()
        self.born: dict[Value | Node, int] = {}
        self.last: dict[Value, int] = {}
        self.loops: list[tuple[int, set[Value]]] = []
        self.order: list[Node] = []  # Inner nodes come before their owner.
        for function in module.functions.values():
            self._scan(function)
            self.last.update(dict.fromkeys(function.params, next(self.clock)))  # The caller may still need them.
        self.edges = [(target, source) for node in self.order for target, source in self.passed(node)]
        self.parent: dict[Value, Value] = {}
        for target, source in self.edges:
            self.parent[self.class_of(target)] = self.class_of(source)
        self.shared: dict[Value, set[Value]] = defaultdict(set)

    def root(self, value: Value) -> Value:
        return self.roots.get(value, value)

    def chain(self, value: Value) -> Iterator[Node]:
        """The views from `value` back to its root."""
        while value in self.roots and value.node is not None:
            yield value.node
            value = value.node.operands[0]

    def class_of(self, value: Value) -> Value:
        value = self.root(value)
        while (above := self.parent.get(value, value)) is not value:
            self.parent[value] = value = self.parent.get(above, above)
        return value

    @functools.cached_property
    def written(self) -> set[Value]:
        """The classes of all targets of writes."""
        return {self.class_of(node.operands[0]) for node in self.order if node.op is ops.write}

    def is_uncertain(self, node: Node) -> bool:
        return node.op.view and self.layouts.aliases(node) is None

    def passed(self, node: Node) -> Iterable[tuple[Value, Value]]:
        return [(node.result, node.operands[0])] if self.is_uncertain(node) else transfers(node, self.module)

    def allocates(self, node: Node) -> bool:
        """Whether the node's results may be new storages."""
        if node.op.view:
            return not self.layouts.aliases(node)
        return not (node.regions or node.op in CALLS or node.op in LIST_OPS or node.op is ops.undefined)

    def _scan(self, region: Region) -> None:
        self.born.update(dict.fromkeys(region.params, next(self.clock)))
        for node in region.nodes:
            self.born[node] = now = next(self.clock)
            if node.op not in (ops.size, ops.list_len):
                self._use(node.operands, now)
            if node.op is ops.loop:
                self.loops.append((now, set()))
            for inner in node.regions:
                self._scan(inner)
            if node.op is ops.loop:
                self.last.update(dict.fromkeys(self.loops.pop()[1], next(self.clock)))
            if node.op.view and self.layouts.aliases(node):
                self.roots[node.result] = self.root(node.operands[0])
            self.born.update(dict.fromkeys(node.results, next(self.clock)))
            self.order.append(node)
        self._use(region.results, next(self.clock))

    def _use(self, values: Sequence[Value], now: int) -> None:
        for root in map(self.root, filter(refers, values)):
            self.last[root] = now
            for start, kept in self.loops:
                if start > self.born[root]:
                    kept.add(root)
                    break

    def is_live(self, root: Value, time: int) -> bool:
        return self.born[root] < time < self.last.get(root, 0)

    def find_sharing(self, classes: set[Value]) -> None:
        """Fill `shared` for these classes: the pairs of roots, needed at the same time, that may share a storage."""
        nodes = [node for node in self.order if any(self.class_of(pair[0]) in classes for pair in self.passed(node))]
        nodes.sort(key=self.born.__getitem__)
        steps = [step for node in nodes for step in self._steps(node)]
        steps.sort(key=lambda step: self.born[step[1][0]])
        while any([self._share(*step) for step in steps if step[1]]):  # noqa: C419
            pass

    def _steps(self, node: Node) -> list[tuple[Node, list[Value], list[Value]]]:
        """Values that are defined together, and the values that they take their references from."""
        if node.op is ops.if_:
            rows = [(node.results, side.results) for side in node.regions]
        elif node.op is ops.loop:
            (body,) = node.regions
            rows = [(body.params, node.operands[1:]), (body.params, body.results[1:]), (node.results, body.params)]
        elif node.op in CALLS:
            rows = [(node.results, node.operands)]
        else:
            rows = [(node.results, [source]) for _, source in self.passed(node)]
        return [(node, *row) for row in rows if row[0]]

    def _reach(self, root: Value) -> set[Value]:
        return {root, *self.shared.get(root, ())}

    def _share(self, node: Node, targets: list[Value], given: list[Value]) -> bool:
        pairs = []
        if node.op in CALLS:
            callee = self.module.functions[node.attrs["callee"]]
            inner = dict(zip(targets, map(self.root, callee.results), strict=True))
            pairs = [(a, b) for a, b in itertools.combinations(targets, 2) if inner[a] in self._reach(inner[b])]
            arguments = list(zip(callee.params, given, strict=True))
            links = [(t, value) for t in targets for param, value in arguments if param in self._reach(inner[t])]
        else:
            links = list(zip(targets, given, strict=True))
        takers: dict[Value, list[Value]] = defaultdict(list)
        for target, source in links:
            if refers(target) and not (source.node and source.node.op is ops.undefined):
                takers[self.root(source)].append(target)
        for source, mine in takers.items():
            for other in self._reach(source):
                partners = [*takers.get(other, ()), *[other] * self.is_live(other, self.born[mine[0]])]
                pairs += itertools.product(mine, partners)
        new = [(a, b) for a, b in pairs if a is not b and b not in self.shared[a]]
        for a, b in new:
            self.shared[a].add(b)
            self.shared[b].add(a)
        return bool(new)

    def repeats_an_item(self, node: Node) -> bool:
        """Whether the node may put two references to one storage in a list."""
        roots = [self.root(operand) for operand in node.operands if refers(operand)] if node.op in LIST_OPS else []
        distinct = set(roots)
        return len(distinct) < len(roots) or any(not distinct.isdisjoint(self.shared.get(root, ())) for root in roots)

    def upstream(self, roots: Iterable[Value]) -> set[Value]:
        """These roots, and all that may hand them a reference."""
        sources: dict[Value, list[Value]] = defaultdict(list)
        for target, source in self.edges:
            sources[target].append(self.root(source))
        return closure(roots, sources)


def closure(start: Iterable[Value], following: dict[Value, list[Value]]) -> set[Value]:
    found, pending = set(), list(start)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += following.get(value, ())
    return found


class Writes:
    """Sorts the written classes into variables and heaps, and finds what each branch, loop and call changes."""

    def __init__(self, aliases: Aliases) -> None:
        self.aliases, self.module = aliases, aliases.module
        self.variables: set[Value] = set()  # Roots that are written.
        self.tracked: set[Value] = set()  # Those whose gradient history changes too.
        self.histories: set[Value] = set()  # Detached views that gain a history of their own.
        calls = [node for node in aliases.order if node.op is ops.write or node.op in CALLS]
        while any([self._note(*each) for node in calls for each in self.targets(node)]):  # noqa: C419
            pass
        self.classes = {aliases.class_of(root) for root in self.variables}
        aliases.find_sharing(self.classes)
        self.heaps = {aliases.class_of(value): Heap(value) for value in self._conflicts(calls)}
        reached = aliases.upstream(self.variables)
        tracked = aliases.upstream(self.tracked)
        self.inputs: dict[int, bool] = {}  # For each written input, whether its history may change.
        for place, param in enumerate(self.module.main.params):
            if (heap := self.heap(param)) and param in reached:
                heap.inputs.append(place)
                self.inputs[place] = param in tracked
            elif param in self.variables:
                self.inputs[place] = param in self.tracked
        self.variables = {root for root in self.variables if not self.heap(root)}
        self._describe_heaps()
        self.changed: dict[Node, dict[Value | Heap, None]] = {}
        for node in aliases.order if self.classes else ():
            self.changed[node] = self._changes(node)

    def heap(self, value: Value) -> Heap | None:
        return self.heaps.get(self.aliases.class_of(value)) if self.heaps else None

    def targets(self, node: Node) -> list[tuple[Value, bool]]:
        """What a node writes through, and whether the write is tracked."""
        if node.op is ops.write:
            return [(node.operands[0], node.attrs["tracked"] and is_differentiable(node.operands[0].type))]
        if node.op not in CALLS:
            return []
        pairs = zip(self.module.functions[node.attrs["callee"]].params, node.operands, strict=True)
        return [(value, param in self.tracked) for param, value in pairs if param in self.variables]

    def _mark(self, value: Value) -> Node | None:
        return next((view for view in self.aliases.chain(value) if view.op in MARKS), None)

    def _note(self, target: Value, tracked: bool) -> bool:
        root, mark, before = self.aliases.root(target), self._mark(target), len(self.variables) + len(self.tracked)
        self.variables.add(root)
        if tracked:
            (self.histories if mark else self.tracked).add(mark.result if mark else root)
        return len(self.variables) + len(self.tracked) > before

    def _conflicts(self, nodes: list[Node]) -> Iterator[Value]:
        aliases, inputs = self.aliases, set(self.module.main.params)
        following: dict[Value, list[Value]] = defaultdict(list)
        starts = []

        def is_expanded(value: Value) -> bool:
            return any(view.op is ops.expand for view in aliases.chain(value))

        for target, source in aliases.edges:
            if not (target.node and target.node.op is ops.contiguous):
                following[aliases.root(source)].append(target)
                starts += [target] * is_expanded(source)
        repeating = closure(starts, following)  # Contents of their own would lose that some elements are one.
        for node in nodes:
            for target, _ in self.targets(node):
                root = aliases.root(target)
                others = aliases.shared.get(root, set())
                clash = any(aliases.is_live(other, aliases.born[node]) for other in others)
                if node.op in CALLS:
                    # A callee that fails could not say what it has written to an input.
                    beside = [aliases.root(operand) for operand in node.operands]
                    clash = clash or root in inputs or beside.count(root) > 1 or not others.isdisjoint(beside)
                if clash or root in repeating or is_expanded(target):
                    yield root

    def _describe_heaps(self) -> None:
        aliases = self.aliases
        for target, source in aliases.edges:
            if heap := self.heap(target):
                views = [view.op for view in aliases.chain(source)]
                heap.cut |= any(op in MARKS for op in views)
                heap.keeps_flag |= any(map(keeps_flag, aliases.chain(source)))
                heap.moved |= any(op not in MARKS for op in views)
        for node in aliases.order if self.heaps else ():
            if node.op in (ops.reshape, ops.view, ops.contiguous):
                for heap in filter(None, map(self.heap, (node.operands[0], node.result))):
                    heap.moved = True

    def _changes(self, node: Node) -> dict[Value | Heap, None]:
        aliases = self.aliases
        found: list[Value | Heap | None] = []
        for target, _ in self.targets(node):
            mark = self._mark(target)
            found += [self.heap(target) or aliases.root(target)]
            found += [mark.result] if mark and mark.result in self.histories and not self.heap(target) else []
        if node.op in CALLS:
            found += map(self.heap, [*node.operands, *node.results])
        elif self.heaps and aliases.allocates(node):
            found += map(self.heap, node.results)
        found += [key for region in node.regions for inner in region.nodes for key in self.changed[inner]]
        start = aliases.born[node]
        return {key: None for key in found if isinstance(key, Heap) or (key is not None and aliases.born[key] < start)}
