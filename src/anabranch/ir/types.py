"""The types of values: tensors, Python numbers, and lists of one type.

The type of a value is *exact*: each size is an int or an expression. A *loose* type may also have None for a
size, meaning "any". List items and function results have loose types.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.sizes import Dim


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: tuple[Any, ...]  # Of Dim; in a loose type also None.
    device: str = "cpu"

    @property
    def rank(self) -> int:
        return len(self.shape)

    def with_shape(self, shape: Iterable[Dim | None]) -> TensorType:
        return TensorType(self.dtype, tuple(shape), self.device)

    def with_dtype(self, dtype: DType) -> TensorType:
        return TensorType(dtype, self.shape, self.device)


@dataclass(frozen=True, slots=True)
class ScalarType:
    """A Python `int` (64 bits in native code), `float` or `bool`. An int carries what is known of its value."""

    kind: type
    value: Dim | None = None


@dataclass(frozen=True, slots=True)
class ListType:
    item: Type


Type: TypeAlias = TensorType | ScalarType | ListType
INT, FLOAT, BOOL = ScalarType(int), ScalarType(float), ScalarType(bool)


def dims(type_: Type) -> tuple[Any, ...]:
    """Every size or int value that the type describes."""
    if isinstance(type_, TensorType):
        return type_.shape
    if isinstance(type_, ListType):
        return dims(type_.item)
    return (type_.value,) if type_.kind is int else ()


def with_dims(type_: Type, new: Sequence[Dim | None]) -> Type:
    if isinstance(type_, TensorType):
        return type_.with_shape(new)
    if isinstance(type_, ListType):
        return ListType(with_dims(type_.item, new))
    return replace(type_, value=new[0]) if new else type_


def map_dims(type_: Type, change: Callable[[Dim], Dim | None]) -> Type:
    return with_dims(type_, [None if dim is None else change(dim) for dim in dims(type_)])


def erase(type_: Type) -> Type:
    """The type with nothing known of its sizes. Two values can meet at a join when these are equal."""
    return with_dims(type_, [None] * len(dims(type_)))


def loosen(type_: Type) -> Type:
    """The type with only its constant sizes, which hold in any function."""
    return map_dims(type_, lambda dim: dim if isinstance(dim, int) else None)


def instantiate(type_: Type) -> Type:
    """An exact type for one value of a loose type."""
    if isinstance(type_, ListType) or None not in dims(type_):
        return type_
    low = 0 if isinstance(type_, TensorType) else None
    return with_dims(type_, [sizes.symbol(low) if dim is None else dim for dim in dims(type_)])


def common(a: Type, b: Type) -> Type:
    """The loose type that holds both."""
    if a == b:
        return a
    if erase(a) != erase(b):
        raise TypeError(f"no type holds both {a} and {b}")
    return with_dims(a, [x if x == y else None for x, y in zip(dims(a), dims(b), strict=True)])


def fits(actual: Type, declared: Type) -> bool:
    """Whether `actual` has the structure of `declared`, and no constant size that contradicts it."""
    pairs = zip(dims(actual), dims(declared), strict=True)
    return erase(actual) == erase(declared) and all(a == b for a, b in pairs if type(a) is type(b) is int)


def floor(*values: Dim) -> int | None:
    """The lower bound that a symbol for any of these values gets. Few levels, so that loops settle quickly."""
    low = min(map(sizes.lower, values))
    return 1 if low >= 1 else 0 if low >= 0 else None


def join(first: Sequence[Type], second: Sequence[Type]) -> list[Type]:
    """Exact types for the results of a branch. Sizes that are equal on each side share a symbol."""
    shared: dict[tuple[Dim, Dim], Dim] = {}

    def meet(a: Dim, b: Dim, is_size: bool) -> Dim:
        if a != b and (a, b) not in shared:
            hints = {None if dim is None else sizes.hint(dim) for dim in (a, b)}
            hint = hints.pop() if is_size and len(hints) == 1 else None
            shared[a, b] = sizes.symbol((floor(a, b) or 0) if is_size else floor(a, b), hint)
        return a if a == b else shared[a, b]

    joined = []
    for a, b in zip(first, second, strict=True):
        loose = common(a, b)
        if a != b and not isinstance(a, ListType):
            pairs = zip(dims(a), dims(b), strict=True)
            loose = with_dims(a, [meet(x, y, isinstance(a, TensorType)) for x, y in pairs])
        joined.append(loose)
    return joined


def fits_both_formats(shape: Sequence[Any]) -> bool:
    """Whether images of this shape certainly lie the same in row-major and in channels-last memory."""
    return len(shape) in (4, 5) and (shape[1] == 1 or all(size == 1 for size in shape[2:]))
