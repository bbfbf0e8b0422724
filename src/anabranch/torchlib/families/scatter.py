"""Reading and writing by index tensors and masks: gather, scatter, `index_*`, embeddings."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib import storage
from anabranch.torchlib.arguments import (
    alike,
    axis_of,
    integer,
    is_tensor,
    number,
    real,
    require,
    require_all,
    same,
    same_shape,
    surely,
    values_in,
)
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.convert import to_torch_dtype
from anabranch.torchlib.families import views
from anabranch.torchlib.families.reductions import p_norm
from anabranch.torchlib.promotion import as_filling, cast, checked, working_type
from anabranch.torchlib.registry import define

_COMBINATIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def _index(index: Value, narrow: bool = True) -> Value:
    only(index.dtype is DType.int64 or (narrow and index.dtype is DType.int32))
    return cast(index, DType.int64)


def _require_within(index: Value, x: Value) -> None:
    """Eager checks nothing of an empty index."""
    empty = same(b.numel(index), 0)
    only(index.rank == x.rank)
    for axis in range(x.rank):
        require((index.size(axis) <= x.size(axis)) | empty, f"the index is too large at dimension {axis}")


@define("gather")
def gather(x: Value, dim: Any, index: Value, *, sparse_grad: bool = False) -> Value:
    only(not (sparse_grad and MODE.get().takes_gradients))
    axis, source = axis_of(dim, x.rank), b.with_axis(x)
    if index.dtype not in (DType.int32, DType.int64) or max(index.rank, 1) != source.rank:  # Only an empty one may be.
        require(same(b.numel(index), 0), "gather(): Expected an int32 or int64 index with the dimensions of the input")
        return b.reshape(b.narrow(b.flat(x), 0, 0, 0), index.shape)
    return b.reshape(b.gather(source, axis, b.with_axis(_index(index))), index.shape)


@define("take_along_dim")
def take_along_dim(x: Value, indices: Value, dim: Any = None) -> Value:
    if dim is None:
        return b.gather(b.flat(x), 0, b.flat(_index(indices, False)))
    only(x.rank == indices.rank > 0)
    axis = axis_of(dim, x.rank)
    shape = b.broadcast_shape(b.replaced(x.shape, axis, 1), indices.shape)
    source, places = b.expand(x, b.replaced(shape, axis, x.size(axis))), b.expand(_index(indices, False), shape)
    return b.gather(source, axis, places % b.maximum(x.size(axis), 1))


define("take")(lambda x, index: b.lookup(b.flat(x), _index(index, False), wrap=True))


@define("index_select")
def index_select(x: Value, dim: Any, index: Value) -> Value:
    require(index.rank <= 1, "index_select(): Index is supposed to be a vector", kind=IndexError)
    axis = axis_of(dim, x.rank)
    result = b.select_all(
        b.with_axis(x), axis, b.with_axis(_index(index)), "IndexError" if axis == 0 else "RuntimeError"
    )
    return result if x.rank else b.reshape(result, [])


@define("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    require(mask.dtype is DType.bool, "masked_select: expected BoolTensor for mask")
    x, mask = b.broadcast(b.with_axis(x), mask)
    return b.lookup(x, *b.true_places(mask))


@define("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    require(mask.dtype is DType.bool, "masked_scatter only supports boolean masks")
    alike(x, source)
    x, mask = b.broadcast(x, mask)
    (places,) = b.true_places(b.flat(mask))
    require(places.size(0) <= b.numel(source), "Number of elements of source < number of ones in mask")
    return b.reshape(b.put(b.flat(x), b.narrow(b.flat(source), 0, 0, places.size(0)), places), x.shape)


def _identity(combine: str, dtype: DType) -> Any:
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if dtype.is_float:
        return -math.inf if combine == "maximum" else math.inf
    if dtype is DType.bool:
        return combine == "minimum"
    limits = torch.iinfo(to_torch_dtype(dtype))
    return limits.min if combine == "maximum" else limits.max


def _combine(combine: str, error: str, base: Value, values: Value, places: list[Value]) -> Value:
    """Eager's scatter kernels, which are those that raise `RuntimeError`, accumulate half precision in float32."""
    if base.dtype.is_half and combine in ("add", "mul") and error == "RuntimeError":
        wide = (cast(x, DType.float32) for x in (base, values))
        return cast(b.put(*wide, *places, combine=combine, error=error), base.dtype)
    if base.dtype is not DType.bool or combine == "set":
        return b.put(base, values, *places, combine=combine, error=error)
    combine = "maximum" if combine in ("add", "maximum") else "minimum"
    return cast(
        b.put(cast(base, DType.uint8), cast(values, DType.uint8), *places, combine=combine, error=error), DType.bool
    )


def _reduce(reduce: str, include_self: Any, error: str, base: Value, values: Value, places: list[Value]) -> Value:
    combine = _COMBINATIONS[reduce]
    if not include_self:
        base = b.put(base, ops.like(base, _identity(combine, base.dtype)), *places, error=error)
    result = _combine(combine, error, base, values, places)
    if reduce != "mean":
        return result
    wide = cast(base, working_type(base.dtype))
    counts = b.put(b.filled(wide, int(bool(include_self))), ops.like(wide, 1), *places, combine="add", error=error)
    counts = cast(counts, base.dtype)
    return result / b.maximum(counts, 1) if base.dtype.is_float else result // b.maximum(counts, 1)


def _scatter(x: Value, dim: Any, index: Value, src: Any, apply: Callable[..., Value]) -> Value:
    axis, base, places = axis_of(dim, x.rank), b.with_axis(x), b.with_axis(_index(index))
    only(places.rank == base.rank)
    if is_tensor(src):
        alike(x, src)
        values = b.with_axis(src)
        _require_within(places, values)
        for at in range(base.rank):
            if values.type.shape[at] != places.type.shape[at]:
                values = b.narrow(values, at, 0, b.minimum(places.size(at), values.size(at)))
    else:
        values = ops.like(x, checked(src, x.dtype))
    return b.reshape(apply(base, values, b.grid(places, axis)), x.shape)


@define("scatter")
def scatter(
    x: Value, dim: Any, index: Value, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Value:
    combine = {None: "set", "add": "add", "multiply": "mul"}[reduce]
    return _scatter(x, dim, index, value if src is None else src, partial(_combine, combine, "RuntimeError"))


@define("scatter_add")
def scatter_add(x: Value, dim: Any, index: Value, src: Value) -> Value:
    only(src.is_tensor)
    return scatter(x, dim, index, src, reduce="add")


@define("scatter_reduce")
def scatter_reduce(x: Value, dim: Any, index: Value, src: Value, reduce: str, *, include_self: Any = True) -> Value:
    return _scatter(x, dim, index, src, partial(_reduce, reduce, include_self, "RuntimeError"))


def _by_rows(x: Value, dim: Any, index: Value, source: Value, apply: Callable[..., Value]) -> Value:
    """Combine the slices of `source` along an axis into those of `x` that a vector picks."""
    require(index.rank <= 1, "Index is supposed to be a vector", kind=IndexError)
    alike(x, source)
    axis, places = axis_of(dim, x.rank), b.with_axis(_index(index))
    base, values = b.with_axis(x), b.with_axis(source)
    only(base.rank == values.rank)
    require(same_shape(values.shape, b.replaced(base.shape, axis, places.size(0))), "the source has the wrong shape")
    return b.reshape(b.move(apply(b.move(base, axis, 0), b.move(values, axis, 0), [places]), 0, axis), x.shape)


@define("index_add")
def index_add(x: Value, dim: Any, index: Value, source: Value, *, alpha: Any = None) -> Value:
    if alpha is not None:
        source = (ops.and_ if source.dtype is DType.bool else ops.mul)(source, ops.like(source, number(alpha)))
    # Eager hands the plainest cases to `scatter_add`, which has another error for an index out of range.
    plain = x.rank > 1 and axis_of(dim, x.rank) in (0, x.rank - 1) and index.dtype is DType.int64
    error = "RuntimeError" if plain and (alpha is None or surely(same(number(alpha), 1))) else "IndexError"
    return _by_rows(x, dim, index, source, partial(_combine, "add", error))


@define("index_copy")
def index_copy(x: Value, dim: Any, index: Value, source: Value) -> Value:
    only(index.dtype is DType.int64)
    require(
        same(b.numel(index), b.with_axis(source).size(axis_of(dim, source.rank))),
        "index_copy(): wrong number of indices",
        kind=IndexError,
    )
    return _by_rows(x, dim, index, source, partial(_combine, "set", "IndexError"))


@define("index_reduce")
def index_reduce(x: Value, dim: Any, index: Value, source: Value, reduce: str, *, include_self: Any = True) -> Value:
    only(reduce != "sum" and x.dtype is not DType.bool)
    length = b.with_axis(x).size(axis_of(dim, x.rank))  # Eager checks the index even where the rows are empty.
    require_all((index >= 0) & (index < length), "index out of range in self", IndexError)
    return _by_rows(x, dim, index, source, partial(_reduce, reduce, include_self, "IndexError"))


def _define_in_place(emit: Callable[..., Value], mark: Callable[..., Value]) -> None:
    """Where the result takes more than one `index_put`, a mask says which elements eager stores to."""

    @define(f"Tensor.{emit.__name__}_", in_place=True)
    def in_place(x: Value, dim: Any, index: Value, *args: Any, **kwargs: Any) -> Value:
        result = emit(x, dim, index, *args, **kwargs)
        last = storage.root(result).made_by(ops.index_put)
        if last and storage.root(last.operands[0]) is storage.root(x):
            return result
        sources = [index, *values_in((args, kwargs))]
        storage.write(x, result, sources=sources, mask=mark(b.filled(x, False, x.shape, DType.bool), dim, index, True))
        return x


@define("index_fill")
def index_fill(x: Value, dim: Any, index: Value, value: Any) -> Value:
    only(index.rank <= 1 and not (is_tensor(value) and value.rank))
    axis, value = axis_of(dim, x.rank), as_filling(value, x.dtype, x.device)
    base = b.with_axis(x)
    chosen = b.filled(base, False, [base.size(axis)], DType.bool)
    chosen = b.put(chosen, ops.like(chosen, True), _index(index, False), wrap=True)
    return b.reshape(where(b.along(chosen, axis, base.rank), value, base), x.shape)


for _by_elements in (scatter, scatter_add, scatter_reduce):
    _define_in_place(_by_elements, scatter)
for _by_slices in (index_add, index_reduce):
    _define_in_place(_by_slices, lambda blank, dim, index, value: index_fill(blank, dim, _index(index), value))


@define("put")
def put(x: Value, index: Value, source: Value, accumulate: Any = False) -> Value:
    alike(x, source)
    require(same(b.numel(index), b.numel(source)), "put(): source and index differ in size", kind=IndexError)
    only(not (accumulate and x.dtype is DType.bool))
    places, combine = b.flat(_index(index, False)), "add" if accumulate else "set"
    return b.reshape(b.put(b.flat(x), b.flat(source), places, combine=combine, wrap=True), x.shape)


def _replace(x: Value, src: Value, part: Callable[[Value], Value]) -> Value:
    """A copy of `x` in which `src` stands for one of its views."""
    result = ops.clone(x)
    target = part(result)
    require(same_shape(target.shape, src.shape), "expected src to have a size equal to the slice of self")
    storage.write(target, cast(src, x.dtype))
    return result


@define("slice_scatter")
def slice_scatter(x: Value, src: Value, dim: Any = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    return _replace(x, src, lambda copy: views.sliced(copy, axis_of(dim, x.rank), start, end, step))


@define("select_scatter")
def select_scatter(x: Value, src: Value, dim: Any, index: Any) -> Value:
    return _replace(x, src, lambda copy: views.select(copy, dim, index))


@define("diagonal_scatter")
def diagonal_scatter(x: Value, src: Value, offset: Any = 0, dim1: Any = 0, dim2: Any = 1) -> Value:
    return _replace(x, src, lambda copy: views.diagonal(copy, offset, dim1, dim2))


@define("Tensor.fill_diagonal")
def fill_diagonal(x: Value, fill_value: Any, wrap: Any = False) -> Value:
    only(x.rank == 2)
    rows, columns = b.positions(x, 0), b.positions(x, 1)
    return where((rows % (x.size(1) + 1) if wrap else rows).eq(columns), checked(fill_value, x.dtype), x)


@define("nn.one_hot")
def one_hot(x: Value, num_classes: Any = -1) -> Value:
    require(x.dtype is DType.int64, "one_hot is only applicable to index tensor of type LongTensor.")
    classes = integer(num_classes)
    require((classes > 0) | (b.numel(x) > 0), "Can not infer total number of classes from empty tensor.")
    (classes,) = structure.branch(same(classes, -1), lambda: [ops.item(b.fold(x, "max")) + 1], lambda: [classes])
    require_all((x >= 0) & (x < classes), "Class values must be non-negative, and smaller than num_classes.")
    return cast(b.unsqueeze(x, x.rank).eq(ops.iota(classes, device=x.device)), DType.int64)


def _renormalise(weight: Value, index: Value, max_norm: Any, norm_type: Any) -> None:
    rows = b.lookup(ops.detach(weight), b.flat(index), wrap=True)
    size, limit = p_norm(rows, norm_type, (1,), True), real(max_norm)
    scaled = where(size > limit, rows * (limit / (size + 1e-7)), rows)
    storage.write(weight, b.put(ops.detach(weight), scaled, b.flat(index), wrap=True), tracked=False)


def _padding_row(padding_idx: Any, weight: Value) -> Any:
    row, count = integer(padding_idx), weight.size(0)
    require((row < count) & (row >= -count), "Padding_idx must be within num_embeddings", kind=AssertionError)
    return where(row < 0, row + count, row)


@define("F.embedding")
def embedding(
    x: Value,
    weight: Value,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    require(weight.rank == 2, "'weight' must be 2-D")
    only(not (sparse and MODE.get().takes_gradients))
    index = _index(x)
    if max_norm is not None:
        _renormalise(weight, index, max_norm, norm_type)
    rows = b.lookup(weight, index)
    if scale_grad_by_freq and MODE.get().takes_gradients:
        uses = b.put(b.filled(weight, 0, weight.shape[:1]), ops.like(weight, 1), index, combine="add")
        rows = ops.keep_history(rows, b.reshape(rows / b.unsqueeze(b.lookup(uses, index), index.rank), rows.shape))
    if padding_idx is None:
        return rows
    padding = _padding_row(padding_idx, weight)
    return where(b.unsqueeze(index.eq(padding), index.rank), ops.detach(rows), rows) if MODE.get().grad else rows


@define("F.embedding_bag")
def embedding_bag(
    x: Value,
    weight: Value,
    offsets: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: Any = None,
) -> Value:
    only(weight.rank == 2 and weight.dtype.is_float and mode in ("sum", "mean", "max"))
    only(not ((sparse or scale_grad_by_freq) and MODE.get().takes_gradients))
    only(x.rank == (2 if offsets is None else 1))
    index = b.flat(_index(x))
    if offsets is None:
        bags, bag = x.size(0), b.flat(b.expand(b.positions(x, 0), x.shape))
    else:
        only(offsets.rank == 1)
        starts, bags = _index(offsets), offsets.size(0) - bool(include_last_offset)
        require_all(views.sliced(starts, 0, None, 1).eq(0), "offsets[0] has to be 0")
        require_all(views.sliced(starts, 0, 1, None) >= views.sliced(starts, 0, None, -1), "offsets must not decrease")
        marks = b.put(
            b.filled(index, 0, [x.size(0) + 1]), ops.like(index, 1), starts, combine="add", error="RuntimeError"
        )
        bag = ops.scan(b.narrow(marks, 0, 0, x.size(0)), fn="sum", axis=0) - 1
        bag = where(bag < 0, bags, bag)
    if max_norm is not None:
        _renormalise(weight, index, max_norm, norm_type)
    rows = b.lookup(weight, index, error="RuntimeError")
    if per_sample_weights is not None:
        only(mode == "sum")
        require(
            same_shape(per_sample_weights.shape, x.shape), "per_sample_weights has the wrong shape", kind=ValueError
        )
        rows = rows * b.unsqueeze(b.flat(per_sample_weights), 1)
    # What is left out goes to one more bag, which is dropped.
    bag = bag if padding_idx is None else where(index.eq(_padding_row(padding_idx, weight)), bags, bag)
    empty = b.filled(weight, 0, [bags + 1, weight.size(1)])
    return b.narrow(_reduce("amax" if mode == "max" else mode, False, "RuntimeError", empty, rows, [bag]), 0, 0, bags)
