"""`requires_grad`: making a leaf of a tensor, and asking whether a tensor has a gradient history."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture.models import ambient
from anabranch.capture.models.registry import models
from anabranch.capture.signals import Refusal
from anabranch.capture.values import CONTENTS, Cell
from anabranch.ir import ListType, Node, Region, TensorType, Value, as_value, ops
from anabranch.ir.signature import RequiresGrad
from anabranch.torchlib import storage

if TYPE_CHECKING:
    from anabranch.capture.machine import Machine

_CALLS = (ops.call, ops.checkpoint, ops.batch_call)


def _is_differentiable(value: Value) -> bool:
    type_ = value.type
    while isinstance(type_, ListType):
        type_ = type_.item
    return isinstance(type_, TensorType) and (type_.dtype.is_float or type_.dtype.is_complex)


def _hands_on(node: Node) -> bool:
    """Whether its results come from only some of what it reads, which depends on the run."""
    return bool(node.regions) or node.op in _CALLS or node.op.name.startswith("list_")


def _tracked_writes(m: Machine) -> Iterator[Value]:
    """The storages that writes so far may have given a history."""
    regions = dict.fromkeys([*m.module.functions.values(), *(region for region, _ in m.scopes)])
    writes = (node for region in regions for node in region.walk() if node.op is ops.write and node.attrs["tracked"])
    return (storage.root(node.operands[0]) for node in writes if _is_differentiable(node.operands[0]))


def known_requires_grad(m: Machine, x: Value) -> bool | None:
    """None where the answer may depend on the run."""
    tracks, is_sure = m.plan.tracks_gradients, True
    pending, seen = [(x, True)], set()  # Each value, with whether `x` depends on it in every run.
    while pending:
        value, is_certain = entry = pending.pop()
        if entry in seen or not _is_differentiable(value) or not (tracks or value is x):
            continue
        seen.add(entry)
        node, given = value.node, m.outside.by_value.get(value)
        if value in m.variables:
            found = value is x or (node is not None and node.op is ops.watch) or None
        elif given is not None and isinstance(given.example, torch.Tensor):
            found = m.outside.ask(value, "requires_grad", "has another `requires_grad`")
        elif node is None or node.op in _CALLS:
            found = None
        else:
            found = False
            sources = () if node.op is ops.detach else node.inputs()
            if node.op is ops.custom_gradient:
                sources = node.operands[node.attrs["outputs"] :]
            pending += [(source, is_certain and not _hands_on(node)) for source in sources]
        if found and is_certain:
            return True
        is_sure &= found is False
    if not tracks or not seen:
        return False
    roots = {storage.root(value) for value, _ in seen}

    def is_picked(root: Value) -> bool:
        return root not in m.outside.by_value if root.node is None else _hands_on(root.node)

    if any(root in roots or is_picked(root) or any(map(is_picked, roots)) for root in _tracked_writes(m)):
        return None
    # What the open loop or function has yet to write reaches its next run.
    here = set(m.region.nodes)
    is_older = len(m.scopes) > 1 and any(root.node is not None and root.node not in here for root in roots)
    return False if is_sure and not is_older else None


def requires_grad(m: Machine, x: Value) -> Any:
    known = known_requires_grad(m, x)
    return ops.requires_grad(x) if known is None else known


def new_leaf(m: Machine, x: Value) -> Value:
    if not _is_differentiable(x):
        m.throw(RuntimeError, "only Tensors of floating point and complex dtype can require gradients")
    ambient.track_gradients(m)
    made = ops.watch(x, leaf=True)
    m.variables |= {x, made}
    return made


def _untrack(m: Machine, x: Value, regions: Iterable[Region]) -> None:
    """Detach the uses of an argument, other than those that make a leaf of it."""
    with m.inside(m.boundary.prologue, closed=True):
        untracked = ops.detach(x)
    for node in (node for region in regions for node in region.walk() if node.op is not ops.watch):
        node.operands = [untracked if operand is x else operand for operand in node.operands]


def _set_on_argument(m: Machine, x: Value, flag: bool) -> None:
    """The caller's tensor requires grad throughout the run if it does at any point, and gets its last flag after it."""
    flags, fields, key = m.boundary.requires_grad, m.heap.fields[id(m.ambient)], ("requires_grad", x)
    is_certain = len(m.scopes) == 1
    if x not in flags:
        is_used = any(x in node.operands and node.op is not ops.size for node in m.scopes[0][0].walk())
        matters = (is_used or not is_certain) and isinstance(m.outside.by_value[x].example, torch.Tensor)
        flags[x] = fields[key] = matters and m.outside.ask(x, "requires_grad", "has another `requires_grad`")
    if flag and not flags[x]:
        flags[x] = True
        _untrack(m, x, [m.region]) if is_certain else m.boundary.sometimes_leaves.append(x)
    m.heap.put((id(m.ambient), key), flag)


def flags_of_arguments(m: Machine, results: list[Value]) -> tuple[RequiresGrad, ...]:
    """At the end of the call. A flag that only a run can tell is added to the results."""
    inputs, found = [given.value for given in m.outside.inputs], []
    for x in m.boundary.sometimes_leaves:
        _untrack(m, x, m.module.functions.values())
    for x, during in m.boundary.requires_grad.items():
        last = m.heap.get((id(m.ambient), ("requires_grad", x)))
        found.append(RequiresGrad(inputs.index(x), during, None if last is during else len(results)))
        results += [] if last is during else [as_value(last)]
    return tuple(found)


@models(torch.Tensor.requires_grad_)
def set_requires_grad(m: Machine, x: Value, requires_grad: Any = True) -> Value:
    """The graph has a new value for the new variable, so the names that the current function has for it follow."""
    if x in m.outside.by_value and not m.outside.by_value[x].source.argument:
        raise Refusal("`requires_grad` of an outside tensor is changed", "set it before the call, or `detach()` first")
    flag, given = m.decide(requires_grad), m.identities.renamed.get(x, x)
    if x.node is not None and x.node.op is ops.list_get and x.node.operands[0] in m.outside.by_value:
        raise Refusal("`requires_grad` of a tensor in an outside list is changed", "set it before the call")
    if given in m.outside.by_value and _is_differentiable(x):
        _set_on_argument(m, given, flag)
    made = new_leaf(m, x) if flag else ops.detach(x)
    m.identities.renamed[made] = given
    for name, value in list(m.heap.fields[id(m.frame)].items()):
        owner, key = (value, CONTENTS) if type(value) is Cell else (m.frame, name)
        if m.heap.read(owner, key) is x:
            m.heap.write(owner, key, made)
    return made
