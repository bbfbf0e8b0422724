"""What purification must know to keep the autograd graph that eager builds around writes and views."""

from __future__ import annotations

from collections import defaultdict

from anabranch.ir import Module, Node, Region, Value, ops
from anabranch.ir.derivatives import is_differentiable, sources
from anabranch.passes.memory.aliases import MARKS, Aliases, closure
from anabranch.passes.memory.flow import transfers


def _handed(module: Module) -> dict[Value, list[Value]]:
    """What branches, loops and lists make each value stand for."""
    found: dict[Value, list[Value]] = defaultdict(list)
    for target, source in (pair for node in module.main.walk() for pair in transfers(node, module)):
        found[target].append(source)
    return found


def given_views(module: Module, aliases: Aliases) -> dict[Value, tuple[Value, Region]]:
    """The views that may be results, each with its root and the region that makes it."""
    given = closure(module.main.results, _handed(module))
    regions = [module.main, *(region for node in module.main.walk() for region in node.regions)]
    views = ((node.result, region) for region in regions for node in region.nodes if node.op.view)
    return {x: (aliases.root(x), region) for x, region in views if x in given}


def views_of_given_views(module: Module) -> set[Value]:
    """The views that may be a result, while a view that they were taken from is another."""
    handed, results = _handed(module), module.main.results
    nodes = (node for node in module.main.walk() if node.op.view and node.op not in MARKS)
    viewed = {node.result: node.operands[:1] for node in nodes if node.result.dtype.is_float}
    names, earlier = [closure([y], handed) & viewed.keys() for y in results], defaultdict(list, handed | viewed)
    found = set[Value]()
    for place, own in enumerate(names):
        others = set[Value]().union(*(each for at, each in enumerate(names) if at != place or results[at].is_list))
        found.update(x for x in own if not others.isdisjoint(closure(viewed[x], earlier)))
    return found


def _is_computed_from(value: Value, target: Value, depth: int = 4) -> bool:
    """True if a gradient passes from the one to the other within a few steps, as for an in-place operator."""
    operands = sources(value.node) if depth and value.node and not value.node.regions else ()
    earlier = (x for x in operands if is_differentiable(x.type))
    return value is target or any(_is_computed_from(x, target, depth - 1) for x in earlier)


def _may_leave_out(view: Node) -> bool:
    old = view.operands[0].type.shape
    if view.op is ops.select:
        return old[view.attrs["axis"]] != 1
    return view.op is ops.slice_ and view.result.type.shape != old


def discards_history(aliases: Aliases, write: Node) -> bool:
    """Whether it replaces a whole storage with something that was not computed from that."""
    target, value = write.operands[:2]
    return not any(map(_may_leave_out, aliases.chain(target))) and not _is_computed_from(value, target)
