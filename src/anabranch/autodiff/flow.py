"""Which values of a whole module a gradient may pass through, on any path."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from anabranch.ir import Module, Node, Value, ops
from anabranch.ir.derivatives import flag_sources, is_differentiable, is_leaf_mark
from anabranch.passes.memory.aliases import closure
from anabranch.passes.memory.flow import CALLS, LIST_OPS, transfers

Edges = dict[Value, list[Value]]


def reads_a_heap(node: Node | None) -> bool:
    """Whether it may be how purification gets a tensor out of a list of flat storages, anew for each use."""
    if node is None or node.op not in (ops.reshape, ops.index):
        return False
    return node.operands[0].rank == 1 and node.operands[0].made_by(ops.list_get) is not None


def merged(*graphs: Edges) -> Edges:
    found: Edges = defaultdict(list)
    for graph in graphs:
        for value, others in graph.items():
            found[value] += others
    return found


def reversed_edges(graph: Edges) -> Edges:
    found: Edges = defaultdict(list)
    for value, others in graph.items():
        for other in others:
            found[other].append(value)
    return found


class Flow:
    """Gradients start at the results, and end at the `wanted` inputs and at the leaves that the module makes."""

    def __init__(self, module: Module, wanted: Sequence[bool]) -> None:
        self.module = module
        self.handed: Edges = defaultdict(list)  # What branches, loops, calls and lists make a value stand for.
        self.rewritten: Edges = {}  # The storage that it is read from, or what it was before an untracked write.
        self.computed: Edges = {}
        ends = [x for x, want in zip(module.main.params, wanted, strict=False) if want]
        starts = list(module.main.results)
        for node in module.walk():
            for target, source in transfers(node, module):
                self.handed[target].append(source)
            if not node.regions and node.op not in CALLS and node.op not in LIST_OPS:
                operands = [x for x in flag_sources(node) if is_differentiable(x.type)]
                edges = self.rewritten if node.op is ops.keep_history or reads_a_heap(node) else self.computed
                edges.update((y, operands) for y in node.results if is_differentiable(y.type))
            ends += node.results if is_leaf_mark(node) else ()
            starts += node.operands if node.op is ops.requires_grad else ()
        self.same = merged(self.handed, self.rewritten)
        self.edges = merged(self.same, self.computed)
        self.values = closure(ends, reversed_edges(self.edges)) & closure(starts, self.edges)
        self.results = {place: y for place, y in enumerate(module.main.results) if y in self.values}

    @property
    def has_several_results(self) -> bool:
        return len(self.results) > 1 or any(y.is_list for y in self.results.values())

    @property
    def makes_leaves(self) -> bool:
        return any(is_leaf_mark(x.node) for x in self.behind(self.results.values()))

    def behind(self, values: Iterable[Value]) -> set[Value]:
        """These values, and those that their gradients may go to."""
        return closure(values, self.edges) & self.values

    def intermediates(self) -> set[Value]:
        """The tensors that may be a result, and are leaves, the source of another result, or views that are two."""
        returned, feeding = defaultdict(set), defaultdict(set)
        for place, y in self.results.items():
            names = closure([y], self.same) & self.values
            for value in names:
                returned[value].add(place)
            for value in self.behind(x for name in names for x in self.computed.get(name, ())):
                feeding[value].add(place)

        def is_related(value: Value) -> bool:
            places = returned[value] | feeding[value]
            is_several = len(places) > 1 or self.results[min(places)].is_list
            return is_several and bool(feeding[value] or (value.node and value.node.op.view))

        made = (value for value in list(returned) if value in self.computed and value.is_tensor)
        return {value for value in made if is_leaf_mark(value.node) or is_related(value)}
