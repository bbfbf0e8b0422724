"""Finds the branches and loops that only pick among detached aliases of one tensor, and so need no heap.

    best = w.detach()                          best = w.detach()
    while ...:                                 while ...:
        w -= step                      ->          w -= step
        if better: best = w.detach()

That is what a program does which keeps a `state_dict()` without a copy.
"""

from __future__ import annotations

from collections import defaultdict

from anabranch.ir import Node, Value, ops
from anabranch.ir.structure import is_undefined
from anabranch.passes.memory.aliases import Aliases, closure


def _detached_from(x: Value) -> Value | None:
    found = None
    while (node := x.made_by(ops.detach)) and not node.attrs:
        found = x = node.operands[0]
    return found


def merge_detached_aliases(aliases: Aliases) -> bool:
    """In place. True if there were any. An alias that may get a history, or become a leaf, stays one of its own."""
    main, sources = aliases.module.main, defaultdict(list)
    tracked = (node.operands[0] for node in aliases.order if node.op is ops.write and node.attrs["tracked"])
    classes = aliases.written - set(map(aliases.class_of, tracked))
    picks = {x for node in main.walk() if node.op in (ops.if_, ops.loop) for x in node.results if x.is_tensor}
    picks |= {x for node in main.walk() if node.op is ops.loop for x in node.regions[0].params if x.is_tensor}
    leaves = (node.operands[0] for node in aliases.order if node.op is ops.watch)
    classes -= {aliases.class_of(x) for x in leaves if aliases.root(x) in picks}
    for target, source in aliases.edges:
        if target in picks and aliases.class_of(target) in classes:
            sources[target].append(source)
    shared: dict[Value, Node] = {}
    new: dict[Value, Value] = {}
    for target in list(sources):
        ends = {_detached_from(x) for x in closure([target], sources) if x not in picks and not is_undefined(x)}
        given = ends.pop() if len(ends) == 1 else None
        if given is not None and (given in main.params or given.node in main.nodes):
            if given not in shared:
                shared[given] = Node(ops.detach, [given], {})
                shared[given].results.append(Value(given.type, shared[given]))
            new[target] = shared[given].result
    main.substitute(new)
    for given, node in shared.items():
        main.nodes.insert(main.nodes.index(given.node) + 1 if given.node else 0, node)
    return bool(new)
