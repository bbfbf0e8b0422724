"""Gradients and batches inside captured code: each becomes a request to a later stage."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.flow import abstract, iteration, packing, recursion
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import Choice, Items, class_of, is_number, is_tensor, put_together
from anabranch.capture.pytorch import ambient
from anabranch.capture.training import late_reads
from anabranch.ir import DType, TensorType, Value, as_value, ops, structure, types
from anabranch.torchlib.promotion import category

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_DTYPES = {bool: DType.bool, int: DType.int64, float: DType.float64}


def records(m: Machine) -> bool:
    return m.plan.tracks_gradients and ambient.mode(m).grad


def several(m: Machine, values: Any) -> list[Any]:
    values = m.concrete(values)
    return (
        [values]
        if values is None or is_tensor(values)
        else list(map(m.concrete, m.concrete(iteration.as_tuple(m, values))))
    )


@builtin(intrinsics.watch)
def _watch(m: Machine, x: Any) -> Value:
    ambient.track_gradients(m)
    return ops.watch(m.concrete(x))


def _reaches(outputs: list[Value], x: Value) -> bool:
    """False only if no output can depend on `x`."""
    pending, seen = list(outputs), set(outputs)
    while pending:
        value = pending.pop()
        if value is x or (value.node is None and value.name is None):
            return True
        if value.node is not None and value.node.op is not ops.detach and not value.is_scalar:
            fresh = [other for other in value.node.inputs() if other not in seen]
            seen.update(fresh)
            pending += fresh
    return False


def require_one_element(y: Value) -> None:
    message = "grad can be implicitly created only for scalar outputs"
    structure.require(ops.apply("eq", ops.product(y.shape), 1), RuntimeError, message)


def _require_whole_history(m: Machine, xs: list[Value]) -> None:
    """The graph cannot see that one of its inputs was computed from another."""
    if any(x in m.outside.by_value for x in xs):
        for found in m.outside.inputs:
            if isinstance(found.example, torch.Tensor) and [found.value] != xs:
                if not m.outside.ask(found.value, "is_leaf", "has a history now"):
                    cause = f"`{found.source.label}` was computed outside, perhaps from an input of this gradient"
                    raise Refusal(cause, "detach it, or compute it inside the compiled function")


@builtin(torch.autograd.grad)
def _grad(
    m: Machine,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    only_inputs: Any = True,
    allow_unused: Any = None,
    is_grads_batched: Any = False,
    materialize_grads: Any = False,
) -> tuple[Any, ...]:
    if is_grads_batched:
        raise Refusal("`is_grads_batched` is not supported", "use `ab.batch` around `ab.grad`")
    ambient.track_gradients(m)
    ys, xs = several(m, outputs), several(m, inputs)
    seeds = [None] * len(ys) if grad_outputs is None else several(m, grad_outputs)
    for place, y in enumerate(ys):
        if seeds[place] is None:
            m.emit(functools.partial(require_one_element, y))
            seeds[place] = ops.full(1.0, *y.shape, dtype=y.dtype, device=y.device)
    _require_whole_history(m, xs)
    writes = any(node.op is ops.write for region, _ in m.scopes for node in region.walk())
    used = [materialize_grads or writes or _reaches(ys, x) for x in xs]
    if not all(used) and not allow_unused:
        m.throw(RuntimeError, "One of the differentiated Tensors appears to not have been used in the graph.")
    late_reads.go_backward(m, ys, not (create_graph or retain_graph))
    found = ops.gradient(*ys, *seeds, *xs, outputs=len(ys))
    return tuple((g if create_graph else ops.detach(g)) if keep else None for g, keep in zip(found, used, strict=True))


def define(m: Machine, name: str, arguments: Any, body: Any, what: str) -> recursion.Function:
    """A graph function with no writes to older objects, and a result of one structure."""
    graph, handlers, m.handlers = recursion.declare(m, name), m.handlers, []
    try:
        recursion.define(m, graph, arguments, body)
    finally:
        m.handlers = handlers
    outer, m.location = m.location, m.last_place or m.location
    if any(slot[0] != id(m.ambient) for slot in graph.slots):
        raise Refusal(
            f"{what} changes an object or a variable that was made outside it", "return the new value instead"
        )
    if any(
        isinstance(s, (abstract.OneOf, abstract.Many)) for shape in graph.outputs.values() for s in abstract.walk(shape)
    ):
        raise Refusal(
            f"the result of {what} has a structure, a rank or a dtype that varies", "return the same on every path"
        )
    m.location = outer
    return graph


def _as_leaves(m: Machine, value: Any) -> Any:
    """A result for one row, in which every number is a value. A number beside a tensor of rank 0 takes its dtype."""
    value = m.refine(value)
    if type(value) is Choice:
        model = next((option for _, option in value.options if is_tensor(option)), None)
        if model is None and all(is_number(option) for _, option in value.options):
            return m.each(value, lambda option: as_value(ops.apply("float", option)))
        kinds = {_DTYPES[ops.kind_of(option)] for _, option in value.options if is_number(option)}
        if model is not None and any(category(kind) > category(model.dtype) for kind in kinds):
            cause = f"a batched function gives a {model.dtype} tensor on one path, and a number that does not fit it"
            raise Refusal(cause, "convert the tensor, or return a number of its kind")
        return m.each(value, lambda x: ops.like(model, x) if model is not None and is_number(x) else _as_leaves(m, x))
    if isinstance(value, tuple):
        return put_together(class_of(value), [_as_leaves(m, part) for part in value])
    if type(value) is Items:
        return Items(*(_as_leaves(m, part) for part in value.parts))
    if m.heap.is_fresh(value):
        fields = m.heap.fields[id(value)]
        for key in fields:
            m.heap.put((id(value), key), _as_leaves(m, fields[key]))
    return as_value(value) if is_number(value) else value


@builtin(intrinsics.map_rows)
def _map_rows(m: Machine, function: Any, args: Any, batched: Any) -> Any:
    args = list(map(m.concrete, m.concrete(args)))
    stacked = [x for x, is_batched in zip(args, batched, strict=True) if is_batched]
    rows = tuple(Value(x.type.with_shape(x.type.shape[1:])) for x in stacked)

    def body(given: Any) -> Any:
        own = iter(given)
        result = calls.call(
            m, function, [next(own) if is_batched else x for x, is_batched in zip(args, batched, strict=True)]
        )
        return _as_leaves(m, result)

    graph = define(m, "one_row", rows, body, "a batched function")
    region = m.module.functions[graph.name]
    gradients = (node for node in region.walk() if node.op is ops.gradient)
    if {x for node in gradients for x in node.operands[2 * node.attrs["outputs"] :]} & set(region.free_values()):
        return DECLINED
    count, device = stacked[0].type.shape[0], stacked[0].device
    results = tuple(
        t.with_shape((count, *t.shape)) if isinstance(t, TensorType) else TensorType(_DTYPES[t.kind], (count,), device)  # type: ignore[union-attr]
        for t in packing.picture_types(graph.outputs)
    )
    found = ops.batch_call(
        *stacked, callee=graph.name, batched=(True,) * len(stacked), results=tuple(map(types.loosen, results))
    )
    return m.resume(packing.install(m.heap, graph.outputs, found)["outcome"])
