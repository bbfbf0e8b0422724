"""The steps that fill the tables of a loop whose trips may run side by side."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from anabranch.backends.native import drafts, poly, tensors
from anabranch.backends.native.drafts import Draft
from anabranch.backends.native.kernels import LANES, Output, Store
from anabranch.backends.native.lowering import Lowering
from anabranch.backends.native.poly import text
from anabranch.backends.native.rules import movement
from anabranch.backends.native.steps import Block, Nested
from anabranch.backends.native.sweeps import order
from anabranch.backends.native.sweeps.cells import Cells
from anabranch.backends.native.sweeps.tables import Table, Write
from anabranch.backends.native.tensors import Index, Reader, Stored, Tensor

_QUICK_TO_GATHER = 1 << 15  # Elements of a matrix.


def _store(table: Table, write: Write, read: Reader, trip: Index) -> Store:
    return Store(table.memory.buffer.data, table.address(write.place, trip), read(write.value, trip))


def _stores(cells: Cells, read: Reader, trip: Index) -> list[Output]:
    return [_store(table, table.cell, read, trip) for table in cells.tables]


def at_once(low: Lowering, cells: Cells) -> None:
    for table in cells.tables:
        table.memory = movement.claimed(low, low.values[table.initial])
    _overwrite(low, cells.tables, lambda read, at: _stores(cells, read, at))


def _overwrite(low: Lowering, tables: Sequence[Table], build: drafts.Build) -> None:
    """A kernel over the outer counter. A step before it keeps it apart from those that wrote the same elements."""
    pointers = [table.memory.buffer.data for table in tables]
    low.code(changes=pointers)
    low.add_kernel(Draft(tables[0].trips.counts[:1], build, Reader()), changes=pointers)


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
    (rows, columns), pointers = cells.trips.counts, [table.memory.buffer.data for table in cells.tables]
    going, name = low.variable("b8"), low.variable("i64")
    low.code(f"{going} = 1, {name} = 0;")
    with low.inside(Block(repeats=True)) as body:
        diagonal = poly.variable(name)
        first = low.integer(f"{name} < {columns} ? 0 : {text(diagonal - columns + 1)}")
        count = low.integer(f"{name} < {rows} ? {name} + 1 : {rows}") - first
        draft = Draft([count], lambda read, at: _stores(cells, read, (first + at[0], diagonal - first - at[0])), reader)
        low.add_kernel(draft, changes=pointers, alone=True)
        low.code(f"{going} = ++{name} < {rows + columns - 1};", pinned=True)
    low.guards = frozenset(
        [low.add(Nested("loop", going, [body], rows + columns - 1, changes=[going, name, *pointers]))]
    )


def _skew(low: Lowering, cells: Cells, table: Table) -> None:
    """Store by antidiagonals all elements that are read before they are written, or never written."""
    source, trips = low.values[table.initial], cells.trips
    shape: list[int] = list(table.initial.type.shape)
    down, across = _diagonal_strides(shape)
    table.memory = _room(low, source, [i * down + j * across for i, j in map(trips.steps, table.cell.place)])
    buffer = table.memory.buffer
    low.code(allocates=[buffer])
    reads_ahead = any(offset >= (0, 0) for offset in order.offsets(cells, table).values())
    spans = [tuple(map(poly.guess, trips.span(at))) for at in table.cell.place]
    for starts, sizes in [([0, 0], shape)] if reads_ahead else _margins(shape, spans):
        low.write(_window(table.memory, starts, sizes), _window(source, starts, sizes), remember=False)
    if edge := table.edge:
        _overwrite(low, [table], lambda read, at: [_store(table, edge, read, (*at, 0))])


def _diagonal_strides(shape: Sequence[int]) -> tuple[int, int]:
    """No two elements meet if the antidiagonals are as far apart as the shorter side is long."""
    width = (-(-min(shape) // LANES) | 1) * LANES
    return width + 1, width


def _room(low: Lowering, like: Tensor, strides: Sequence[int]) -> Stored:
    ends = [stride * (poly.guess(size) - 1) for stride, size in zip(strides, like.shape, strict=True)]
    buffer = low.empty(like.dtype, [sum(map(abs, ends)) + 1]).buffer
    return Stored(like.dtype, like.shape, buffer, tuple(strides), -sum(min(end, 0) for end in ends))


def _margins(shape: Sequence[int], spans: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], list[int]]]:
    """The starts and sizes of the four strips around a rectangle."""
    (top, bottom), (left, right) = spans
    yield [0, 0], [top, shape[1]]
    yield [bottom + 1, 0], [shape[0] - bottom - 1, shape[1]]
    yield [top, 0], [bottom + 1 - top, left]
    yield [top, right + 1], [bottom + 1 - top, shape[1] - right - 1]


def _window(x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensors.view(x, sizes, lambda at: [start + place for start, place in zip(starts, at, strict=True)])


def _in_lane_order(low: Lowering, x: Stored) -> Stored | None:
    """A copy that has the elements of neighbouring lanes side by side, where that pays."""
    shape = [poly.guess(size) for size in drafts.without_repeats(x)]
    if len(shape) < 2 or shape[-2:] == [1, 1] or x.strides[-2] - x.strides[-1] == 1:
        return None
    *own, rows, columns = shape
    if 1 in (rows, columns):
        strides = [*map(poly.guess, poly.dense_strides([*own, rows * columns])), -1]
    elif math.prod(own) == 1 and rows * columns > _QUICK_TO_GATHER:
        strides = [*own, *_diagonal_strides([rows, columns])]
    else:
        return None
    made = _room(low, x, [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)])
    low.launch(shape, drafts.storing([made], [x]), allocates=[made.buffer])
    return made
