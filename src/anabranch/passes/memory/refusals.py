"""Refuses the programs whose writes or results depend on sharing that the graph does not know of.

A *parted* tensor is a view in eager and a copy in the graph: `z.real`, or `x.view(torch.int32)`. Reading it is exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from anabranch.errors import CaptureError
from anabranch.ir import Node, Value, ops
from anabranch.ir.explaining import explain
from anabranch.passes.memory.aliases import Aliases, Writes
from anabranch.passes.memory.flow import COMPLEX_VIEWS


def refusal(node: Node, cause: str, remedy: str) -> CaptureError:
    return CaptureError(explain(cause, remedy, node.location))


def is_parted(node: Node | None) -> bool:
    return node is not None and node.op is ops.arranged and node.attrs["rule"] == "parted"


def _maker(parted: Node) -> str:
    made = parted.operands[0].made_by(ops.opaque, *COMPLEX_VIEWS)
    if made is None:
        return "an assignment to `.data`" if parted.operands[1:] else "torch.as_tensor of a NumPy array"
    return made.attrs["name"] if made.op is ops.opaque else COMPLEX_VIEWS[made.op][0]


def _bases(aliases: Aliases, parted: Node) -> Iterator[Value]:
    for base in parted.operands[1:]:
        yield base
        if is_parted(node := aliases.root(base).node):
            yield from _bases(aliases, node)  # type: ignore[arg-type]


def refuse_parted_writes(aliases: Aliases) -> None:
    """A write to either side, while the view may be in use."""
    writes = [node for node in aliases.order if node.op is ops.write]
    in_main = set(aliases.module.main.walk())
    for parted in filter(is_parted, aliases.order):
        own = aliases.class_of(parted.result)
        classes = {own, *map(aliases.class_of, _bases(aliases, parted))}
        # A view that is handed to another iteration or function may be there at a write that stands before it.
        born = [aliases.born[target] for target, _ in aliases.edges if aliases.class_of(target) is own]
        start, end = -1, math.inf
        if parted in in_main:
            start = min([aliases.born[parted], *born])
            end = math.inf if born else aliases.last.get(parted.result, start)
        for node in writes:
            if start < aliases.born[node] <= end and aliases.class_of(node.operands[0]) in classes:
                raise refusal(
                    node, f"this writes to memory that {_maker(parted)} made a view of", "clone one of the two"
                )


def refuse_parted_results(aliases: Aliases, results: Iterable[Value]) -> None:
    """A result that is a view of what the caller can reach too."""
    leaving = set(map(aliases.class_of, results))
    visible = leaving.union(map(aliases.class_of, aliases.module.main.params))
    for parted in filter(is_parted, aliases.order):
        bases = map(aliases.class_of, _bases(aliases, parted))
        if aliases.class_of(parted.result) in leaving and not visible.isdisjoint(bases):
            cause = f"a result is a part of the view that {_maker(parted)} made of an input or of another result"
            raise refusal(parted, cause, "return a copy of it")


def guard_layouts(aliases: Aliases, writes: Writes) -> set[int]:
    """Refuse a write whose reach depends on unknown strides. Gives the inputs that must be row-major for the others."""
    layouts, row_major, exact = aliases.layouts, set[int](), {}
    for node in aliases.order:
        if node.op in (ops.reshape, ops.view, ops.contiguous):
            x = node.operands[0]
            if not writes.classes.isdisjoint(map(aliases.class_of, (x, node.result))):
                row_major |= layouts.assumes(node)
            if writes.heap(x) and x in layouts and (node.op is ops.view or aliases.is_uncertain(node)):
                row_major |= layouts[x].inputs
                exact.update({x: node} if aliases.is_uncertain(node) else {})
        elif node.op is ops.batch_call:
            callee = aliases.module.functions[node.attrs["callee"]]
            for each in callee.walk():
                roots = [aliases.root(target) for target, _ in writes.targets(each)]
                if roots and not aliases.upstream(roots).isdisjoint(callee.params):
                    raise refusal(each, "a function that runs on each row writes to its argument", "clone it first")
    for root in aliases.upstream(map(aliases.root, exact)) if exact else ():
        made = root.node
        if made and aliases.allocates(made) and not made.op.view and layouts[root].order is None:
            cause = f"whether this is a view or a copy depends on the strides of a `{made.op.name}` result"
            node = next(node for x, node in exact.items() if writes.heap(x) is writes.heap(root))
            raise refusal(node, cause + ", and one of the two is written", "use `.clone()` or `.view(...)`")
    return row_major
