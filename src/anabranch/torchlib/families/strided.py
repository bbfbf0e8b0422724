"""`stride` and `as_strided`: where a program speaks of places in memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib import storage
from anabranch.torchlib.arguments import axis_of, integer, integers, require, same, same_shape
from anabranch.torchlib.context import Unsupported, only
from anabranch.torchlib.families.views import view
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define

_BEYOND = "as_strided reaches beyond the tensor that it is given; apply it to the whole"


def _is_row_major(x: Value) -> Any:
    if (maker := storage.root(x).made_by(ops.arranged)) and maker.attrs["rule"] == "parted":
        raise Unsupported("a graph does not know the strides of a view that only PyTorch can make; `clone` it first")
    return not x.rank or ops.has_order(x, order=tuple(range(x.rank)))


def _require_row_major(x: Value, name: str) -> None:
    message = f"{name} is captured only for a contiguous tensor; call `contiguous` first, or use `unfold` or `reshape`"
    require(_is_row_major(x), message, kind=CaptureError)


@define("Tensor.stride", metadata=True)
def stride_of(x: Value, dim: Any = None) -> Any:
    require(dim is None or x.rank > 0, "Dimension specified but tensor has no dimensions", kind=IndexError)
    usual = [ops.product(b.maximum(size, 1) for size in x.shape[axis + 1 :]) for axis in range(x.rank)]
    found = structure.branch(_is_row_major(x), lambda: usual, lambda: _strides(x))
    return tuple(map(ops.known, found)) if dim is None else ops.known(found[axis_of(dim, x.rank)])


def _strides(x: Value) -> list[Value]:
    return [ops.stride(x, axis=axis) for axis in range(x.rank)]


def _from_the_largest_stride(x: Value) -> list[list[Any]]:
    """For each axis its stride, its size and its row-major stride. Only a run may know their order."""
    rows = [[stride, x.size(axis), ops.product(x.shape[axis + 1 :])] for axis, stride in enumerate(_strides(x))]
    for first, second in itertools.combinations(range(x.rank), 2):
        swaps, pairs = rows[first][0] < rows[second][0], list(zip(rows[first], rows[second], strict=True))
        rows[first] = [ops.apply("where", swaps, theirs, own) for own, theirs in pairs]
        rows[second] = [ops.apply("where", swaps, own, theirs) for own, theirs in pairs]
    return rows


def _require_inside(x: Value, start: Any, shape: Sequence[Any], steps: Sequence[Any]) -> None:
    last = start + sum((count - 1) * step for count, step in zip(shape, steps, strict=True))
    require(same(ops.product(shape), 0) | (last < b.numel(x)), _BEYOND, kind=CaptureError)


def _elements_at(x: Value, shape: Sequence[Any], steps: Sequence[Any]) -> Value:
    """The row-major number of the element of `x` that lies at each place of a window on its memory."""
    places = ops.full(0, dtype=DType.int64, device=x.device)
    for count, step in zip(shape, steps, strict=True):
        places = b.unsqueeze(places, places.rank) + ops.iota(count, device=x.device) * step

    def of_row_major() -> Value:
        _require_inside(x, 0, shape, steps)
        return places

    def traced() -> Value:
        numbers, rest = ops.like(places, 0), places
        for stride, size, inner in _from_the_largest_stride(x):
            position = ops.apply("minimum", rest // b.maximum(stride, 1), ops.apply("where", stride > 0, size - 1, 0))
            numbers, rest = numbers + position * inner, rest - position * stride
        require(ops.item(b.fold(rest.eq(0) & (b.numel(x) > 0), "all")), _BEYOND, kind=CaptureError)
        return numbers

    return b.reshape(b.either(_is_row_major(x), of_row_major, traced), shape)


@view("as_strided", "torch.as_strided_copy")
def as_strided(x: Value, size: Any, stride: Any, storage_offset: Any = None) -> Value:
    """An offset counts from the start of the storage, which the graph knows only if it made the tensor."""
    shape, steps, start = integers(size), integers(stride), 0 if storage_offset is None else integer(storage_offset)
    require(len(shape) == len(steps), "mismatch in length of strides and shape")
    for each in (*shape, *steps, start):
        require(each >= 0, "as_strided: sizes, strides and the offset must not be negative")
    if storage_offset is not None:
        maker = (x := storage.root(x)).node
        if not maker or maker.regions or maker.op in (ops.call, ops.list_get) or maker.attrs.get("rule") == "parted":
            raise Unsupported("an offset of as_strided counts in memory that the graph did not lay out; `clone` first")
    elif not shape:  # The first element has a known place in any layout.
        x = functools.reduce(lambda y, _: b.select(y, 0, 0), range(x.rank), x)
    else:
        return ops.gather_view(x, _elements_at(x, shape, steps))
    _require_row_major(x, "as_strided with an offset")
    _require_inside(x, start, shape, steps)
    return ops.as_strided(ops.view(x, b.numel(x)), start, *shape, *steps)


@define("as_strided_scatter")
def as_strided_scatter(x: Value, src: Value, size: Any, stride: Any, storage_offset: Any = None) -> Value:
    if storage_offset is not None:
        as_strided(x, size, stride, storage_offset)  # Eager copies the whole storage, so it must be known.
        only(storage.root(x) is x)
    _require_row_major(x, "as_strided_scatter")
    window = as_strided(copy := ops.clone(x), size, stride, storage_offset)
    require(same_shape(src.shape, window.shape), "expected src to have a size equal to the slice of self")
    storage.write(window, cast(src, x.dtype))
    return copy
