"""Whether iterations may run in another order: each read must stay on its side of the write to its place."""

from __future__ import annotations

import math

from anabranch.backends.native.loops import affine
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.tensors import Index, Tensor
from anabranch.backends.native.lower.wavefront.cells import Cells
from anabranch.backends.native.lower.wavefront.iterations import Iterations, insist
from anabranch.backends.native.lower.wavefront.tables import Table, Write

_SHORTEST_SIDE = 32
_MOST_CELLS = 1 << 22  # By antidiagonals a table takes twice the room, and its rows lie across many pages.

Offset = tuple[int, ...]  # From an iteration to another.


def any_order(cells: Cells) -> None:
    insist(_all_offsets(cells) <= {(0,)})
    insist(all(any(cells.iterations.steps(at)[0] for at in table.cell.place) for table in cells.tables))


def diagonals(cells: Cells) -> None:
    iterations = cells.iterations
    insist(min(iterations.counts) >= _SHORTEST_SIDE)
    for table in cells.tables:
        insist(sorted([abs(step) for step in iterations.steps(at)] for at in table.cell.place) == [[0, 1], [1, 0]])
        insist(all(isinstance(iterations.first(at), int) for at in table.cell.place))
        insist(math.prod(table.initial.type.shape) <= min(_MOST_CELLS, 2 * math.prod(iterations.counts)))
        if table.edge:
            _edge_may_go_first(cells, table, table.edge)
    found = _all_offsets(cells) - {(0, 0)}
    insist(all((i + j) * (i or j) > 0 for i, j in found))
    insist(any(not i for i, _ in found))  # Else the inner loop is better as one kernel.


def _all_offsets(cells: Cells) -> set[Offset]:
    found: set[Offset] = set()
    for table in cells.tables:
        own = offsets(cells, table)
        # A kernel stores to one table before it computes the next.
        others = {part for other in cells.tables if other is not table for part in tensors.parts(other.cell.value)}
        insist(all(any(offset) or read not in others for read, offset in own.items()))
        found.update(own.values())
    return found


def _reads_near(cells: Cells, table: Table, write: Write) -> dict[Tensor, Index]:
    reads = ((read, place) for read, place in table.reads.items() if read in cells.live)
    return {read: place for read, place in reads if not cells.iterations.are_apart(place, write.place)}


def offsets(cells: Cells, table: Table) -> dict[Tensor, Offset]:
    """For each read of a cell that an iteration may write, the way from the reading iteration to that one."""
    reads = _reads_near(cells, table, table.cell)
    return {read: _offset(cells.iterations, place, table.cell.place) for read, place in reads.items()}


def _offset(iterations: Iterations, read: Index, written: Index) -> Offset:
    """Where the two differ, no other axis of `written` may follow the same counter."""
    offset = [0] * len(iterations.counts)
    for a, b in zip(read, written, strict=True):
        gap, steps = a - b, iterations.steps(b)
        insist(gap == 0 or (isinstance(gap, int) and len(steps) == 2 and sum(map(abs, steps)) == 1))
        offset = [have + affine.guess(gap) * step for have, step in zip(offset, steps, strict=True)]
    return tuple(offset)


def _edge_may_go_first(cells: Cells, table: Table, edge: Write) -> None:
    """It lies beside the cells, along their rows, and no row reads the part that a later row writes."""
    iterations = cells.iterations
    axis = next(axis for axis, at in enumerate(table.cell.place) if iterations.steps(at)[0])
    insist(iterations.are_apart(edge.place, table.cell.place) and isinstance(edge.place[1 - axis], int))
    insist(isinstance(edge.place[axis] - table.cell.place[axis], int))
    for place in _reads_near(cells, table, edge).values():
        insist(_offset(iterations, (place[axis],), (edge.place[axis],))[0] <= 0)
