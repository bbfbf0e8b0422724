"""An `if` whose condition differs by row. Each side runs on its own rows, and not at all when it has none.

A side that is cheap and can neither fail nor disturb a gradient runs on all rows instead, which saves moving them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from anabranch.batching import numbers, shapes
from anabranch.batching.slots import NoBatchedForm, Rows, Slot, missing, with_rank
from anabranch.ir import Node, Region, Value, ops, types

if TYPE_CHECKING:
    from anabranch.batching.batcher import Frame

# The most work that a side may do on rows that do not take it, in passes over a row. A split costs about as much.
SELECT_BUDGET = 8
_FREE = {ops.const, ops.undefined, ops.size, ops.detach, ops.unsqueeze, ops.item, ops.constant}
_ONE_PASS = {ops.add, ops.sub, ops.mul, ops.div, ops.neg, ops.abs_, ops.minimum, ops.maximum, ops.where, ops.cast}
_ONE_PASS |= {ops.eq, ops.ne, ops.lt, ops.le, ops.not_, ops.and_, ops.or_, ops.xor, ops.relu, ops.full}


def _cost(node: Node) -> int:
    if node.fallible:
        return SELECT_BUDGET + 1
    if node.op in _FREE or (node.op is ops.scalar and numbers.has_batched_form(node)):
        return 0
    return 1 if node.op in _ONE_PASS else 4 if node.op.elementwise else SELECT_BUDGET + 1


def _is_cheap(frame: Frame, side: Region) -> bool:
    read = {x for node in side.nodes for x in node.operands}
    if any(x.node is not None and x.node.op is ops.undefined for x in read):
        return False
    filled = all(frame.slots[x].defined is True for x in side.free_values() if x in read)
    return filled and sum(map(_cost, side.nodes)) <= SELECT_BUDGET


def _on_all_rows(frame: Frame, side: Region, mask: Value) -> list[Slot]:
    """Run a side everywhere. The gradient of a row that does not take it is cut off, as it may be NaN."""
    slots = {x: frame.slots[x] for x in side.free_values()}
    for x in dict.fromkeys(x for node in side.nodes if node.op not in _FREE for x in node.operands):
        if x.is_tensor and x.dtype.is_float:
            source = x
            while source not in slots and source.node is not None and source.node.op is ops.unsqueeze:
                source = source.node.operands[0]
            if source in slots and slots[source] is frame.slots[source]:
                value = frame.rows.spread(slots[source]).value
                slots[source] = Slot(ops.where(with_rank(mask, source.rank), value, ops.detach(value)), True)
    return frame.within(replace(frame.rows, active=mask), slots).run(side)


def _on_own_rows(frame: Frame, side: Region, positions: Value, wanted: list[int]) -> tuple[list[Slot], list[bool]]:
    """The wanted results of a side, and whether its rows always fill each."""
    part = frame.rows.among(positions)
    filled: list[bool] = []

    def run() -> list[Slot]:
        free = frame.read_by(side)
        taken = frame.rows.take(list(free.values()), positions)
        results = frame.within(part, dict(zip(free, taken, strict=True))).run(side)
        filled.extend(results[at].defined is True for at in wanted)
        return [part.spread(results[at]) for at in wanted]

    def skip() -> list[Slot]:
        return [missing(types.loosen(side.results[at].type)) for at in wanted]

    return part.choose(part.count > 0, run, skip), filled


def _blend(rows: Rows, mask: Value, a: Slot, b: Slot) -> Slot:
    """Merge two results that are both there for all rows."""
    if a.defined is False or b.defined is False:
        return b if a.defined is False else a
    a, b = rows.spread(a), rows.spread(b)
    if a.defined is True and b.defined is True and a.value.type == b.value.type:
        return Slot(ops.where(with_rank(mask, a.rank), a.value, b.value), True)
    positions = rows.positions(mask)
    (part,) = rows.take([a], positions)
    return rows.place([b], [replace(part, defined=(positions.size(0) > 0) & part.defined)], positions)[0]


def split(frame: Frame, node: Node, mask: Value) -> list[Slot]:
    rows, masks = frame.rows, (mask, ~mask)
    results: dict[int, Slot] = {}
    for at, (a, b) in enumerate(zip(*(side.results for side in node.regions), strict=True)):
        if a is b:
            results[at] = frame.slots[a]
        elif node.results[at] not in frame.batcher.used:
            results[at] = missing(types.loosen(a.type))
    wanted = [at for at in range(len(node.results)) if at not in results]
    if shapes.uneven(node) or any(node.results[at].is_list for at in wanted):
        raise NoBatchedForm

    cheap = [_is_cheap(frame, side) for side in node.regions]
    everywhere = [_on_all_rows(frame, node.regions[k], masks[k]) for k in (0, 1) if cheap[k]]
    filled = [all(side[at].defined is True for side in everywhere) for at in wanted]
    # Both sides come before either merge, so that they are independent tasks.
    positions = {k: rows.positions(masks[k]) for k in (0, 1) if not cheap[k]}
    parts = {k: _on_own_rows(frame, node.regions[k], positions[k], wanted) for k in positions}
    if len(everywhere) == 2:
        merged = [_blend(rows, mask, everywhere[0][at], everywhere[1][at]) for at in wanted]
    elif everywhere:
        merged = [rows.spread(everywhere[0][at]) for at in wanted]
    else:
        merged = [missing(rows.type_for(slot), True) for slot in parts[0][0]]
    for k, (part, always) in parts.items():
        merged = rows.place(merged, part, positions[k])
        filled = [a and b for a, b in zip(filled, always, strict=True)]
    for at, slot, sure in zip(wanted, merged, filled, strict=True):
        results[at] = replace(slot, defined=True) if sure else slot
    return [results[at] for at in range(len(node.results))]
