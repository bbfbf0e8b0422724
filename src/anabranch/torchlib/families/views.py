"""Views: results that share their operand's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import (
    Number,
    axes_of,
    axis_of,
    differ,
    fixed,
    integer,
    integers,
    is_sequence,
    is_tensor,
    items,
    require,
    same,
    spread,
    surely,
)
from anabranch.torchlib.context import only
from anabranch.torchlib.convert import to_dtype
from anabranch.torchlib.registry import define


def view(names: str, copy: str = "", may_be_itself: bool = False) -> Callable[[Any], Any]:
    """Define a view, and with it the variant that copies. A few give the very operand if they change nothing."""

    def register(emit: Any) -> Any:
        if copy:
            define(copy)(emit)
        return define(names, view=True, is_new=not may_be_itself)(emit)

    return register


def _quotient(old: Sequence[Number], others: Sequence[Number]) -> Number:
    """The size that -1 stands for. Sizes on both sides cancel, so that it is usually known."""
    old, left = list(old), []
    for size in others:
        require(differ(size, 0), "cannot reshape a tensor of 0 elements with a size of -1, which can be any value")
        match = next((place for place, each in enumerate(old) if surely(same(each, size))), None)
        if match is None:
            left.append(size)
        else:
            del old[match]
    return ops.product(old) // ops.product(left)


def resolve(old: Sequence[Number], new: Sequence[Number]) -> list[Number]:
    """`new` with its -1 worked out from `old`. An int known only at run time may turn out to be that -1."""
    new = list(new)
    open_ = [place for place, size in enumerate(new) if surely(same(size, -1))]
    require(len(open_) <= 1, "only one dimension can be inferred")
    if open_:
        new[open_[0]] = _quotient(old, b.replaced(new, open_[0]))
        return new
    unsure = [place for place, size in enumerate(new) if isinstance(same(size, -1), Value)]
    if unsure:
        missing = sum(ops.apply("int", same(new[place], -1)) for place in unsure)
        rest = abs(ops.product(new))
        require(same(missing, 0) | (same(missing, 1) & differ(rest, 0)), "the size -1 cannot be inferred")
        for place in unsure:
            new[place] = b.where(same(new[place], -1), ops.product(old) // b.maximum(rest, 1), new[place])
    return new


@view("reshape")
def reshape(x: Value, *sizes: Any, shape: Any = None) -> Value:
    return ops.reshape(x, *resolve(x.shape, spread(sizes, shape)))


@view("Tensor.view")
def view_(x: Value, *sizes: Any, size: Any = None, dtype: Any = None) -> Value:
    if dtype is not None or (sizes and isinstance(sizes[0], torch.dtype)):
        only(to_dtype(dtype or sizes[0]) is x.dtype)
        return ops.detach(x)
    return ops.view(x, *resolve(x.shape, spread(sizes, size)))


define("torch.view_copy")(lambda x, size: reshape(x, size))
view("Tensor.view_as")(lambda x, other: ops.view(x, *other.shape))
view("Tensor.reshape_as")(lambda x, other: ops.reshape(x, *other.shape))
view("ravel")(lambda x: ops.reshape(ops.contiguous(x), b.numel(x)))
define("torch.alias_copy torch.detach_copy")(lambda x: x)


@view("flatten", may_be_itself=True)
def flatten(x: Value, start_dim: Any = 0, end_dim: Any = -1) -> Value:
    start, end = axis_of(start_dim, x.rank), axis_of(end_dim, x.rank)
    require(start <= end, "flatten() has invalid args: start_dim cannot come after end_dim")
    shape = x.shape
    return b.reshape(x, [*shape[:start], ops.product(shape[start : end + 1]), *shape[end + 1 :]])


@view("unflatten")
def unflatten(x: Value, dim: Any, sizes: Any) -> Value:
    axis, new = axis_of(dim, x.rank), integers(sizes)
    require(bool(new), "unflatten: sizes must be non-empty")
    new = resolve([x.size(axis)], new)
    require(same(ops.product(new), x.size(axis)), "unflatten: Provided sizes don't multiply up to the size of dim")
    return ops.view(x, *b.replaced(x.shape, axis, *new))


@view("permute", "torch.permute_copy")
def permute(x: Value, *order: Any, dims: Any = None) -> Value:
    order = tuple(spread(order, dims))
    require(len(order) == x.rank, f"permute: {len(order)} dims were given for a tensor of {x.rank} dimensions")
    return ops.permute(x, dims=axes_of(order, x.rank))


@view("transpose swapdims", "torch.transpose_copy")
def transpose(x: Value, dim0: Any, dim1: Any) -> Value:
    first, second = axis_of(dim0, x.rank), axis_of(dim1, x.rank)
    return b.swap(x, first, second) if x.rank else x


view("swapaxes")(lambda x, axis0, axis1: transpose(x, axis0, axis1))


@view("t", "torch.t_copy")
def t(x: Value) -> Value:
    require(x.rank <= 2, f"t() expects a tensor with <= 2 dimensions, but self is {x.rank}D")
    return transpose(x, 0, -1)


@view("movedim moveaxis")
def movedim(x: Value, source: Any, destination: Any) -> Value:
    sources, targets = axes_of(source, x.rank), axes_of(destination, x.rank)
    require(len(sources) == len(targets), "movedim: source and destination must have the same number of dims")
    moved, rest = dict(zip(targets, sources, strict=True)), (axis for axis in range(x.rank) if axis not in sources)
    return b.permute(x, [moved[axis] if axis in moved else next(rest) for axis in range(x.rank)])


@view("unsqueeze", "torch.unsqueeze_copy")
def unsqueeze(x: Value, dim: Any) -> Value:
    return b.unsqueeze(x, axis_of(dim, x.rank + 1))


@view("squeeze", "torch.squeeze_copy")
def squeeze(x: Value, *dims: Any, dim: Any = None) -> Value:
    axes = axes_of(spread(dims, dim), x.rank) if dims or dim is not None else range(x.rank)
    # The rank of the result depends on these sizes, so each that may be 1 splits the program.
    for axis in sorted((axis for axis in axes if same(x.size(axis), 1)), reverse=True):
        x = b.select(x, axis, 0)
    return x


@view("Tensor.expand broadcast_to", "torch.expand_copy")
def expand(x: Value, *sizes: Any, size: Any = None, implicit: bool = False) -> Value:
    shape = spread(sizes, size)
    require(len(shape) >= x.rank, "expand: the number of sizes must be greater or equal to the number of dimensions")
    for axis in range(-x.rank, 0):
        shape[axis] = b.where(same(shape[axis], -1), x.size(axis), shape[axis])
    while x.rank < len(shape) and not all(surely(differ(size, 1)) for size in shape[: len(shape) - x.rank]):
        x = b.unsqueeze(x, 0)  # A new axis of size 1 does not get a stride of 0.
    return ops.expand(x, *shape)


view("Tensor.expand_as")(lambda x, other: ops.expand(x, *other.shape))
view("torch.broadcast_tensors", may_be_itself=True)(lambda *tensors: tuple(b.broadcast(*tensors)))


def _at_least(widen: Callable[[Value], Value]) -> Callable[..., Any]:
    def emit(*tensors: Any) -> Any:
        if len(tensors) == 1 and is_tensor(tensors[0]):
            return widen(tensors[0])
        return tuple(widen(x) for x in (items(tensors[0]) if len(tensors) == 1 else tensors))

    return emit


def at_least_3d(x: Value) -> Value:
    return b.unsqueeze(b.with_rank(x, 2), 2) if x.rank < 3 else x


view("torch.atleast_1d", may_be_itself=True)(_at_least(b.with_axis))
view("torch.atleast_2d", may_be_itself=True)(_at_least(lambda x: b.with_rank(x, 2)))
view("torch.atleast_3d", may_be_itself=True)(_at_least(at_least_3d))


@view("torch.meshgrid")
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Value, ...]:
    vectors = items(tensors[0]) if len(tensors) == 1 and is_sequence(tensors[0]) else list(tensors)
    only(
        vectors and indexing in (None, "ij", "xy") and all(x.rank < 2 and x.dtype is vectors[0].dtype for x in vectors)
    )
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [b.numel(vectors[axis]) for axis in axes]
    return tuple(b.expand(b.along(b.with_axis(x), at, len(axes)), shape) for x, at in zip(vectors, axes, strict=True))


@view("select", "torch.select_copy")
def select(x: Value, dim: Any, index: Any) -> Value:
    require(x.rank > 0, "select() cannot be applied to a 0-dim tensor.", kind=IndexError)
    return b.select(x, axis_of(dim, x.rank), integer(index))


@view("narrow")
def narrow(x: Value, dim: Any, start: Any, length: Any) -> Value:
    require(x.rank > 0, "narrow() cannot be applied to a 0-dim tensor.")
    axis, start, length = axis_of(dim, x.rank), integer(start), integer(length)
    size = x.size(axis)
    require(length >= 0, "narrow(): length must be non-negative.")
    require((start >= -size) & (start <= size), "start out of range: ", start, kind=IndexError)
    start = b.where(start < 0, start + size, start)
    require(start + length <= size, "start + length exceeds dimension size (", size, ").")
    return b.narrow(x, axis, start, length)


@define("narrow_copy")
def narrow_copy(x: Value, dim: Any, start: Any, length: Any) -> Value:
    require(fixed(dim) < x.rank, "narrow_copy(): the tensor has no dimension ", dim)
    return narrow(x, dim, start, length)


def window(size: Number, start: Any, stop: Any, step: Any = None) -> tuple[Number, Number, Number]:
    """A Python slice as (start, count, step). Each bound is clamped on one side only until the count is known, so
    that `x[2:]`, `x[1:-1]` and `x[:-2]` get the same expression for it."""
    step = 1 if step is None else integer(step)
    require(step > 0, "step must be greater than zero", kind=ValueError)

    def by_sign(bound: Number, negative: Callable[[], Number], other: Callable[[], Number]) -> Number:
        below = bound < 0
        return b.where(below, negative(), other()) if isinstance(below, Value) else negative() if below else other()

    first, last = (None if bound is None else integer(bound) for bound in (start, stop))
    low = 0 if first is None else b.maximum(by_sign(first, lambda: first + size, lambda: first), 0)
    high = size if last is None else b.minimum(by_sign(last, lambda: last + size, lambda: last), size)
    low = b.minimum(low, 2**62) if isinstance(low, int) else low
    high = size if isinstance(last, int) and last >= 2**62 else high
    count = b.maximum(high - low, 0)
    return b.minimum(low, size), count if surely(same(step, 1)) else (count + step - 1) // step, step


def sliced(x: Value, axis: int, start: Any, stop: Any, step: Any = None) -> Value:
    return b.narrow(x, axis, *window(x.size(axis), start, stop, step))


@view("aten.slice", "torch.slice_copy")
def slice_(x: Value, dim: Any = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    only(x.rank)
    require(integer(step) > 0, "slice step must be positive")
    return sliced(x, axis_of(dim, x.rank), start, end, step)


@view("unbind", "torch.unbind_copy")
def unbind(x: Value, dim: Any = 0) -> Any:
    require(x.rank > 0, "Dimension specified as 0 but tensor has no dimensions", kind=IndexError)
    axis = axis_of(dim, x.rank)
    return b.build_list(x.size(axis), lambda place: b.select(x, axis, place))


def _pieces(x: Value, axis: int, count: Number, length: Number) -> Any:
    size = x.size(axis)
    if surely(same(count * length, size)):
        return b.build_list(count, lambda place: b.narrow(x, axis, place * length, length))
    return b.build_list(count, lambda place: sliced(x, axis, place * length, (place + 1) * length))


@view("split_with_sizes unsafe_split_with_sizes", "torch.split_with_sizes_copy")
def split_with_sizes(x: Value, split_sizes: Any, dim: Any = 0) -> Any:
    require(x.rank > 0, "split expects at least a 1-dimensional tensor")
    axis, message = axis_of(dim, x.rank), "split_with_sizes expects split_sizes to sum exactly to the size of the dim"
    if isinstance(split_sizes, Value):
        lengths = ops.list_tensor(split_sizes, dtype=DType.int64, device="cpu")
        require(same(ops.item(b.fold(lengths, "sum")), x.size(axis)), message)
        starts = ops.scan(lengths, fn="sum", axis=0) - lengths
        return b.build_list(
            lengths.size(0), lambda i: b.narrow(x, axis, *(ops.item(b.select(v, 0, i)) for v in (starts, lengths)))
        )
    parts, start = [], 0
    require(same(sum(given := integers(split_sizes)), x.size(axis)), message)
    for length in given:
        parts.append(b.narrow(x, axis, start, length))
        start = start + length
    return tuple(parts)


@view("Tensor.split unsafe_split", "torch.split_copy")
def split(x: Value, split_size: Any, dim: Any = 0) -> Any:
    if is_sequence(split_size):
        return split_with_sizes(x, split_size, dim)
    require(x.rank > 0, "split expects at least a 1-dimensional tensor")
    axis, length = axis_of(dim, x.rank), integer(split_size)
    size = x.size(axis)
    require((length > 0) | (same(length, 0) & same(size, 0)), "split expects a positive split_size, but got ", length)
    length = b.maximum(length, 1)
    return _pieces(x, axis, b.maximum((size + length - 1) // length, 1), length)


view("torch.split")(lambda tensor, split_size_or_sections, dim=0: split(tensor, split_size_or_sections, dim))


@view("chunk unsafe_chunk")
def chunk(x: Value, chunks: Any, dim: Any = 0) -> Any:
    require(x.rank > 0, "chunk expects at least a 1-dimensional tensor")
    axis, chunks = axis_of(dim, x.rank), integer(chunks)
    require(chunks > 0, "chunk expects `chunks` to be greater than 0, got: ", chunks)
    size = x.size(axis)
    length = (size + chunks - 1) // chunks
    if surely(same(length * chunks, size)):
        return _pieces(x, axis, chunks, length)
    count = b.where(same(size, 0), chunks, (size + length - 1) // b.maximum(length, 1))
    return _pieces(x, axis, count, length)


@view("tensor_split")
def tensor_split(x: Value, indices_or_sections: Any = None, dim: Any = 0, **named: Any) -> Any:
    (by,) = [*named.values(), *([] if indices_or_sections is None else [indices_or_sections])]
    require(x.rank > 0, "tensor_split expected at least a 1-dimensional tensor")
    axis = axis_of(dim, x.rank)
    if is_tensor(by) and by.rank:
        only(by.rank == 1 and by.dtype is DType.int64)
        edges = b.concat([b.filled(by, 0, [1]), by, b.filled(by, x.size(axis), [1])], 0)
        return b.build_list(by.size(0) + 1, lambda i: sliced(x, axis, b.select(edges, 0, i), b.select(edges, 0, i + 1)))
    if is_sequence(by):
        bounds = [None, *integers(by), None]
        return tuple(sliced(x, axis, *pair) for pair in zip(bounds, bounds[1:], strict=False))
    count = integer(by)
    require(count > 0, "number of sections must be larger than 0, got ", count)
    length, extra = x.size(axis) // count, x.size(axis) % count
    return b.build_list(
        count, lambda i: b.narrow(x, axis, i * length + b.minimum(i, extra), length + ops.apply("int", i < extra))
    )


def _even_split(rank: int, axis: int) -> Callable[..., Any]:
    def emit(x: Value, indices_or_sections: Any) -> Any:
        require(x.rank >= rank, f"this split requires a tensor with at least {rank} dimensions")
        along = min(axis, x.rank - 1)
        if not is_sequence(indices_or_sections):
            count = integer(indices_or_sections)
            require((count > 0) & same(x.size(along) % b.maximum(count, 1), 0), "the sections must divide the size")
        return tensor_split(x, indices_or_sections, along)

    return emit


view("hsplit")(_even_split(1, 1))
view("vsplit")(_even_split(2, 0))
view("dsplit")(_even_split(3, 2))


def places_of(x: Value) -> Value:
    """The row-major position of each element."""
    return b.reshape(ops.iota(b.numel(x), device=x.device), x.shape)


def diagonal_of(x: Value, offset: Any, dim1: Any, dim2: Any) -> Value:
    """The elements of `diagonal`, as a copy."""
    first, second, offset = axis_of(dim1, x.rank), axis_of(dim2, x.rank), integer(offset)
    require(first != second, "diagonal dimensions cannot be identical")
    row, column = b.maximum(-offset, 0), b.maximum(offset, 0)
    steps = ops.iota(b.maximum(b.minimum(x.size(first) - row, x.size(second) - column), 0), device=x.device)
    x = b.permute(x, [first, second, *(axis for axis in range(x.rank) if axis not in (first, second))])
    return b.move(b.lookup(x, steps + row, steps + column), 0, x.rank - 2)


@view("diagonal", "torch.diagonal_copy")
def diagonal(x: Value, offset: Any = 0, dim1: Any = 0, dim2: Any = 1) -> Value:
    return ops.gather_view(x, diagonal_of(places_of(x), offset, dim1, dim2))


view("linalg.diagonal")(lambda A, *, offset=0, dim1=-2, dim2=-1: diagonal(A, offset, dim1, dim2))


@view("Tensor.unfold", "torch.unfold_copy")
def unfold(x: Value, dimension: Any, size: Any, step: Any) -> Value:
    axis, size, step = axis_of(dimension, x.rank), integer(size), integer(step)
    length = b.with_axis(x).size(axis)
    require((size >= 0) & (size <= length), "the size ", size, " of the window does not fit the dimension")
    require(step > 0, "step is ", step, " but must be > 0")
    within = ops.iota(size, device=x.device)
    if not x.rank:
        return ops.gather_view(x, within)
    places = within * ops.product(x.shape[axis + 1 :])
    for other in range(x.rank):
        count, apart = ((length - size) // step + 1, step) if other == axis else (x.size(other), 1)
        stride = apart * ops.product(x.shape[other + 1 :])
        places = places + b.along(ops.iota(count, device=x.device) * stride, other, x.rank + 1)
    return ops.gather_view(x, places)
