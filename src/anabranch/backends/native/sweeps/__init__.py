"""Loops that write one element in each trip, as kernels that run many trips on vectors.

A loop whose trips need nothing from each other is one kernel. In two nested loops that fill a table, a cell waits for
its neighbours, but those of one antidiagonal do not wait for each other, so a kernel fills each antidiagonal in turn.
Every element comes from the same operations on the same operands as it would trip by trip.
"""

from __future__ import annotations

from typing import Any

from anabranch.backends.native import counters
from anabranch.backends.native.lowering import Lowering
from anabranch.backends.native.sweeps import filling, order
from anabranch.backends.native.sweeps.cells import Cells
from anabranch.backends.native.sweeps.tables import Table
from anabranch.backends.native.sweeps.trips import Trips, Unsuitable
from anabranch.ir import Node, ops

_FEWEST_TRIPS = 16


def lower(low: Lowering, loop: Node) -> list[Any] | None:
    """The results of the loop, or None if it must run trip by trip. Then no step has been added."""
    loops = [loop, *(node for node in loop.regions[0].nodes if node.op is ops.loop)]
    counts = [counters.exact_trips(each) or 0 for each in loops]
    if len(counts) > 2 or min(counts) < _FEWEST_TRIPS:
        return None
    check, fill = (order.any_order, filling.at_once) if len(counts) == 1 else (order.diagonals, filling.by_diagonals)
    try:
        cells = Cells(low, loop, Trips(low, counts))
        check(cells)
    except Unsuitable:
        return None
    fill(low, cells)
    return [x.memory if isinstance(x, Table) else x for x in cells.results]
