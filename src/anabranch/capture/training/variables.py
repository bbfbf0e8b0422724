"""`.grad`, `is_leaf` and new parameters. A gradient is a slot of the real tensor, or of a leaf's `Variable`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import class_of, is_tensor
from anabranch.capture.pytorch import leaves, unrecorded
from anabranch.capture.pytorch.identity import passes_on
from anabranch.capture.training import sources
from anabranch.capture.training.records import Variable
from anabranch.ir import CertainFailure, Node, Value, ops, structure
from anabranch.ir.derivatives import WRITTEN_LEAF, is_differentiable, is_leaf_mark
from anabranch.torchlib import storage
from anabranch.torchlib.arguments import same_shape

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

PICKED = "which leaf this tensor is, is known only at run time: a branch, a loop or a list has handed it on"


def origins(x: Value) -> set[Value]:
    """The tensors that the finished branches and loops which gave `x` may have been given."""
    found, seen, pending = set(), set(), [x]
    starts: dict[Value, tuple[Value, Value]] = {}
    while pending:
        if (value := pending.pop()) in seen or structure.is_undefined(value):
            continue
        seen.add(value)
        if node := value.made_by(ops.if_):
            pending += [side.results[node.results.index(value)] for side in node.regions]
        elif node := value.made_by(ops.loop):
            (body,) = node.regions
            starts.update(zip(body.params, zip(node.operands[1:], body.results[1:], strict=True), strict=True))
            pending += starts[body.params[node.results.index(value)]]
        elif value in starts:
            pending += starts[value]
        else:
            found.add(value)
    return found


def resolved(m: Machine, x: Value) -> Value:
    """The tensor that `x` is on every path, under its first name."""
    if x.made_by(ops.if_, ops.loop) and len(found := origins(x)) == 1 and m.is_visible(only := found.pop()):
        x = only
    given = m.identities.first_name(x)
    return given if given in m.outside.by_value else x


def _owner(m: Machine, x: Value) -> Any:
    """The object that has the slot "grad" for this tensor. None for one that has just been computed."""
    x = resolved(m, x)
    given, variable = m.outside.by_value.get(x), m.training.variables.get(x)
    if given is not None and isinstance(given.example, torch.Tensor):
        if m.plan.portable and given.source.argument:
            raise Refusal("a `Program` cannot reach `.grad` of an argument", "use `ab.jit`, or `detach()` it first")
        first = m.outside.by_value[m.identities.canonical(x)]
        return m.outside.as_object(first)
    if variable is not None and (variable.tensor is x or m.is_visible(variable.tensor)):
        return variable
    if variable is not None or x.node is None or passes_on(x.node):
        raise Refusal(PICKED, "make the leaf where its gradient is used, or before the loop and update it in place")
    return None


def gradient(m: Machine, x: Value) -> Any:
    owner = _owner(m, x)
    return None if owner is None else m.heap.read(owner, "grad")


def store_gradient(m: Machine, x: Value, value: Any) -> None:
    owner = _owner(m, x)
    if owner is None and value is not None:
        if x.node not in m.scopes[0][0].nodes:
            raise Refusal("`.grad` is set on a tensor that a run-time branch or loop computes", "make it a leaf")
        with m.heap.before_the_call():
            owner = leaves.new_variable(m, x, requires_grad=False)
    if type(owner) is Variable:
        owner.has_gradient |= value is not None
    if owner is not None:
        m.heap.write(owner, "grad", value)


def assign_gradient(m: Machine, x: Value, value: Any) -> None:
    """Inside an operation."""
    value = m.concrete(value)
    if value is not None and not is_tensor(value):
        m.throw(TypeError, f"assigned grad expected to be a Tensor or None but got grad of type {class_of(value)}")
    if value is not None:
        if value is x or (value.dtype, value.device, value.rank) != (x.dtype, x.device, x.rank):
            m.throw(RuntimeError, "an assigned gradient must be another tensor with the same dtype, device and size")
        message = "attempting to assign a gradient of another size to a tensor"
        m.emit(lambda: structure.require(same_shape(value.shape, x.shape), RuntimeError, message))
    store_gradient(m, x, value)


def is_leaf(m: Machine, x: Value) -> Any:
    x = resolved(m, x)
    given, variable = m.outside.by_value.get(x), m.training.variables.get(x)
    if given is not None and isinstance(given.example, torch.Tensor):
        was_leaf = m.outside.ask(x, "is_leaf", "has another `is_leaf`")
        is_open = was_leaf and x not in m.boundary.requires_grad and leaves.may_have_gained_history(m, x)
        if is_open and not m.outside.ask(x, "requires_grad", "has another `requires_grad`"):
            return ops.apply("not", ops.requires_grad(x))
        return was_leaf
    if variable is not None and variable.tensor.made_by(ops.watch) and m.is_visible(variable.tensor):
        data = variable.tensor.node.operands[0]  # type: ignore[union-attr]
        return bool(data.made_by(ops.detach, ops.full)) or sources.is_leaf(m, sources.tape_so_far(m), variable.tensor)
    if unrecorded.is_view(m, x):
        return True
    answer = leaves.requires_grad(m, x)
    if answer is not False and (x.node is None or passes_on(x.node)):
        raise Refusal(PICKED)
    return ops.apply("not", answer)


def require_no_leaf_written(m: Machine, nodes: Sequence[Node]) -> None:
    """For the leaves that the program made. A call checks those from outside."""
    for node in nodes:
        if node.op is ops.write and node.attrs["tracked"]:
            x = storage.root(node.operands[0], until=(ops.detach, ops.watch))
            if is_leaf_mark(x.node) and x in m.training.variables and leaves.known_requires_grad(m, x):
                tape = sources.tape_so_far(m)
                if not sources.reached(m, tape, tape.behind[x].may):
                    raise CertainFailure(RuntimeError, WRITTEN_LEAF)


@builtin(intrinsics.is_plain_data)
def _is_plain_data(m: Machine, x: Any) -> bool:
    x = resolved(m, m.concrete(x))
    if (
        x in m.outside.by_value
        or x in m.training.variables
        or not isinstance(flag := leaves.requires_grad(m, x), Value)
    ):
        return False
    if x.node is None or passes_on(x.node):
        m.require(ops.apply("not", flag), PICKED, "`detach()` it before it is copied")
    else:
        m.emit(lambda: structure.require(ops.apply("not", flag), RuntimeError, "only leaves support deepcopy"))
    return True


def is_parameter(m: Machine, x: Value) -> bool:
    """For a tensor that the program made."""
    variable = m.training.variables.get(resolved(m, x)) if m.training.variables else None
    return variable is not None and variable.is_parameter


def gradient_function(m: Machine, x: Value) -> Any:
    if m.decide(is_leaf(m, x)):
        return None
    raise Refusal("the `grad_fn` of a tensor is not part of a graph", "ask for `is_leaf` or `requires_grad`")


@builtin(torch.nn.Parameter)
def _parameter(m: Machine, data: Any = None, requires_grad: Any = True) -> Value:
    data, flag = m.concrete(data), m.decide(requires_grad)
    if not is_tensor(data):
        raise Refusal("a parameter is made without data")
    if flag or is_differentiable(data.type):
        made = leaves.new_leaf(m, ops.detach(data))
        leaves.switch(m, m.training.variables[made], flag)
    else:
        made = leaves.new_variable(m, ops.detach(data), requires_grad=False).tensor
    m.training.variables[made].is_parameter = True
    return made
