"""Loop vectorisation and wavefronts: loops that write one element in each iteration become kernels.

A loop whose iterations need nothing from each other is one kernel. In two nested loops that fill a table, a cell waits
for its neighbours, but those of one antidiagonal do not wait for each other, so a kernel fills each antidiagonal in
turn. Every element comes from the same operations on the same operands as in the loop.

    for i in range(n):                                  for d in range(n + m - 1):
        for j in range(m):                        ->        kernel over all i + j == d:
            t[i, j] = f(t[i - 1, j], t[i, j - 1])               t[i, j] = f(t[i - 1, j], t[i, j - 1])

This is part of lowering because it chooses a layout: the table stays stored by antidiagonals for whatever reads it.
"""

from __future__ import annotations

from typing import Any

from anabranch.backends.native.lower.context import Lowering
from anabranch.backends.native.lower.wavefront import dependences, filling
from anabranch.backends.native.lower.wavefront.cells import Cells
from anabranch.backends.native.lower.wavefront.iterations import Iterations, Unsuitable
from anabranch.backends.native.lower.wavefront.tables import Table
from anabranch.ir import Node, ops
from anabranch.passes import induction

_FEWEST_ITERATIONS = 16


def lower(low: Lowering, loop: Node) -> list[Any] | None:
    """The results of the loop, or None if it must run one iteration at a time. Then no statement has been added."""
    loops = [loop, *(node for node in loop.regions[0].nodes if node.op is ops.loop)]
    counts = [induction.exact_count(each) or 0 for each in loops]
    if len(counts) > 2 or min(counts) < _FEWEST_ITERATIONS:
        return None
    is_nest = len(counts) == 2
    try:
        cells = Cells(low, loop, Iterations(low.ranges, counts))
        (dependences.diagonals if is_nest else dependences.any_order)(cells)
    except Unsuitable:
        return None
    (filling.by_diagonals if is_nest else filling.at_once)(low, cells)
    return [x.memory if isinstance(x, Table) else x for x in cells.results]
