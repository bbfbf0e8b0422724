"""Tensors that require grad although autograd recorded nothing for them.

Under `no_grad`, a view shows the `requires_grad` of its base and has no history. The graph takes such a view of a
`detach` that keeps the flag. A call that is under `no_grad` as a whole has no `detach` at all, unless it turns out to
ask about such a view, or about a weight that a branch, loop or list picks.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch

from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.pytorch import ambient, identity
from anabranch.ir import Module, Node, Value, ops
from anabranch.ir.derivatives import flag_sources, is_differentiable, is_leaf_mark, keeps_flag
from anabranch.torchlib import private, storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def is_view(m: Machine, x: Value) -> bool:
    """Whether it is a view that was taken without gradients, of a tensor that may require them."""
    if x in m.producers and m.producers[x].records:
        return False
    return keeps_flag(storage.root(x, until=(ops.detach, ops.watch)).node)


def _reached(starts: Iterable[Value], edges: Mapping[Value, list[Value]]) -> set[Value]:
    found, pending = set[Value](), list(starts)
    while pending:
        if (value := pending.pop()) not in found and is_differentiable(value.type):
            found.add(value)
            pending += edges.get(value, ())
    return found


def _flag_edges(module: Module, views_only: bool) -> dict[Value, list[Value]]:
    """For each value, those whose `requires_grad` it may take on."""
    edges = collections.defaultdict(list, identity.Flows(module).sources)
    for node in module.walk():
        for y in node.results if node.op.view or node.attrs.get("rule") == "parted" or not views_only else ():
            edges[y] += flag_sources(node)
        if "callee" in node.attrs and node.attrs["callee"] in module.functions:
            for y, inner in zip(node.results, module.functions[node.attrs["callee"]].results, strict=False):
                edges[y].append(inner)
    return edges


def _may_require_grad(m: Machine, values: Iterable[Value]) -> bool:
    inputs = [x for x in values if x in m.outside.by_value]
    return any(
        not isinstance(m.outside.by_value[x].example, torch.Tensor)
        or m.outside.ask(x, "requires_grad", "has another `requires_grad`")
        for x in inputs
    )


def _hides_flag(x: torch.Tensor | None) -> bool:
    base = None if x is None else private.base_of(x)
    return base is not None and not base.requires_grad


def _has_plain_base(m: Machine, x: Value) -> bool:
    """Whether it is itself a view of a tensor that requires no grad. That is the base of its own views too."""
    if given := m.outside.by_value.get(x):
        if not isinstance(given.example, torch.Tensor):
            return False
        return m.outside.adopt(_hides_flag(given.example), given.source.step(given.source.path.apply(_hides_flag)))
    if x.node is None or not is_leaf_mark(x.node):
        return False
    viewed = x.node.operands[0]
    return storage.root(viewed, until=[ops.detach]) is not viewed or _has_plain_base(m, viewed)


def _settle(m: Machine, mark: Node, views: Mapping[Value, list[Value]]) -> None:
    if _has_plain_base(m, storage.root(mark.operands[0], until=(ops.detach, ops.watch))):
        mark.attrs = {}
    elif any(_has_plain_base(m, x) and (x.node or _may_require_grad(m, [x])) for x in _reached(mark.operands, views)):
        m.location = mark.location
        cause = "under `no_grad`, this takes a view of a tensor that may be a view on which `requires_grad` was set"
        raise Refusal(cause, "`detach()` it first")


def _may_have_history(x: Value, edges: Mapping[Value, list[Value]]) -> bool:
    def is_source(y: Value) -> bool:
        return not edges.get(y) if y.node is None else y.node.op is ops.opaque or "callee" in y.node.attrs

    return any(map(is_source, _reached([x], edges)))


def _drop_layout_tests(module: Module, edges: Mapping[Value, list[Value]]) -> None:
    """Under `no_grad`, `contiguous` branches on the strides, to keep the history of a tensor that it need not copy.

    That is slow to compile, and needless where the finished graph shows that there is no history.
    """
    nodes = list(module.walk())
    if any(node.op is ops.watch or (node.op is ops.write and node.attrs["tracked"]) for node in nodes):
        return  # These give a history to a tensor that began without one.
    for node in nodes:
        if node.op is ops.if_ and len(node.results) == 1 and not any(region.nodes for region in node.regions):
            test, (own,), (other,) = node.operands[0].made_by(ops.has_order), *(each.results for each in node.regions)
            copy = other.made_by(ops.contiguous)
            alias = copy and copy.operands[0].made_by(ops.detach)
            is_such = test and alias and test.operands[0] is own is alias.operands[0]
            if is_such and not _may_have_history(own, edges):
                node.op, node.operands, node.regions = ops.contiguous, [own], []
    regions = [*module.functions.values(), *(region for node in nodes for region in node.regions)]
    used = {x for node in nodes for x in node.operands}.union(*(region.results for region in regions))
    for region in regions:
        region.nodes[:] = [node for node in region.nodes if node.op is not ops.has_order or node.result in used]


def finish(m: Machine) -> None:
    """Capture again if an answer was wrong, and make a plain `detach` of each one whose flag nobody can see."""
    if m.taken_for_untracked and _may_require_grad(m, _reached(m.taken_for_untracked, _flag_edges(m.module, True))):
        ambient.track_gradients(m)
    nodes = list(m.module.walk())
    if marks := list(filter(keeps_flag, nodes)):
        seen = [node.operands[0] for node in nodes if node.op in (ops.requires_grad, ops.store)]
        seen += [node.operands[1] for node in nodes if node.op is ops.write and node.attrs["tracked"]]
        edges, views = _flag_edges(m.module, False), _flag_edges(m.module, True)
        live = _reached([*m.module.main.results, *seen], edges)
        _drop_layout_tests(m.module, edges)
        for mark in marks:
            if mark.result in live:
                _settle(m, mark, views)
            else:
                mark.attrs = {}
