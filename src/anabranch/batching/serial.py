"""The way out for code with no batched form, such as `x[:n].sum()` or recursion: a graph loop over the rows.

It takes as few nodes as it can: up to the first point where all live values can be stacked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anabranch.batching import shapes
from anabranch.batching.slots import NUMBER_DTYPES, NoBatchedForm, Slot, require_same_shape, row_of
from anabranch.ir import Module, Node, Region, Value, ops, structure, types

if TYPE_CHECKING:
    from anabranch.batching.batcher import Frame


class Unstackable(NoBatchedForm):
    """No point in this region will do, so the node that owns the region has to run row by row too."""

    def __init__(self, cause: Node) -> None:
        self.cause = cause


def maybe_undefined(module: Module, nodes: Sequence[Node], found: set[Value]) -> set[Value]:
    """Add to `found` every value of these nodes that may be undefined at run time."""
    found |= {node.result for node in shapes.with_callees(module, nodes) if node.op is ops.undefined}
    edges = list(shapes.flows(module, nodes))
    while reached := {target for source, target in edges if source in found} - found:
        found |= reached
    return found


def find_span(frame: Frame, region: Region, start: int) -> Region | None:
    """The shortest run of nodes from `start` whose live results can be stacked, as a region that gives these."""
    shared: set[Any] = set()
    raggedness = shapes.Raggedness()
    for old, slot in frame.slots.items():
        if old.is_tensor or not slot.per_row:
            shared |= shapes.symbols_of(old.type)
    for old, slot in frame.slots.items():
        if old.is_scalar and slot.per_row:
            raggedness.ragged |= shapes.symbols_of(old.type) - shared
    unsure = {old for old, slot in frame.slots.items() if slot.defined is not True}
    last_use = {x: at for at, node in enumerate(region.nodes) for x in node.inputs()}
    last_use.update(dict.fromkeys(region.results, len(region.nodes)))
    live: list[Value] = []
    for end in range(start, len(region.nodes)):
        node = region.nodes[end]
        raggedness.note(node, shared)
        maybe_undefined(frame.batcher.source, [node], unsure)
        live = [x for x in (*live, *node.results) if last_use.get(x, -1) > end]
        kept = [x for x in live if not is_repeatable(x)]
        if not any(x.is_list or x in unsure or (x.is_tensor and raggedness.holds(x.type.shape)) for x in kept):
            return Region([], region.nodes[start : end + 1], kept)
    return None


def is_repeatable(x: Value) -> bool:
    """Whether the node that makes `x` can simply be emitted again after the span."""
    return x.node is not None and not x.node.operands and not x.node.regions and not x.node.has_effect


def row_by_row(frame: Frame, span: Region) -> list[Slot]:
    rows, free = frame.rows, span.free_values()

    def as_tensor(x: Value) -> Value:
        return x if x.is_tensor else ops.full(x, dtype=NUMBER_DTYPES[x.type.kind], device=rows.device)

    def step(row: Value, *lists: Value) -> Sequence[Value]:
        copier = frame.batcher.copier()
        copier.new.update((x, row_of(frame.slots[x], row, x.type)) for x in free)
        made = [as_tensor(x) for x in copier.region(span)]
        lists = tuple(map(ops.list_append, lists, made))
        for items, x in zip(lists, made, strict=True):
            if not all(isinstance(dim, int) for dim in x.type.shape):
                require_same_shape(ops.list_get(items, 0).shape, x.shape)
        return lists

    items = [rows.type_for(Slot(x)) for x in span.results]
    empty = [ops.list_new(item=types.loosen(item.with_shape(item.shape[1:]))) for item in items]  # type: ignore[union-attr]
    return [frame.fitted(Slot(ops.list_stack(items), True)) for items in structure.count_up(rows.count, empty, step)]
