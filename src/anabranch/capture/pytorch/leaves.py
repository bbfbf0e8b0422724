"""`requires_grad`: making a leaf of a tensor, and asking whether a tensor has a gradient history."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture.builtins.registry import builtin
from anabranch.capture.interpreter.signals import Refusal, Rewind
from anabranch.capture.interpreter.values import CONTENTS, Cell
from anabranch.capture.pytorch import ambient, identity, unrecorded
from anabranch.capture.training.records import Variable
from anabranch.ir import Node, Region, Value, as_value, ops, structure
from anabranch.ir.derivatives import is_differentiable, keeps_flag
from anabranch.ir.interface.signature import RequiresGrad
from anabranch.torchlib import storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_CALLS = (ops.call, ops.checkpoint, ops.batch_call)


def _hands_on(node: Node) -> bool:
    """Whether its results come from only some of what it reads, which depends on the run."""
    return bool(node.regions) or node.op in _CALLS or node.op.name.startswith("list_")


def _base(x: Value) -> Value:
    """The tensor whose history a write to `x` changes. A detached one has its own."""
    while x.node and x.node.op.view and (x.node.op is not ops.detach or keeps_flag(x.node)):
        x = x.node.operands[0]
    return x


def _written_bases(m: Machine) -> list[Value]:
    """The tensors that writes so far may have given a history."""
    regions = dict.fromkeys([*m.module.functions.values(), *(region for region, _ in m.scopes)])
    writes = [node for region in regions for node in region.walk() if node.op is ops.write and node.attrs["tracked"]]
    changed = {storage.root(node.operands[0]) for node in writes}
    targets = (node.operands[0] for node in writes if not _writes_numbers(node, changed))
    return [_base(x) for x in targets if is_differentiable(x.type)]


def _writes_numbers(write: Node, changed: set[Value]) -> bool:
    """Whether its own line has just made the value of numbers alone, as `zero_` and `uniform_` do."""
    x = write.operands[1]
    while x not in changed and (node := x.made_by(ops.arranged, ops.expand, ops.cast)):
        x = node.operands[0]
    made = x.made_by(ops.full, ops.random)
    return made is not None and made.location == write.location and x not in changed


def may_have_gained_history(m: Machine, x: Value) -> bool:
    """Through a write in place."""
    return m.plan.tracks_gradients and any(base is x or _is_picked(m, base) for base in _written_bases(m))


def _is_picked(m: Machine, root: Value) -> bool:
    return root not in m.outside.by_value if root.node is None else _hands_on(root.node)


def known_requires_grad(m: Machine, x: Value) -> bool | None:
    """None where the answer may depend on the run."""
    tracks, is_sure = m.plan.tracks_gradients, True
    pending, seen = [(x, True)], set()  # Each value, with whether `x` depends on it in every run.
    while pending:
        value, is_certain = entry = pending.pop()
        if entry in seen or not is_differentiable(value.type) or not (tracks or value is x):
            continue
        seen.add(entry)
        node, given = value.node, m.outside.by_value.get(value)
        found: Any
        if value is x and x in m.training.switches:
            found = not m.is_frozen(x)
        elif value in m.variables:
            found = value is x or (node is not None and node.op is ops.watch) or None
        elif given is not None and isinstance(given.example, torch.Tensor):
            found = m.outside.ask(value, "requires_grad", "has another `requires_grad`")
        elif node is None or node.op in _CALLS:
            found = None
        else:
            found = False
            sources = () if node.op is ops.detach and not keeps_flag(node) else node.inputs()
            if node.op is ops.custom_gradient:
                sources = node.operands[node.attrs["outputs"] :]
            is_certain &= not _hands_on(node) and not keeps_flag(node)  # A `reshape` of that may be a copy.
            pending += [(source, is_certain) for source in sources]
        if found and is_certain:
            return True
        is_sure &= found is False
    if not tracks and x not in m.outside.by_value:
        m.taken_for_untracked.add(x)
    if not tracks or not seen:
        return False
    roots = {_base(value) for value, _ in seen}
    has_picked = any(_is_picked(m, root) for root in roots)
    if any(has_picked or base in roots or _is_picked(m, base) for base in _written_bases(m)):
        return None
    # What the open loop or function has yet to write reaches its next run.
    here = set(m.region.nodes)
    is_older = len(m.scopes) > 1 and any(root.node is not None and root.node not in here for root in roots)
    return False if is_sure and not is_older else None


def requires_grad(m: Machine, x: Value) -> Any:
    known = known_requires_grad(m, x)
    return ops.requires_grad(x) if known is None else known


def new_leaf(m: Machine, x: Value) -> Value:
    if not is_differentiable(x.type):
        m.throw(RuntimeError, "only Tensors of floating point and complex dtype can require gradients")
    ambient.track_gradients(m)
    made = ops.watch(x, leaf=True)
    m.variables |= {x, made}
    if x not in m.outside.by_value:
        m.training.variables[x] = new_variable(m, made, requires_grad=True)
    return made


def new_variable(m: Machine, x: Value, requires_grad: bool) -> Variable:
    made = m.training.variables[x] = m.heap.new(Variable, {"grad": None, "requires_grad": requires_grad})
    made.tensor = x
    return made


def switch(m: Machine, variable: Variable, flag: bool) -> None:
    """Set `requires_grad` of a leaf that the program made, under all its names."""
    m.heap.write(variable, "requires_grad", flag)
    for x in () if flag else (variable.tensor, *variable.tensor.node.operands):  # type: ignore[union-attr]
        m.training.switches[x] = id(variable), "requires_grad"


def _untrack(m: Machine, x: Value, regions: Iterable[Region]) -> None:
    """Detach the uses of an argument, other than those that make a leaf of it."""
    with m.inside(m.boundary.prologue, closed=True):
        untracked = ops.detach(x)
    for node in (node for region in regions for node in region.walk() if node.op is not ops.watch):
        if node not in m.training.backward:
            node.operands = [untracked if operand is x else operand for operand in node.operands]
        for inner in node.regions:
            inner.results = [untracked if result is x else result for result in inner.results]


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
    # For a run that fails. Until the end of the call, the number stands for the input.
    ops.store(as_value(flag), result=~list(flags).index(x))


def _set_on_weight(m: Machine, x: Value, flag: bool) -> Value:
    """An outside tensor has many names, so it keeps its value, and the machine detaches it while it is frozen."""
    if not is_differentiable(x.type):
        return new_leaf(m, x) if flag else x
    key, is_there = ("requires_grad", x), isinstance(m.outside.by_value[x].example, torch.Tensor)
    if is_there and x not in m.boundary.requires_grad:
        first = m.outside.ask(x, "requires_grad", "has another `requires_grad`")
        if first is flag:
            return x
        m.boundary.requires_grad[x] = m.heap.fields[id(m.ambient)][key] = first
    if m.plan.portable or not is_there or (flag and not m.boundary.requires_grad[x] and len(m.scopes) > 1):
        raise Refusal("`requires_grad` of an outside tensor is changed", "set it before the call, or `detach()` first")
    ambient.track_gradients(m)
    _set_on_argument(m, x, flag)
    m.training.switches[x] = id(m.ambient), key
    return x


def _peel_first_trip(m: Machine, x: Value) -> None:
    """A variable that a loop carries is an argument only in the first trip, so that one stays outside the loop."""
    for loop in m.loops if m.location in m.marks_arguments else ():
        if x in loop.params and not loop.memory.peel:
            loop.memory.peel = 1
            raise Rewind(loop.memory)


def _require_no_hidden_input(m: Machine) -> None:
    """Refuse a change of the flag of a tensor that is an input on some paths only."""
    flows = identity.Flows(m.module) if m.marked else None
    for x, flag, location in m.marked:
        for origin in flows.origins(x) & m.outside.by_value.keys() if flows else ():
            is_real = isinstance(m.outside.by_value[origin].example, torch.Tensor)
            if not is_real or m.outside.ask(origin, "requires_grad", "has another `requires_grad`") != flag:
                m.location = location
                raise Refusal(
                    "`requires_grad` is changed on a tensor that may be from outside the call", "`detach()` it first"
                )


def _require_no_history(m: Machine, x: Value) -> None:
    """Only a leaf can be frozen. A tensor that may be one under another name is taken to be."""
    is_computed = identity.is_new_object(x) and not unrecorded.is_view(m, x)
    if is_computed and x not in m.variables and x not in m.training.variables:
        message = "you can only change requires_grad flags of leaf variables"
        m.emit(lambda: structure.require(ops.apply("not", requires_grad(m, x)), RuntimeError, message))


def flags_of_arguments(m: Machine, results: list[Value]) -> tuple[RequiresGrad, ...]:
    """At the end of the call. A flag that only a run can tell is added to the results."""
    _require_no_hidden_input(m)
    inputs, found = [given.value for given in m.outside.inputs], []
    for x in m.boundary.sometimes_leaves:
        _untrack(m, x, m.module.functions.values())
    for x, during in m.boundary.requires_grad.items():
        last = m.heap.get((id(m.ambient), ("requires_grad", x)))
        found.append(RequiresGrad(inputs.index(x), during, len(results)))
        results.append(as_value(last))
    for node in m.module.walk() if found else ():
        if node.op is ops.store and node.attrs["result"] < 0:
            node.attrs = {"result": found[~node.attrs["result"]].result}
    return tuple(found)


@builtin(torch.Tensor.requires_grad_)
def set_requires_grad(m: Machine, x: Value, requires_grad: Any = True) -> Value:
    """The graph has a new value for the new variable, so the names that the current function has for it follow."""
    flag, given = m.decide(requires_grad), m.identities.first_name(x)
    if x in m.outside.by_value and not m.outside.by_value[x].source.argument:
        return _set_on_weight(m, x, flag)
    if x.node is not None and x.node.op is ops.list_get and x.node.operands[0] in m.outside.by_value:
        raise Refusal("`requires_grad` of a tensor in an outside list is changed", "set it before the call")
    if given in m.outside.by_value and is_differentiable(x.type):
        _set_on_argument(m, given, flag)
        m.marks_arguments.add(m.location)
    elif is_differentiable(x.type):
        if not flag:
            _require_no_history(m, x)
        _peel_first_trip(m, x)
        m.marked.append((given, flag, m.location))
    variable = None if given in m.outside.by_value else m.training.variables.get(x)
    if variable is not None and variable.tensor.made_by(ops.watch) and m.is_visible(variable.tensor):
        switch(m, variable, flag)
        made = variable.tensor if flag else ops.detach(x)
        m.training.variables[made] = variable
    elif variable is not None and variable.has_gradient:
        raise Refusal("`requires_grad` is set on a tensor that already has a `.grad`", "set it first")
    else:
        made = new_leaf(m, x) if flag else ops.detach(x)
    m.identities.renamed[made] = given
    for name, value in list(m.heap.fields[id(m.frame)].items()):
        owner, key = (value, CONTENTS) if type(value) is Cell else (m.frame, name)
        if m.heap.read(owner, key) is x:
            m.heap.write(owner, key, made)
    return made
