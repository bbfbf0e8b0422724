"""The statements that fill the tables of a loop whose iterations may run side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anabranch.backends.native import loops
from anabranch.backends.native.loops import affine, apply, expressions
from anabranch.backends.native.lower import layout, tensors
from anabranch.backends.native.lower.context import Lowering
from anabranch.backends.native.lower.layout import Candidate
from anabranch.backends.native.lower.tensors import Index, Reader, Stored, Tensor
from anabranch.backends.native.lower.wavefront import dependences
from anabranch.backends.native.lower.wavefront.cells import Cells
from anabranch.backends.native.lower.wavefront.tables import Table, Write
from anabranch.ir import DType

_QUICK_TO_GATHER = 1 << 15  # Elements of a matrix.


def _store(table: Table, write: Write, read: Reader, iteration: Index) -> loops.Store:
    return loops.Store(table.memory.buffer, table.address(write.place, iteration), read(write.value, iteration))


def _stores(cells: Cells, read: Reader, iteration: Index) -> list[loops.Output]:
    return [_store(table, table.cell, read, iteration) for table in cells.tables]


def at_once(low: Lowering, cells: Cells) -> None:
    for table in cells.tables:
        table.memory = low.writable(low.values[table.initial])
    _overwrite(low, cells.tables, lambda read, at: _stores(cells, read, at))


def _overwrite(low: Lowering, tables: Sequence[Table], build: layout.Build) -> None:
    """A kernel over the outer counter. A barrier keeps it apart from those that wrote the same elements."""
    low.add(loops.Barrier([table.memory.buffer for table in tables]))
    chosen = Candidate(tables[0].iterations.counts[:1], build, Reader())
    low.add(loops.Kernel(chosen.axes, chosen.outputs, locations=chosen.locations))


def by_diagonals(low: Lowering, cells: Cells) -> None:
    """Lanes follow the outer counter up, and so the inner one down."""
    for table in cells.tables:
        _skew(low, cells, table)
    for x in cells.made:  # What depends on one counter alone is computed once, and not in each cell.
        if x in cells.live and 1 in x.shape[-2:] and x.cost >= tensors.SLOW_OPERATION:
            low.stored(x)
    leaves = dict.fromkeys(
        x for table in cells.tables for x in tensors.parts(table.cell.value) if isinstance(x, Stored)
    )
    reader = Reader({x: copy for x in leaves if (copy := _in_lane_order(low, x))})
    (rows, columns), going, number = cells.iterations.counts, low.variable(DType.bool), low.variable(DType.int64)
    low.add(loops.Assign([(going, expressions.const(True, DType.bool)), (number, 0)]))
    with low.inside(repeats=True) as body:
        diagonal, diagonals = number.size, rows + columns - 1
        first = low.integer(apply("maximum", diagonal - columns + 1, 0))
        count = low.integer(apply("minimum", diagonal + 1, rows)) - first
        chosen = Candidate(
            [count], lambda read, at: _stores(cells, read, (first + at[0], diagonal - first - at[0])), reader
        )
        low.add(loops.Kernel(chosen.axes, chosen.outputs, is_short=True, locations=chosen.locations))
        low.add(loops.Assign([(going, apply("lt", diagonal + 1, diagonals)), (number, diagonal + 1)], is_pinned=True))
    low.after = frozenset([low.add(loops.While(going, body, inductions=[loops.Induction(number, 0, 1, [diagonals])]))])


def _skew(low: Lowering, cells: Cells, table: Table) -> None:
    """Store by antidiagonals all elements that are read before they are written, or never written."""
    source, iterations = low.values[table.initial], cells.iterations
    shape: list[int] = list(table.initial.type.shape)
    down, across = _diagonal_strides(low, shape)
    table.memory = _strided(low, source, [i * down + j * across for i, j in map(iterations.steps, table.cell.place)])
    low.add(loops.Alloc(allocates=[table.memory.buffer]))
    reads_ahead = any(offset >= (0, 0) for offset in dependences.offsets(cells, table).values())
    spans = enumerate(map(iterations.span, table.cell.place))
    border = tensors.border(shape, ((axis, first, last + 1 - first) for axis, (first, last) in spans))
    for starts, sizes in [([0, 0], shape)] if reads_ahead else border:
        low.write(tensors.window(table.memory, starts, sizes), tensors.window(source, starts, sizes), remember=False)
    if edge := table.edge:
        _overwrite(low, [table], lambda read, at: [_store(table, edge, read, (*at, 0))])


def _diagonal_strides(low: Lowering, shape: Sequence[int]) -> tuple[int, int]:
    """No two elements meet if the antidiagonals are as far apart as the shorter side is long."""
    width = (-(-min(shape) // low.target.lanes) | 1) * low.target.lanes
    return width + 1, width


def _strided(low: Lowering, like: Tensor, strides: Sequence[int]) -> Stored:
    ends = [stride * (affine.guess(size) - 1) for stride, size in zip(strides, like.shape, strict=True)]
    buffer = low.empty(like.dtype, [sum(map(abs, ends)) + 1]).buffer
    return Stored(like.dtype, like.shape, buffer, tuple(strides), -sum(min(end, 0) for end in ends))


def _in_lane_order(low: Lowering, x: Stored) -> Stored | None:
    """A copy that has the elements of neighbouring lanes side by side, where that pays."""
    shape = [affine.guess(size) for size in layout.without_repeats(x)]
    if len(shape) < 2 or shape[-2:] == [1, 1] or x.strides[-2] - x.strides[-1] == 1:
        return None
    *own, rows, columns = shape
    if 1 in (rows, columns):
        strides = [*map(affine.guess, affine.dense_strides([*own, rows * columns])), -1]
    elif math.prod(own) == 1 and rows * columns > _QUICK_TO_GATHER:
        strides = [*own, *_diagonal_strides(low, [rows, columns])]
    else:
        return None
    made = _strided(low, x, [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)])
    low.launch(shape, layout.storing([made], [x]), allocates=[made.buffer])
    return made
