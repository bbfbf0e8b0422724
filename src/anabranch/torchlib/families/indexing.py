"""`x[...]` and `x[...] = value`: ints and slices make a view, on which any tensor indices then work."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from anabranch.ir import DType, ScalarType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import storage, strides
from anabranch.torchlib.arguments import (
    integer,
    is_number,
    is_sequence,
    is_tensor,
    items,
    number,
    require,
    same,
    surely,
)
from anabranch.torchlib.context import only
from anabranch.torchlib.convert import constant
from anabranch.torchlib.families.factories import from_data
from anabranch.torchlib.families.views import sliced
from anabranch.torchlib.promotion import as_filling, as_tensor, cast
from anabranch.torchlib.registry import define

Indices = dict[int, Value]  # By axis.
_MASKS = (DType.bool, DType.uint8)


def _entries(key: Any, device: str) -> list[Any]:
    """The parts of a subscript, with sequences and bools as tensors and integer tensors of rank 0 as ints."""
    if isinstance(key, list) and len(key) < 32:
        # As in old NumPy, a short list that holds anything but numbers stands for a tuple.
        key = tuple(key) if not all(map(is_number, key)) else key
    only(not (isinstance(key, Value) and key.is_list and not isinstance(key.type.item, ScalarType)))
    entries = []
    for entry in key if isinstance(key, tuple) else (key,):
        if isinstance(entry, np.ndarray):
            is_mask = entry.dtype in (np.bool_, np.uint8)
            entry = constant(torch.as_tensor(entry.astype(entry.dtype if is_mask else np.int64)))
            entry = entry if is_mask or entry.rank else ops.item(entry)
        elif is_sequence(entry):
            entry = from_data(entry, None, device, empty=DType.int64)
            entry = cast(entry, DType.int64) if entry.dtype.is_float else entry
        elif is_number(entry):
            kind = ops.kind_of(entry := number(entry))
            require(kind is not float, "only integers, slices, None and tensors are valid indices", kind=IndexError)
            entry = ops.full(entry, dtype=DType.bool, device=device) if kind is bool else entry
        elif is_tensor(entry) and entry.rank == 0 and entry.dtype.is_integer and entry.dtype is not DType.uint8:
            entry = ops.item(entry)
        entries.append(entry)
    return entries


def _width(entry: Any) -> int:
    """How many axes of the tensor an entry uses."""
    if entry is None or entry is Ellipsis:
        return 0
    return entry.rank if is_tensor(entry) and entry.dtype in _MASKS else 1


def _basic(x: Value, key: Any) -> tuple[Value, Indices]:
    """The view that the ints, slices and Nones select, and the tensors that index it further."""
    entries = _entries(key, x.device)
    spare = x.rank - sum(map(_width, entries))
    require(spare >= 0, f"too many indices for tensor of dimension {x.rank}", kind=IndexError)
    only(sum(entry is Ellipsis for entry in entries) <= 1)
    axis, indices = 0, {}
    for entry in entries:
        if entry is Ellipsis:
            axis += spare
        elif entry is None:
            x, axis = b.unsqueeze(x, axis), axis + 1
        elif isinstance(entry, slice):
            whole = entry.start is None and entry.stop is None and entry.step is None
            x, axis = x if whole else sliced(x, axis, entry.start, entry.stop, entry.step), axis + 1
        elif is_tensor(entry):
            if entry.dtype in _MASKS and not entry.rank:
                x, entry = b.unsqueeze(x, axis), b.unsqueeze(entry, 0)
            indices[axis] = entry
            axis += _width(entry)
        else:
            x = b.select(x, axis, integer(entry))
    return x, indices


def _require_mask(x: Value, axis: int, mask: Value) -> None:
    for place in range(mask.rank):
        message = f"The shape of the mask at index {place} does not match the shape of the indexed tensor"
        require(same(mask.size(place), x.size(axis + place)), message, kind=IndexError)


def _positions(x: Value, indices: Indices) -> Indices:
    """The indices as int64 tensors, one for each axis that they use."""
    found: Indices = {}
    for axis, index in indices.items():
        index = as_tensor(index, index.dtype, x.device)
        if index.dtype in _MASKS:
            _require_mask(x, axis, index)
            found.update(enumerate(b.true_places(cast(index, DType.bool)), axis))
        else:
            valid = index.dtype in (DType.int64, DType.int32)
            require(valid, "tensors used as indices must be long, int, byte or bool tensors", kind=IndexError)
            found[axis] = cast(index, DType.int64)
    return found


def _layout(x: Value, indices: Indices) -> tuple[list[int], list[int]]:
    """The order of axes that puts the indexed ones first, and the order that turns what `index` then gives into
    eager's result: the axes of the indices stay in place if the indexed axes were adjacent."""
    axes, rank = sorted(indices), max(index.rank for index in indices.values())
    before = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0
    result = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + x.rank - len(axes))]
    return [*axes, *(axis for axis in range(x.rank) if axis not in indices)], result


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _pick(x: Value, indices: Indices) -> Value:
    indices = _positions(x, indices)
    first, last = _layout(x, indices)
    picked = b.lookup(b.permute(x, first), *(indices[axis] for axis in sorted(indices)), wrap=True)
    if all(index.rank < 2 for index in indices.values()) and x.rank - len(indices) < 2:
        return picked if last == sorted(last) else storage.copy(b.permute(picked, last))
    return _laid_out(b.permute(picked, last), x, indices, last.index(0))


def _laid_out(result: Value, x: Value, indices: Indices, start: int) -> Value:
    """The axes of the indices, which begin at `start` in the result, keep their order in memory. So do the others."""
    axes, rank = sorted(indices), max(index.rank for index in indices.values())
    others = [axis for axis in range(x.rank) if axis not in indices]
    spare = max(len(axes) - rank, 0) if others else 0  # Axes of size 1, so that the result has the rank of `x`.
    result, end = b.unsqueeze(result, *[start] * spare), start + spare + rank
    models = [b.unsqueeze(indices[axis], *range(end - indices[axis].rank), *range(end, result.rank)) for axis in axes]
    if others:
        empty = ops.slice_(x, *(0, 0, 1) * len(axes), axes=tuple(axes))  # An empty axis has no say.
        empty = b.permute(empty, [*others[:start], *axes, *others[start:]])
        models.insert(0, b.unsqueeze(empty, *[start] * (result.rank - x.rank)))
    result = ops.arranged(result, *models, rule="like")
    for _ in range(spare):
        result = b.select(result, start, 0)
    return strides.settled(result) if spare else result


def _without_leading_ones(value: Value, rank: int) -> Value:
    while value.rank > rank:
        require(same(value.size(0), 1), "shape mismatch: the value has more dimensions than the indexing result")
        value = b.select(value, 0, 0)
    return value


def _place(x: Value, indices: Indices, value: Value, accumulate: bool = False) -> Value:
    """`x` with the indexed elements replaced or increased."""
    (axis, mask), *others = indices.items()
    if not others and not accumulate and mask.dtype in _MASKS and value.rank == 0:
        _require_mask(x, axis, mask)
        mask = b.unsqueeze(as_tensor(mask, DType.bool, x.device), *range(mask.rank, x.rank - axis))
        return b.reshape(ops.where(mask, value, x), x.shape)
    indices = _positions(x, indices)
    first, last = _layout(x, indices)
    value = _without_leading_ones(value, len(last))
    if last != sorted(last):
        value = b.permute(b.with_rank(value, len(last)), _inverse(last))
    only(not (accumulate and x.dtype is DType.bool))
    tensors, combine = [indices[axis] for axis in sorted(indices)], "add" if accumulate else "set"
    return b.permute(b.put(b.permute(x, first), value, *tensors, combine=combine, wrap=True), _inverse(first))


@define("Tensor.__getitem__", view=True)
def getitem(x: Value, key: Any) -> Value:
    part, indices = _basic(x, key)
    if indices:
        return _pick(part, indices)
    return ops.permute(x, dims=tuple(range(x.rank))) if part is x else part  # `x[:]` is a view of `x`, not `x` itself.


@define("Tensor.__setitem__", view=True)
def setitem(x: Value, key: Any, value: Any) -> None:
    valid = is_tensor(value) or is_number(value) or isinstance(value, complex)
    require(valid, f"can't assign a {type(value).__name__} to a tensor", kind=TypeError)
    part, indices = _basic(x, key)
    if is_tensor(value) and indices and not surely(same(b.numel(value), 1)):
        require(value.dtype is x.dtype, "Index put requires the source and destination dtypes match")
    value = as_filling(value, x.dtype, x.device, 1)
    if indices:
        is_itself = value is part and part.rank > 0
        require(not is_itself or same(b.numel(part), 0), "unsupported operation: the value is the written-to tensor")
        storage.write(part, _place(part, indices, value), sources=[value] if value.rank else [])
    else:
        value = _without_leading_ones(value, part.rank)
        storage.write(
            part, value, sources=[b.expand(value, part.shape)] if value.rank and storage.may_share(value, part) else []
        )


@define("index_put")
def index_put(x: Value, indices: Any, values: Value, accumulate: bool = False) -> Value:
    require(values.dtype is x.dtype, "Index put requires the source and destination dtypes match")
    by_axis, axis = {}, 0
    for index in items(indices):
        only(_width(index))
        by_axis[axis] = index
        axis += _width(index)
    require(axis <= x.rank, f"too many indices for tensor of dimension {x.rank}", kind=IndexError)
    return _place(x, by_axis, as_tensor(values, x.dtype, x.device), bool(accumulate))
