"""Loops in a batch. When the condition differs by row, finished rows are dropped:

    while rows are left:
        while every row goes on: run the body
        put the finished rows into the results, and keep the others

The inner loop is what one would write by hand for equal trip counts, so rows move only when some row finishes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from anabranch.batching import shapes
from anabranch.batching.slots import NoBatchedForm, Rows, Slot, everywhere, missing
from anabranch.ir import Node, Value, as_value, current, ops, structure, types

if TYPE_CHECKING:
    from anabranch.batching.batcher import Frame


@dataclass
class Carried:
    """What is known of a loop's slots, by position. It only grows, so building the loop again and again ends."""

    per_row: set[int] = field(default_factory=set)
    unsure: set[int] = field(default_factory=set)  # These may be undefined, and carry a flag.
    varying: structure.Varying = field(default_factory=structure.Varying)

    def widen(self, slots: Sequence[Slot]) -> bool:
        before = len(self.per_row) + len(self.unsure)
        self.per_row |= {at for at, slot in enumerate(slots) if slot.per_row}
        self.unsure |= {at for at, slot in enumerate(slots) if slot.defined is not True}
        return len(self.per_row) + len(self.unsure) > before


class _Widened(Exception):
    """The loop has to be built again."""


Body = Callable[[list[Slot]], tuple[Any, list[Slot], Rows]]


def _repeat(rows: Rows, known: Carried, condition: Any, initial: Sequence[Slot], body: Body) -> list[Slot]:
    """A loop over slots. The body gives the next condition, the next slots, and the rows that these are for."""
    known.widen(initial)
    unsure = sorted(known.unsure)

    def flatten(rows: Rows, slots: Sequence[Slot]) -> list[Any]:
        values = [(rows.spread(slot) if at in known.per_row else slot).value for at, slot in enumerate(slots)]
        return values + [slots[at].defined for at in unsure]

    def unflatten(values: Sequence[Value]) -> list[Slot]:
        flags = dict(zip(unsure, values[len(initial) :], strict=True))
        return [Slot(values[at], at in known.per_row, flags.get(at, True), x.table) for at, x in enumerate(initial)]

    def step(*values: Value) -> list[Any]:
        goes_on, following, left = body(unflatten(values))
        if known.widen(following):
            known.varying = structure.Varying()
            raise _Widened
        return [goes_on, *flatten(left, following)]

    return unflatten(structure.repeat(condition, flatten(rows, initial), step, known.varying))


def loop(frame: Frame, node: Node, operands: list[Slot]) -> list[Slot]:
    """The condition is carried as slot 0, so whether it differs by row is found out like the rest."""
    builder, known = current(), frame.batcher.carried(node)
    start = len(builder.region.nodes)
    while True:
        known.widen(operands)
        try:
            return (_dropping_rows if 0 in known.per_row else _together)(frame, node, operands)
        except _Widened:
            builder.truncate(start)


def _together(frame: Frame, node: Node, operands: list[Slot]) -> list[Slot]:
    """Run while the condition holds in every row. Gives the last conditions too, if they may differ."""
    known = frame.batcher.carried(node)

    def holds(condition: Slot) -> Value:
        return everywhere(condition.value) if condition.per_row else condition.value

    def body(slots: list[Slot]) -> tuple[Any, list[Slot], Rows]:
        following = frame.run(node.regions[0], [frame.fitted(slot) for slot in slots[1:]])
        return holds(following[0]), following, frame.rows

    results = [frame.fitted(slot) for slot in _repeat(frame.rows, known, holds(operands[0]), operands, body)]
    return results if 0 in known.per_row else results[1:]


def _dropping_rows(frame: Frame, node: Node, operands: list[Slot]) -> list[Slot]:
    everyone, known, inner = frame.rows, frame.batcher.carried(node), node.regions[0]
    wanted = [at for at, result in enumerate(node.results) if result in frame.batcher.used]
    if shapes.uneven(node) or any(node.results[at].is_list for at in wanted):
        raise NoBatchedForm
    outside = frame.read_by(inner)
    moving = [x for x, slot in outside.items() if slot.per_row]
    width, moved = len(operands), len(operands) + len(moving) + 1

    def body(slots: list[Slot]) -> tuple[Any, list[Slot], Rows]:
        origin, results = slots[moved - 1], slots[moved:]
        rows = everyone.among(origin.value)
        within = frame.within(rows, dict(outside))
        *carried, origin = [within.fitted(slot) for slot in slots[:moved]]
        within.slots.update(zip(moving, carried[width:], strict=True))
        state = _together(within, node, carried[:width])
        going, done = rows.positions(state[0].value), rows.positions(~state[0].value)
        places, *finished = rows.take([origin, *(state[at + 1] for at in wanted)], done)
        results = everyone.place(results, [rows.among(done).spread(slot) for slot in finished], places.value)
        left = rows.among(going)
        return left.count > 0, [*rows.take([*state, *carried[width:], origin], going), *results], left

    initial = [everyone.spread(slot) if at in known.per_row else slot for at, slot in enumerate(operands)]
    initial += [outside[x] for x in moving]
    initial.append(Slot(ops.iota(everyone.count, device=everyone.device), True))
    initial += [missing(everyone.type_for(operands[at + 1]), True) for at in wanted]
    results = _repeat(everyone, frame.batcher.carried((node, "rows")), as_value(True), initial, body)[moved:]
    found = {
        at: slot if at + 1 in known.unsure else replace(slot, defined=True)
        for at, slot in zip(wanted, results, strict=True)
    }
    return [found.get(at) or missing(types.loosen(result.type)) for at, result in enumerate(node.results)]
