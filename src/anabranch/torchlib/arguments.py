"""Reading arguments as PyTorch's parser does, and demanding what its kernels demand."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from anabranch.ir import BOOL, CertainFailure, DType, Value, current, ops, structure
from anabranch.torchlib.context import MixedTypes, only

# An int, float or bool that may be known only at run time: a Python number or a scalar value.
Number = Any


def is_tensor(x: Any) -> bool:
    return isinstance(x, Value) and x.is_tensor


def is_number(x: Any) -> bool:
    return x.is_scalar if isinstance(x, Value) else isinstance(x, (int, float, np.integer, np.floating, np.bool_))


def values_in(tree: Any, leaf: type = Value) -> Iterator[Any]:
    """The instances of a class within a call's arguments or result: nested tuples, lists, dicts and slices."""
    if isinstance(tree, leaf):
        yield tree
    elif isinstance(tree, (tuple, list, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from values_in(item, leaf)
    elif isinstance(tree, slice):
        yield from values_in((tree.start, tree.stop, tree.step), leaf)


def map_leaves(change: Callable[[Any], Any], tree: Any, leaf: type = Value) -> Any:
    if isinstance(tree, leaf):
        return change(tree)
    if isinstance(tree, (tuple, list)):
        items = [map_leaves(change, item, leaf) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_make") else type(tree)(items)
    if isinstance(tree, dict):
        return {key: map_leaves(change, item, leaf) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves(change, (tree.start, tree.stop, tree.step), leaf))
    return tree


def require(condition: Any, *message: Any, kind: type[Exception] = RuntimeError) -> None:
    """Eager raises `kind` unless this holds. Each run-time condition is checked once."""
    condition = ops.known(condition)
    if not isinstance(condition, Value):
        if not condition:
            raise CertainFailure(kind, "".join("?" if isinstance(part, Value) else str(part) for part in message))
        return
    builder, key = current(), ("required", condition)
    if builder.recall(key) is None:
        structure.require(condition, kind, *message)
        builder.remember(key, Value(BOOL, builder.region.nodes[-1]))


def require_all(mask: Value, message: str, kind: type[Exception] = RuntimeError) -> None:
    require(
        ops.item(ops.reduce(mask, fn="all", axes=tuple(range(mask.rank))) if mask.rank else mask), message, kind=kind
    )


def same(a: Number, b: Number) -> Any:
    return True if a is b and ops.kind_of(a) is not float else ops.apply("eq", a, b)


def differ(a: Number, b: Number) -> Any:
    return ops.apply("ne", a, b)


def surely(condition: Any) -> bool:
    """Whether it is known now to hold."""
    return ops.known(condition) is True


def same_shape(a: Sequence[Number], b: Sequence[Number]) -> Any:
    holds: Any = len(a) == len(b)
    for first, second in zip(a, b, strict=False):
        holds = holds & same(first, second)
    return holds


def item(x: Value, kind: type[Exception] = RuntimeError) -> Number:
    if x.rank:
        require(same(ops.product(x.shape), 1), "only a tensor of one element can be converted to a number", kind=kind)
        x = ops.reshape(x)
    return ops.item(x)


def number(x: Any) -> Number:
    """A Scalar argument: a number, or a tensor of rank 0."""
    if isinstance(x, Value):
        only(x.is_scalar or (x.is_tensor and x.rank == 0))
        return ops.known(x) if x.is_scalar else ops.item(x)
    if type(x) in (int, float, bool):
        return x
    only(is_number(x))
    return x.item() if isinstance(x, np.generic) else int(x) if isinstance(x, int) else float(x)


def real(x: Any) -> Number:
    return ops.apply("float", number(x))


def integer(x: Any) -> Number:
    if type(x) is int:
        return x
    only(not is_tensor(x) or x.dtype.is_integer)
    x = item(x, TypeError) if is_tensor(x) else number(x)
    only(ops.kind_of(x) is not float)
    return ops.apply("int", x)


def fixed(x: Any) -> int:
    """An int that shapes the graph, such as an axis or a stride. One known only at run time is pinned."""
    return operator.index(integer(x))


def length_of(sequence: Value) -> Value:
    known = current().recall(("length", sequence))
    return ops.list_len(sequence) if known is None else known


def items(sequence: Any) -> list[Any]:
    """The items of a sequence whose length shapes the graph."""
    if isinstance(sequence, Value):
        only(sequence.is_list)
        return [ops.list_get(sequence, place) for place in range(operator.index(length_of(sequence)))]
    only(isinstance(sequence, (tuple, list, range)))
    return list(sequence)


def is_sequence(x: Any) -> bool:
    return x.is_list if isinstance(x, Value) else isinstance(x, (tuple, list, range))


def listed(x: Any) -> list[Any]:
    return items(x) if is_sequence(x) else [x]


def integers(x: Any) -> list[Number]:
    return [integer(each) for each in listed(x)]


def spread(given: Sequence[Any], keyword: Any = None) -> list[Number]:
    """Ints given one by one, as one sequence, or by keyword."""
    only(bool(given) != (keyword is not None))
    return integers(keyword if not given else given[0] if len(given) == 1 else given)


def per_axis(x: Any, count: int) -> tuple[int, ...]:
    """A stride or its like, given once or for each of `count` axes."""
    found = tuple(fixed(each) for each in listed(x))
    require(len(found) in (1, count), f"expected one int or {count} of them, but got {list(found)}")
    return found * count if len(found) == 1 else found


def axis_of(dim: Any, rank: int) -> int:
    """As in PyTorch, a tensor of rank 0 accepts the axes of one of rank 1."""
    dim, rank = fixed(dim), rank or 1
    if not -rank <= dim < rank:
        message = f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        raise CertainFailure(IndexError, message)
    return dim % rank


def axes_of(dims: Any, rank: int) -> tuple[int, ...]:
    axes = tuple(axis_of(dim, rank) for dim in listed(dims))
    require(len(set(axes)) == len(axes), f"a dim appears multiple times in the list of dims {list(axes)}")
    return axes if rank else ()


def floats(*tensors: Any) -> None:
    """The operands of a kernel that neither promotes nor takes integers. None stands for an absent one."""
    only(alike(*tensors).is_float)


def alike(*tensors: Any) -> DType:
    first = tensors[0]
    for x in tensors:
        if x is not None and x.dtype is not first.dtype:
            raise MixedTypes(RuntimeError, f"expected tensors of one dtype, but got {first.dtype} and {x.dtype}")
    return first.dtype
