"""`torch.autograd.Function.apply`: the forward pass runs in line, and the backward pass becomes a graph function."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture.builtins import dicts
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.flow import recursion
from anabranch.capture.interpreter import attributes, calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import Choice, class_of, is_tensor, put_together
from anabranch.capture.prelude import functions as prelude
from anabranch.capture.pytorch import autograd, forward_mode, leaves
from anabranch.capture.pytorch.identity import passes_on
from anabranch.capture.training import late_reads
from anabranch.ir import BOOL, Value, as_value, ops
from anabranch.torchlib import private, storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_ONCE = torch.autograd.function.once_differentiable(len).__code__


def _refuse_outside_writes(m: Machine, name: str, what: str, saved: set[Value]) -> None:
    """The backward program gives gradients and nothing else. Only saved tensors may change: eager reads them once."""
    function = m.module.functions[name]
    outer = set(function.free_values())
    outer |= {storage.root(x) for x in outer}
    for node in function.walk():
        root = storage.root(node.operands[0]) if node.op is ops.write else None
        if root is not None and root in outer and (root not in saved or not root.node or passes_on(root.node)):
            m.location = node.location
            raise Refusal(f"{what} writes to a tensor that outlives it", "compute a new tensor instead")


def _is_differentiable(x: Any) -> bool:
    return is_tensor(x) and (x.dtype.is_float or x.dtype.is_complex)


def _bound(m: Machine, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """With `setup_context`, defaults count as arguments. Without it, only those do that come before a keyword."""
    signature, has_setup = inspect.signature(cls.forward), prelude.has_setup(cls)
    try:
        bound = signature.replace(parameters=list(signature.parameters.values())[not has_setup :]).bind(*args, **kwargs)
    except TypeError as error:
        m.throw(TypeError, str(error))
    if has_setup:
        bound.apply_defaults()
    return bound


@builtin(prelude.requires_grad)
def _requires_grad(m: Machine, x: Value, at_run_time: Any) -> Any:
    known = leaves.known_requires_grad(m, x)
    return at_run_time if known is None else known


def _define_backward(
    m: Machine, cls: Any, context: Any, outputs: list[Any], places: list[int], given: tuple[Any, ...], inputs: list[int]
) -> dict[str, Any]:
    """The attributes of the `custom_gradient` node."""
    function, is_boxed = calls.call(m, prelude.backward_of, (cls,))
    is_once = getattr(function, "__code__", None) is _ONCE
    function = attributes.get(m, function, "__wrapped__") if is_once else function
    flags = len(places) > 1 and m.known(m.heap.read(context, "materialize_grads")) is not True
    varies = False

    def gradient_for(x: Value, gradient: Any) -> tuple[Any, Any]:
        nonlocal varies
        gradient = m.refine(gradient)
        if gradient is None:
            return ops.undefined(type=x.type), False
        if type(gradient) is not Choice or all(option is not None for _, option in gradient.options):
            return gradient, True
        varies, model = True, next(option for _, option in gradient.options if option is not None)
        nothing = [0] * model.rank
        return m.each(
            gradient,
            lambda g: (
                (ops.full(0, *nothing, dtype=model.dtype, device=model.device), False) if g is None else (g, True)
            ),
        )

    def or_none(cotangent: Value, is_given: Value) -> Any:
        return m.fork(is_given, lambda: cotangent, lambda: None)

    def backward(arguments: Any) -> Any:
        row: list[Any] = [None] * len(outputs)
        for at, place in enumerate(places):
            row[place] = or_none(arguments[at], arguments[len(places) + at]) if flags else arguments[at]
        found = calls.call(
            m, prelude.run_backward, (function, is_boxed, is_once, context, tuple(row), tuple(outputs), given)
        )
        by_input = m.each(found, lambda gradients: tuple(gradients[place] for place in inputs))
        pairs = [gradient_for(given[place], g) for place, g in zip(inputs, by_input, strict=True)]
        return (*(g for g, _ in pairs), *(as_value(live) for _, live in pairs if flags))

    what = f"`{cls.__name__}.backward`"
    while True:
        arguments = (*(outputs[place] for place in places), *(Value(BOOL) for _ in places if flags))
        graph: recursion.Function = autograd.define(m, "backward", arguments, backward, what)
        if flags or not varies:
            break
        flags = True
    saved = filter(is_tensor, map(m.refine, m.concrete(m.heap.read(context, "to_save"))))
    _refuse_outside_writes(m, graph.name, what, set(map(storage.root, saved)))
    attrs = {"outputs": len(places), "inputs": len(inputs), "callee": graph.name}
    return attrs | ({"flags": True} if flags else {})


@builtin(private.FUNCTION_APPLY)
def _apply(m: Machine, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tuple(map(m.concrete, args)), {name: m.concrete(x) for name, x in kwargs.items()}
    given, start = args, m.heap.now()
    if kwargs or prelude.has_setup(cls):
        bound = _bound(m, cls, args, kwargs)
        args, kwargs, given = bound.args, bound.kwargs, (*bound.args, *bound.kwargs.values())
    inputs = [place for place, x in enumerate(given) if _is_differentiable(x)]
    forward_mode.refuse_for(m, [given[place] for place in inputs], "a `torch.autograd.Function`")
    asks = m.plan.tracks_gradients
    about = tuple((x, asks and ops.requires_grad(x)) if place in inputs else None for place, x in enumerate(given))
    context, result = m.concrete(calls.call(m, prelude.run_forward, (cls, about, args, dicts.new(m, kwargs))))
    result = m.concrete(result)
    outputs = list(map(m.concrete, result)) if isinstance(result, tuple) else [result]
    if not (autograd.records(m) and inputs):
        return result

    def marked(name: str) -> list[Any]:
        return list(map(m.concrete, m.concrete(m.heap.read(context, name))))

    fixed, dirty = marked("non_differentiable"), marked("dirty_tensors")
    if not all(any(x is y for y in outputs) for x in dirty):
        m.throw(RuntimeError, "Some elements marked as dirty during the forward method were not returned as output.")
    places = [at for at, y in enumerate(outputs) if _is_differentiable(y) and not any(y is x for x in fixed)]
    written = {at: outputs[at] for at in places if any(outputs[at] is x for x in dirty)}
    for place, y in enumerate(outputs):
        if place in written:  # What was saved of it is the result, and has the result's history.
            outputs[place] = ops.detach(y)
            m.heap.write(context, "to_save", tuple(outputs[place] if x is y else x for x in marked("to_save")))
        elif place not in places and _is_differentiable(y):
            outputs[place] = ops.detach(y)
    if places:
        outer, m.heap.reads = m.heap.reads, []
        try:
            attrs = _define_backward(m, cls, context, outputs, places, given, inputs)
        finally:
            reads, m.heap.reads = m.heap.reads, outer
        made = ops.custom_gradient(*(outputs[at] for at in places), *(given[at] for at in inputs), **attrs)
        late_reads.note(m, made[0].node, reads, start, marked("to_save"))
        for place, y in zip(places, made, strict=True):
            outputs[place] = written.get(place, y)
            if place in written:
                ops.write(written[place], y, tracked=True)
    return put_together(class_of(result), outputs) if isinstance(result, tuple) else outputs[0]
