"""Finds the tensors that PyTorch would save for a gradient, and that the program then changes behind autograd's back.

After a write under `no_grad` eager's backward pass fails, and after one through `.data` it reads the new elements. The
compiled one would read the old elements. A write before the tensor is saved does no harm.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from anabranch.autodiff.flow import Edges, Flow
from anabranch.ir import Location, Module, Node, Region, Value, ops
from anabranch.ir.derivatives import saved
from anabranch.passes.memory.aliases import closure
from anabranch.passes.memory.flow import transfers


class _Point(NamedTuple):
    """A place in the program: its function, its rank in program order, and the loops around it."""

    function: str
    rank: int
    loops: frozenset[Node]


class _Memory:
    """Which values may stand for the same memory, and where each is handed on."""

    def __init__(self, module: Module) -> None:
        self.module, self._ranks = module, itertools.count()
        self.defined: dict[Value, _Point] = {}
        self.points: dict[Node, _Point] = {}
        self.uses: dict[Value, list[tuple[Value, _Point]]] = defaultdict(list)
        self.sources: Edges = defaultdict(list)
        for name, function in module.functions.items():
            self._visit(function, name, frozenset())
        self.targets = {x: [target for target, _ in uses] for x, uses in self.uses.items()}

    def _visit(self, region: Region, function: str, loops: frozenset[Node]) -> None:
        self.defined |= dict.fromkeys(region.params, _Point(function, next(self._ranks), loops))
        for node in region.nodes:
            start = end = self.points[node] = _Point(function, next(self._ranks), loops)
            inside = loops | {node} if node.op is ops.loop else loops
            for inner in node.regions:
                self._visit(inner, function, inside)
                end = _Point(function, next(self._ranks), inside)
            self.defined |= dict.fromkeys(node.results, end._replace(loops=loops))
            handed = list(transfers(node, self.module))
            if node.op.view and (node.op is not ops.watch or node.attrs):
                handed.append((node.result, node.operands[0]))
            for target, source in handed:
                self.sources[target].append(source)
                self.uses[source].append((target, end if any(source in x.results for x in node.regions) else start))
            if node.op is ops.keep_history:
                self.uses[node.operands[1]].append((node.result, start))

    def after(self, node: Node, x: Value) -> set[Value]:
        """What the memory of `x` may be handed to, or overwritten by, once the node has run."""
        now = self.points[node]

        def is_later(use: _Point, definition: _Point) -> bool:
            if use.function != now.function:
                return True
            is_in_a_later_iteration = bool((use.loops & now.loops) - definition.loops)
            return definition.rank <= now.rank and (use.rank > now.rank or is_in_a_later_iteration)

        names = closure([x], self.sources)
        return closure((y for z in names for y, use in self.uses[z] if is_later(use, self.defined[z])), self.targets)


def _untracked_writes(module: Module) -> list[Node]:
    """Not those that are tracked on another path. An operator in place saves a copy of what it overwrites."""
    choices = ([side.results for side in node.regions] for node in module.walk() if node.op is ops.if_)
    alternatives = {pair for first, second in choices for pair in zip(first, second, strict=True)}
    marks = (node for node in module.walk() if node.op is ops.keep_history)
    return [node for node in marks if (node.result, node.operands[0]) not in alternatives]


def overwritten(module: Module, wanted: Sequence[bool]) -> dict[int, Location | None]:
    """For each result whose gradient needs such a tensor, where the write is. Copies must be values of their own."""
    writes = _untracked_writes(module)
    if not writes:
        return {}
    flow, memory = Flow(module, wanted), _Memory(module)
    written = closure(closure((write.operands[1] for write in writes), memory.sources), memory.targets)
    found: dict[int, Location | None] = {}
    for place, y in flow.results.items():
        nodes = {x.node for x in flow.behind([y]) if x in flow.computed and x.node is not None}
        later = {z for node in nodes for x in saved(node, flow.values) if x in written for z in memory.after(node, x)}
        found.update((place, write.location) for write in writes if write.result in later)
    return found
