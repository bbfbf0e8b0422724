"""Gradients and batches inside captured code: each becomes a request to a later stage."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.flow import abstract, iteration, packing, recursion
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import Choice, Items, class_of, is_number, is_tensor, put_together
from anabranch.capture.pytorch import ambient, identity
from anabranch.ir import DType, Module, TensorType, Value, as_value, ops, types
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


@builtin(intrinsics.require_unwritten)
def _require_unwritten(m: Machine, variables: Any) -> None:
    """After a write, a gradient would be that of the new contents."""
    so_far = Module({**m.module.functions, "so far": m.region})
    nodes = list(so_far.walk())
    if not (targets := [node.operands[0] for node in nodes if node.op is ops.write and node.attrs["tracked"]]):
        return
    flows, given = identity.Flows(so_far, through_views=True), set(map(m.concrete, m.concrete(variables)))
    for node in nodes:
        if node.op is ops.detach:
            flows.sources.pop(node.result, None)
    if any(given & flows.origins(x) for x in targets):
        raise Refusal("a function writes to the argument by which it is differentiated", "`clone()` that first")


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
