"""Walks a per-example function, and emits what it does for a whole batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anabranch.batching import (
    branches,
    linalg,  # noqa: F401
    loops,
    serial,
    shapes,
    unused,
)
from anabranch.batching.rules import RULES
from anabranch.batching.slots import RAGGED, NoBatchedForm, Rows, Slot, missing
from anabranch.errors import CaptureError
from anabranch.ir import (
    INT,
    CertainFailure,
    Module,
    Node,
    Region,
    Type,
    Value,
    as_value,
    current,
    ops,
    structure,
    types,
)
from anabranch.ir.rewrite import Rewriter

_PICKS = (ops.select, ops.index, ops.size)
_EFFECTS = {ops.emit: "printing", **dict.fromkeys((ops.random, ops.bernoulli, ops.sample), "a random draw")}
_CALLS = (ops.call, ops.checkpoint, ops.batch_call)


def _refusal(node: Node, reason: str) -> CaptureError:
    return CaptureError(f"{node.location}: {reason}" if node.location else reason)


def _variables(node: Node) -> list[Value]:
    return node.operands[2 * node.attrs["outputs"] :] if node.op is ops.gradient else []


class Batcher:
    """The batching of one call of one function. `copier` makes a rewriter for code that stays per example.

    With `trains`, a gradient may be taken through it.
    """

    def __init__(self, source: Module, callee: str, copier: Callable[[], Rewriter], trains: bool) -> None:
        self.source, self.function, self.copier = source, source.functions[callee], copier
        nodes = list(self.function.walk())
        regions = [self.function, *(region for node in nodes for region in node.regions)]
        self.used = {x for node in nodes for x in node.operands} | {x for region in regions for x in region.results}
        # What is differentiated gets a copy per row, so that the gradient of the batch is each row's own.
        self.variables = {x for node in nodes for x in _variables(node)}
        self.trains, self.partly_used = trains, unused.partly_used(self.function) if trains else set()
        self._carried: dict[Hashable, loops.Carried] = {}

    def carried(self, key: Hashable) -> loops.Carried:
        return self._carried.setdefault(key, loops.Carried())

    def refuse_effects(self) -> None:
        for node in shapes.with_callees(self.source, self.function.nodes):
            if node.op not in _CALLS and node.op.has_effect(node):
                what = node.attrs["name"] if node.op is ops.opaque else _EFFECTS.get(node.op, "a write to state")
                raise _refusal(node, f"batch cannot keep the order of an effect among the rows: {what}")

    def call(self, count: Any, device: str, arguments: Sequence[Slot]) -> list[Value]:
        """The stacked results for `count` rows, which may be none."""
        rows, function = Rows(count, device), self.function

        def some() -> list[Value]:
            frame = Frame(self, rows, {})
            try:
                results = frame.run(function, [frame.fitted(slot) for slot in arguments])
            except serial.Unstackable as error:
                raise _refusal(error.cause, f"{RAGGED}; pad them to one size, or reduce them") from None
            return [rows.spread(slot).value for slot in results]

        def none() -> list[Value]:
            made = []
            for result, shape in zip(
                function.results, shapes.empty_shapes(self.source, function, arguments), strict=True
            ):
                type_: Any = rows.type_for(Slot(result))
                made.append(ops.full(0, count, *shape, dtype=type_.dtype, device=type_.device))
            return made

        return structure.branch(count > 0, some, none)


@dataclass
class Frame:
    """One set of rows, and the slots that the per-example values have for them."""

    batcher: Batcher
    rows: Rows
    slots: dict[Value, Slot]
    # Values that came from other rows: a gradient with respect to one would miss what was computed before the move.
    imported: frozenset[Value] = frozenset()

    def within(self, rows: Rows, slots: dict[Value, Slot]) -> Frame:
        return Frame(self.batcher, rows, slots, frozenset(slots))

    def unguarded(self, rows: Rows) -> Frame:
        """An empty frame, whose code is to have plain gradients."""
        batcher = copy.copy(self.batcher)
        batcher.partly_used = set()
        return Frame(batcher, rows, {})

    def read_by(self, region: Region) -> dict[Value, Slot]:
        """The slots that a region reads, in the form that is cheapest to take to other rows."""
        needed_whole = set(region.results)
        for node in region.walk():
            needed_whole.update(node.operands[node.op in _PICKS :], *(inner.results for inner in node.regions))
        found = {x: self.slots[x] for x in region.free_values()}
        for x, slot in found.items():
            if slot.per_row and slot.defined is True and slot.table is None and x not in needed_whole:
                found[x] = Slot(ops.iota(self.rows.count, device=x.device), True, table=slot.value)
        return found

    def fitted(self, slot: Slot) -> Slot:
        return replace(slot, value=self.rows.fit(slot.value)) if slot.per_row and slot.defined is True else slot

    def bind(self, values: Sequence[Value], slots: Sequence[Slot]) -> None:
        for old, slot in zip(values, slots, strict=True):
            if old in self.batcher.variables and not slot.per_row:
                slot = replace(slot, value=ops.watch(self.rows.spread(slot).value), per_row=True)
            self.slots[old] = slot

    def run(self, region: Region, arguments: Sequence[Slot] = ()) -> list[Slot]:
        builder, at = current(), 0
        outer = builder.location
        self.bind(region.params, arguments)
        while at < len(region.nodes):
            node, start = region.nodes[at], len(builder.region.nodes)
            builder.location = node.location or outer
            try:
                self.bind(node.results, self.node(node))
                if not node.regions:
                    unused.guard(self, Region([], [node], node.results))
                at += 1
            except NoBatchedForm as error:
                builder.truncate(start)
                builder.location = node.location or outer
                at += self.row_by_row(region, at, error.cause if isinstance(error, serial.Unstackable) else node)
        builder.location = outer
        return [self.slots[result] for result in region.results]

    def row_by_row(self, region: Region, start: int, cause: Node) -> int:
        span = serial.find_span(self, region, start)
        if span is None:
            raise serial.Unstackable(cause)
        free = set(span.free_values())
        for node in span.walk():
            if not free.isdisjoint(_variables(node)):
                raise _refusal(node, "batch cannot take this gradient: its input is made where other rows run too")
        self.bind(span.results, serial.row_by_row(self, span))
        unused.guard(self, span)
        for node in span.nodes:
            if node.results and serial.is_repeatable(node.results[0]):
                self.bind(node.results, self.node(node))
        return len(span.nodes)

    def node(self, node: Node) -> list[Slot]:
        operands = [self.slots[x] for x in node.operands]
        if node.op is ops.undefined:
            return [missing(types.loosen(node.result.type))]
        if node.op is ops.if_:
            then, otherwise = node.regions
            if operands[0].per_row:
                return branches.split(self, node, operands[0].value)
            return self.rows.choose(operands[0].value, lambda: self.run(then), lambda: self.run(otherwise))
        if node.op is ops.loop:
            return loops.loop(self, node, operands)
        try:
            if not any(self.slots[x].per_row for x in node.inputs()):
                copier = self.batcher.copier()
                copier.new.update((x, self.slots[x].value) for x in node.inputs())
                return [Slot(as_value(x)) for x in copier.node(node, [slot.value for slot in operands])]
            made = self.per_row(node, operands)
        except CertainFailure as failure:
            structure.require(False, failure.kind, str(failure))
            return [Slot(ops.undefined(type=types.loosen(result.type))) for result in node.results]
        made = made if isinstance(made, list) else [made]
        return [x if isinstance(x, Slot) else self.fitted(Slot(x, True)) for x in made]

    def per_row(self, node: Node, operands: list[Slot]) -> Any:
        if node.op is ops.gradient:
            if not self.imported.isdisjoint(_variables(node)):
                raise _refusal(node, "batch cannot take this gradient: make its input inside the same branch or loop")
            if node.attrs.get("flags"):
                raise _refusal(node, "batch cannot take this `backward()`: use `ab.grad`")
            return ops.gradient(*(self.rows.spread(slot).value for slot in operands), **node.attrs)
        if node.op is ops.batch_call:
            return self.nested(node, operands)
        if node.op is ops.checkpoint:
            callee, results = self.outline(node, operands)
            return ops.checkpoint(self.rows.count, *(slot.value for slot in operands), callee=callee, results=results)
        if node.op is ops.custom_gradient and not node.attrs.get("flags"):
            outputs, tensors = node.attrs["outputs"], node.attrs["outputs"] + node.attrs["inputs"]
            operands = [*map(self.rows.spread, operands[:tensors]), *operands[tensors:]]
            callee, _ = self.outline(node, [*operands[:outputs], *operands[tensors:]], outputs)
            values = [slot.value for slot in operands]
            values.insert(tensors, self.rows.count)
            return ops.custom_gradient(*values, **{**node.attrs, "callee": callee})
        try:
            if node.op not in RULES:
                raise NoBatchedForm
            return RULES[node.op](self.rows, node, *operands)
        except NoBatchedForm:
            if node.op.decomposition is None:
                raise
        with current().inside(Region(), closed=True) as parts:
            parts.results = [node.op.decomposition(*node.operands, **node.attrs)]
        self.batcher.used.update(x for part in parts.walk() for x in part.operands)
        return self.run(parts)

    def outline(self, node: Node, operands: list[Slot], count_at: int = 0) -> tuple[str, tuple[Type, ...]]:
        """Add the batched form of a node's callee, with the number of rows as one more parameter."""
        batcher = Batcher(self.batcher.source, node.attrs["callee"], self.batcher.copier, self.batcher.trains)
        results = set(batcher.function.results)
        if any(x.is_list for x in results) or any(slot.defined is not True for slot in operands):
            raise NoBatchedForm
        if results & serial.maybe_undefined(batcher.source, batcher.function.nodes, set()):
            raise NoBatchedForm

        def body(*params: Value) -> list[Value]:
            rest = [*params[:count_at], *params[count_at + 1 :]]
            arguments = [Slot(x, slot.per_row) for x, slot in zip(rest, operands, strict=True)]
            return batcher.call(params[count_at], self.rows.device, arguments)

        params = [types.loosen(slot.value.type) for slot in operands]
        params.insert(count_at, INT)
        name = Module(batcher.source.functions | current().module.functions).unused_name(f"{node.attrs['callee']}_rows")
        return name, tuple(types.loosen(x.type) for x in structure.function(name, params, body).results)

    def nested(self, node: Node, operands: list[Slot]) -> list[Value]:
        """A batch in a batch is one batch of all pairs."""
        rows, inner = self.rows, node.attrs["batched"]
        if any(slot.per_row and (slot.value.is_list or slot.defined is not True) for slot in operands):
            raise NoBatchedForm
        count = common_count([slot.value.size(slot.per_row) for slot, own in zip(operands, inner, strict=True) if own])
        arguments = []
        for slot, own in zip(operands, inner, strict=True):
            if own or slot.per_row:
                x = rows.spread(slot).value
                x = x if own else ops.expand(ops.unsqueeze(x, axis=1), rows.count, count, *x.shape[1:])
                slot = Slot(ops.reshape(x, rows.count * count, *x.shape[2:]), True)
            arguments.append(slot)
        batcher = Batcher(self.batcher.source, node.attrs["callee"], self.batcher.copier, self.batcher.trains)
        results = batcher.call(rows.count * count, rows.device, arguments)
        return [ops.reshape(x, rows.count, count, *x.shape[1:]) for x in results]


def common_count(counts: Sequence[Any]) -> Any:
    first = counts[0]
    for other in counts[1:]:
        message = "batch needs arguments with one number of rows, not ", first, " and ", other
        structure.require(ops.apply("eq", first, other), ValueError, *message)
    return first
