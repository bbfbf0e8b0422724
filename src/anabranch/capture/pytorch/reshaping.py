"""Tensors that become others in place: `x.data = y`, `resize_`, `squeeze_` and their like.

A value of the graph has one shape and one storage. So a new value takes the place of the old one in every slot of the
heap, and once the graph is whole it is checked that nothing still uses the old one under a name that was missed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.interpreter import calls, operators
from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.interpreter.values import Choice, is_tensor, put_together, take_apart
from anabranch.capture.plan import site_of
from anabranch.capture.pytorch import autograd, leaves
from anabranch.capture.pytorch.identity import Flows, passes_on
from anabranch.capture.world.outside import Input
from anabranch.guards import Predicate
from anabranch.ir import Module, Node, Region, Value, ops
from anabranch.ir.derivatives import saved
from anabranch.torchlib import private, storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_SAVE_NOTHING = (ops.detach, ops.size, ops.clone, ops.store, ops.gradient, ops.requires_grad)
_MISSED = "a tensor gets another shape or storage in place, and may have another name"
_REMEDY = "write with `copy_`, or give the new tensor to a variable, as in `x = x.unsqueeze(0)`"


class Retired(NamedTuple):
    mark: Node  # Where it happened. Its operand is the old value.
    with_views: bool  # Whether the storage itself was replaced.
    names: tuple[Value, ...] = ()  # Those under which it may still be read.


def _replaced(value: Any, old: Value, new: Value) -> Any:
    if value is old:
        return new
    if type(value) is Choice:
        options = tuple((when, _replaced(option, old, new)) for when, option in value.options)
        return value if all(a[1] is b[1] for a, b in zip(options, value.options, strict=True)) else Choice(options)
    if (split := take_apart(value)) is None:
        return value
    parts = [_replaced(part, old, new) for part in split[1]]
    return value if all(a is b for a, b in zip(parts, split[1], strict=True)) else put_together(split[0], parts)


def _outside_tensor(m: Machine, x: Value) -> Input | None:
    return m.outside.by_value.get(m.identities.as_given(x))


def _write_back(m: Machine, given: Input, data: Value) -> None:
    """The real tensor gets its new data as any other state does."""
    if m.plan.portable or not isinstance(given.example, torch.Tensor):
        raise Refusal(f"`{given.source.label}` gets another shape or storage, which only `jit` can do", _REMEDY)
    for other in m.outside.inputs:
        may_be_it = other is not given and other.value.is_tensor and (other.source.argument or given.source.argument)
        if may_be_it and m.identities.identical(other.value, given.value):
            raise Refusal(f"`{given.source.label}` gets another shape or storage, and is also `{other.source.label}`")
    m.outside.sources.setdefault(id(given.example), (given.example, given.source, False))
    m.heap.write(given.example, "data", ops.detach(data))


def become(m: Machine, old: Value, new: Value, data: Value, with_views: bool = False) -> Value:
    """`data` is the memory that `new` stands for."""
    given = _outside_tensor(m, old)
    if new is old:
        return old
    if given:
        _write_back(m, given, data)
    for identity, fields in list(m.heap.fields.items()):
        owner = m.heap.objects.get(identity)
        for key, value in list(fields.items()):
            if (changed := _replaced(value, old, new)) is not value:
                is_write = owner is not None and (m.heap.is_fresh(owner) or not given)
                m.heap.write(owner, key, changed) if is_write else m.heap.put((identity, key), changed)
    m.identities.renamed[new] = m.identities.first_name(old)
    m.identities.retired.append(Retired(m.append(ops.detach, [old], {}, [old.type]), with_views))
    return new


def _has_history(m: Machine, x: Value) -> bool:
    return m.plan.tracks_gradients and leaves.known_requires_grad(m, x) is not False


def _is_recorded(m: Machine, x: Value) -> bool:
    """Whether an operation may have saved the tensor for its gradient, and would then see the new data."""
    nodes = (node for region, _ in m.scopes for node in region.walk() if node not in m.training.freed)
    return any(x in node.operands and node.op not in _SAVE_NOTHING for node in nodes)


def _is_own(x: Value) -> bool:
    """Whether an operation of this call has made the tensor's memory."""
    node = storage.root(x).node
    return node is not None and not passes_on(node) and node.attrs.get("rule") != "parted"


def _require_shape(m: Machine, x: Value, data: Value) -> None:
    for have, want in zip(data.shape, x.shape, strict=True):
        m.require(ops.apply("eq", have, want), "`data` gives a weight or a leaf another shape", _REMEDY)


def _overwrite(m: Machine, x: Value, data: Value, names: tuple[Value, ...]) -> None:
    """Write the data into `x`, so that no branch or loop hands it on. Only `names` may still reach either memory."""
    m.resizes.add(site_of(m.location))
    ops.write(ops.detach(x), data, tracked=False)
    for old, allowed in ((x, names), (data, ())):
        m.identities.retired.append(Retired(m.append(ops.detach, [old], {}, [old.type]), True, allowed))


def _may_be_kept(m: Machine, root: Value) -> bool:
    """Whether a backward pass or Python may still read this memory."""
    nodes = (node for region, _ in m.scopes for node in region.walk() if node not in m.training.freed)
    readers = (node for node in nodes if not node.op.view and root in map(storage.root, node.operands))
    return any(node.op is ops.opaque or any(_has_history(m, y) for y in node.results) for node in readers)


def _may_overwrite(m: Machine, x: Value, data: Value) -> bool:
    root = storage.root(data)
    is_apart = _is_own(data) and storage.root(x) is not root and not _may_be_kept(m, root)
    return is_apart and site_of(m.location) not in m.plan.missed_resizes


def _overwrite_leaf(m: Machine, x: Value, data: Value) -> bool:
    """For a leaf of this call."""
    variable = m.training.variables.get(x)
    if variable is None or not (variable.tensor.made_by(ops.watch) and _is_own(x) and _may_overwrite(m, x, data)):
        return False
    _overwrite(m, x, data, (variable.tensor, *variable.tensor.node.operands))  # type: ignore[union-attr]
    return True


def _is_alone(x: torch.Tensor) -> bool:
    return x.is_contiguous() and private.is_only_user_of_memory(x)


def _overwrite_input(m: Machine, x: Value, data: Value) -> bool:
    """For a tensor from outside, once the other way has been refused. That nothing shares its memory is guarded."""
    _, source, example = m.outside.by_value[x]
    is_alike = (data.dtype, data.device, data.rank) == (x.dtype, x.device, x.rank)
    if not (isinstance(example, torch.Tensor) and is_alike and _may_overwrite(m, x, data)) or x in m.outside.optional:
        return False
    m.plan.sets_data = True
    if not m.plan.overwrites_data:
        return False
    is_alone = _is_alone(example)
    m.outside.guard(source.step(source.path.apply(_is_alone)), Predicate.IS, is_alone, "has other users of its memory")
    if not is_alone:
        m.plan.shared_data = source.label
        return False
    _require_shape(m, x, data)
    m.require(ops.has_order(data, order=tuple(range(x.rank))), "`data` gives a weight other strides", _REMEDY)
    _overwrite(m, x, data, (x,))
    return True


def _spoil_readers(m: Machine, x: Value) -> None:
    """Eager's backward pass would read the new data. A write that changes nothing has such a pass refused."""
    nodes = (node for region, _ in m.scopes for node in region.walk() if node not in m.training.freed)
    for node in nodes if m.plan.tracks_gradients else ():
        if x in node.operands and x in saved(node, {y for y in node.operands if _has_history(m, y)}):
            if any(_has_history(m, y) for y in node.results):
                ops.write(alias := ops.detach(x), ops.clone(alias), tracked=False)
                return


def set_data(m: Machine, x: Value, data: Any) -> None:
    """`x.data = data`: other elements under the same gradient history."""
    if not is_tensor(data := m.concrete(data)):
        m.throw(TypeError, "Variable data has to be a tensor")
    if (node := data.made_by(ops.detach)) and node.operands[0] is x:
        ops.detach(data)  # It counts as a read, in case `x` has been overwritten since.
        return
    data = ops.detach(data)
    if x in m.outside.by_value and not m.plan.portable and _overwrite_input(m, x, data):
        return
    if not _has_history(m, x):
        _spoil_readers(m, x)
        become(m, x, data, data)
        return
    wrong = Refusal("`data` is set on a tensor whose gradient would then be wrong", "set it before the tensor is used")
    if (data.dtype, data.device, data.rank) != (x.dtype, x.device, x.rank):
        raise wrong
    _require_shape(m, x, data)
    if _overwrite_leaf(m, x, data):
        return
    if autograd.records(m) and _is_recorded(m, x):
        raise wrong
    _spoil_readers(m, x)
    new = ops.clone(x)
    ops.write(new, data, tracked=False)
    new = become(m, x, ops.arranged(new, data, rule="parted"), data)
    if x in m.training.variables:
        m.training.variables[new] = m.training.variables[x]


@builtin(intrinsics.become)
def _become(m: Machine, x: Any, new: Any, with_views: bool = False) -> Value:
    x, new = m.concrete(x), m.concrete(new)
    if _outside_tensor(m, x) and _has_history(m, x):
        raise Refusal("a tensor from outside the call that requires grad is changed in place", _REMEDY)
    return become(m, x, new, new, with_views)


@builtin(torch.Tensor.detach_, torch.detach_)
def _detach(m: Machine, x: Any) -> Any:
    x = m.concrete(x)
    if _outside_tensor(m, x) or (x.node and x.node.op.view and x.node.op is not ops.detach):
        return DECLINED
    return calls.call(m, intrinsics.become, (x, ops.detach(x))) if _has_history(m, x) else x


@builtin(intrinsics.keeps_shape)
def _keeps_shape(m: Machine, is_same: Any) -> bool:
    is_same = operators.truth(m, is_same)
    if m.known(is_same) is not None:
        return bool(m.known(is_same))
    if site_of(m.location) not in m.plan.missed_resizes:
        m.resizes.add(site_of(m.location))
        return False
    m.require(is_same, _MISSED, _REMEDY)
    return True


@builtin(intrinsics.root_of)
def _root_of(m: Machine, x: Any) -> Value:
    return storage.root(m.concrete(x))


@builtin(intrinsics.viewed_like)
def _viewed_like(m: Machine, root: Any, x: Any) -> Value:
    if (node := m.concrete(x).node) is None or not node.op.view:
        return m.concrete(root)
    base = _viewed_like(m, root, node.operands[0])
    return base if node.op in (ops.detach, ops.watch) else node.op(base, *node.operands[1:], **node.attrs)


@builtin(intrinsics.is_whole)
def _is_whole(m: Machine, x: Any) -> Any:
    x = m.concrete(x)
    while x.node is not None and x.node.op in (ops.detach, ops.view):
        x = x.node.operands[0]
    return not (x.node is not None and x.node.op.view) and ops.has_order(x, order=tuple(range(x.rank)))


@builtin(torch.Tensor.is_contiguous)
def _is_contiguous(m: Machine, x: Any, memory_format: Any = torch.contiguous_format) -> Any:
    x, rank = m.concrete(x), {torch.channels_last: 4, torch.channels_last_3d: 5}.get(m.concrete(memory_format))
    if rank is None:
        return ops.has_order(x, order=tuple(range(x.rank)))
    return x.rank == rank and ops.has_order(x, order=(0, *range(2, rank), 1))


def path_to(region: Region, mark: Node) -> list[tuple[Region, int]]:
    """The regions around a node, innermost first, each with the position that leads to it."""
    for place, node in enumerate(region.nodes):
        inner = next(filter(None, (path_to(each, mark) for each in node.regions)), [])
        if inner or node is mark:
            return [*inner, (region, place)]
    return []


def _made_in(nodes: list[Node]) -> set[Value]:
    inner = [node for outer in nodes for node in outer.walk()]
    return {value for node in inner for value in (*node.results, *(x for each in node.regions for x in each.params))}


def later_reads(path: list[tuple[Region, int]]) -> Iterator[Value]:
    """The values from before a node that are read after it, in the same iteration of a loop or in the next."""
    newer: set[Value] = set()
    for region, place in path:
        around, rest = region.nodes[place], region.nodes[place + 1 :]
        if around.op is ops.loop:
            yield from around.regions[0].free_values()
        newer |= {*around.results, *_made_in(rest)}
        inner = [node for outer in rest for node in outer.walk()]
        reads = [x for node in inner for x in (*node.operands, *(x for each in node.regions for x in each.results))]
        yield from (value for value in (*reads, *region.results) if value not in newer)


def _is_missed(m: Machine, module: Module, retired: Retired) -> bool:
    found = ((name, path_to(function, retired.mark)) for name, function in module.functions.items())
    name, path = next(((name, path) for name, path in found if path), ("", []))
    if not path:
        return False  # That part of the capture was taken back.
    flows, old = Flows(module, retired.with_views), retired.mark.operands[0]
    origins = {x for x in flows.origins(old) if x.is_tensor or x in m.outside.by_value}
    first = m.identities.as_given(old)
    if any(_outside_tensor(m, x) and m.identities.as_given(x) is not first for x in Flows(module).origins(old)):
        return True
    if name != "main" and not origins <= _made_in(module.functions[name].nodes):
        return True
    return any(
        not x.is_scalar and not origins.isdisjoint(flows.origins(x))
        for x in set(later_reads(path))
        if m.stand_ins.get(x, x) not in retired.names
    )


def check(m: Machine) -> None:
    """Once the graph is whole."""
    missed = [retired.mark.location for retired in m.identities.retired if _is_missed(m, m.module, retired)]
    if resizes := m.resizes & set(map(site_of, missed)):
        m.plan.missed_resizes |= resizes
        raise Restart
    if missed:
        m.location = missed[0]
        raise Refusal(_MISSED, _REMEDY)
    if m.calls_python:
        _require_no_late_views(m)


def _require_no_late_views(m: Machine) -> None:
    """A tensor gets its new data before Python is called, so no view of the old data can be made at the end."""
    changed = {id(state.owner) for state in m.boundary.state.values() if state.key == "data"}
    if not changed:
        return
    flows, inputs = Flows(m.module, True), m.outside.by_value
    for result in (x for x in m.module.main.results if not x.is_scalar and x not in inputs):
        for given in filter(None, map(inputs.get, flows.origins(result))):
            if id(given.example) in changed:
                cause = f"`{given.source.label}` gets another shape or storage, in a call that also calls Python"
                raise Refusal(cause, _REMEDY)
