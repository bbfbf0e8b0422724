"""Keeps NaN out of the gradient of a value that some rows compute and never use.

A Python loop would take no gradient there. A batch sends back a zero, and zero times an infinite derivative is NaN. So
each operation that leads to such a value gets a backward function of its own: if the gradient has a NaN, it is taken
again on just the rows that send back something else than zero.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anabranch.batching.slots import Rows, Slot
from anabranch.ir import INT, Module, Node, Region, Value, current, ops, structure, types

if TYPE_CHECKING:
    from anabranch.batching.batcher import Frame

_HARMLESS = {ops.add, ops.sub, ops.neg, ops.cast, ops.where, ops.concat, ops.update, ops.index, ops.index_put, ops.flip}
_HARMLESS |= {
    ops.relu,
    ops.maximum,
    ops.minimum,
    ops.keep_history,
    ops.clone,
    ops.to_device,
    ops.full,
    ops.if_,
    ops.loop,
}
_PICKING = {ops.list_get, ops.list_set, ops.list_delete, ops.list_slice, ops.call, ops.checkpoint}


def _is_float(x: Value) -> bool:
    return x.is_tensor and x.dtype.is_float


def _used(region: Region, after: set[Value], surely: bool) -> set[Value]:
    """The values that the gradient of those `after` the region reaches: in every row that computes them, or in some."""
    found = set(after)
    for node in reversed(region.nodes):
        places = [at for at, y in enumerate(node.results) if y in found and not y.is_scalar]
        if node.op is ops.if_:
            first, second = (_used(side, {side.results[at] for at in places}, surely) for side in node.regions)
            outer = set(node.inputs())
            found |= (first & second) | ((first | second) - outer) if surely else first | second
        elif node.op is ops.loop:
            (body,) = node.regions
            while True:
                inner = _used(body, {body.results[at + 1] for at in places}, surely)
                again = {at for at, param in enumerate(body.params) if param in inner}
                settled = again.intersection(places) if surely else again.union(places)
                if settled == set(places):
                    break
                places = list(settled)
            found |= {node.operands[at + 1] for at in places} | (inner - set(body.free_values()) if surely else inner)
        elif places and node.op is not ops.detach and not (surely and node.op in _PICKING):
            found.update(x for x in node.operands if x.is_list or _is_float(x))
    return found


def partly_used(function: Region) -> set[Value]:
    found: set[Value] = set()
    gradients = (node for node in function.walk() if node.op is ops.gradient)
    for end in [*function.results, *(y for node in gradients for y in node.operands[: node.attrs["outputs"]])]:
        found |= _used(function, {end}, False) - _used(function, {end}, True)
    return found


def _may_give_nan(node: Node) -> bool:
    is_sum = node.op in (ops.reduce, ops.scan) and node.attrs["fn"] == "sum"
    return not (node.op.view or node.op in _HARMLESS or is_sum or node.op.name.startswith("list_"))


def guard(frame: Frame, span: Region) -> None:
    """Give the results of a span that has just been batched their backward function, if they need one."""
    outputs = [y for y in span.results if _is_float(y) and frame.slots[y].per_row]
    if frame.batcher.partly_used.isdisjoint(outputs) or not any(map(_may_give_nan, span.walk())):
        return
    free = span.free_values()
    inputs = [x for x in free if _is_float(x)]
    slots = [frame.slots[x] for x in free]
    if not inputs or any(slot.defined is not True or slot.table is not None or slot.value.is_list for slot in slots):
        return
    if any(node.op is ops.gradient or not frame.batcher.variables.isdisjoint(node.results) for node in span.walk()):
        return

    def gradients(cotangents: Sequence[Value], rows: Rows, given: Sequence[Value], used: Value | None) -> list[Value]:
        values = {x: ops.watch(value) if x in inputs else value for x, value in zip(free, given, strict=True)}
        own = [Slot(values[x], slot.per_row) for x, slot in zip(free, slots, strict=True)]
        own += [Slot(g, True) for g in cotangents]
        if used is not None:
            own, rows = rows.take(own, used), rows.among(used)
        again = frame.unguarded(rows)
        again.slots.update(zip(free, map(again.fitted, own), strict=False))
        ys = [rows.spread(slot).value for slot in again.run(Region([], span.nodes, outputs))]
        seeds = [slot.value for slot in own[len(free) :]]
        return ops.gradient(*ys, *seeds, *(values[x] for x in inputs), outputs=len(ys))

    def backward(*params: Value) -> list[Any]:
        cotangents, (count, *given) = params[: len(outputs)], params[len(outputs) :]
        rows = Rows(count, frame.rows.device)
        found = gradients(cotangents, rows, given, None)

        def on_used_rows() -> list[Value]:
            sending = (ops.reduce(g.ne(0), fn="any", axes=tuple(range(1, g.rank))) for g in cotangents)
            used = rows.positions(functools.reduce(operator.or_, sending))
            return structure.branch(
                used.size(0) > 0,
                lambda: gradients(cotangents, rows, given, used),
                lambda: [ops.full(0, *g.shape, dtype=g.dtype, device=g.device) for g in found],
            )

        has_nan = (ops.item(ops.reduce(g.ne(g), fn="any", axes=tuple(range(g.rank)))) for g in found)
        return structure.branch(functools.reduce(operator.or_, has_nan), on_used_rows, lambda: found)

    made, saved = [frame.slots[y].value for y in outputs], [slot.value for slot in slots]
    name = Module(frame.batcher.source.functions | current().module.functions).unused_name("on_used_rows")
    structure.function(
        name, [*(types.loosen(y.type) for y in made), INT, *(types.loosen(x.type) for x in saved)], backward
    )
    operands = [*made, *(frame.slots[x].value for x in inputs), frame.rows.count, *saved]
    guarded = ops.custom_gradient(*operands, outputs=len(outputs), inputs=len(inputs), callee=name)
    frame.slots.update((y, Slot(value, True)) for y, value in zip(outputs, guarded, strict=True))
