"""Walks the run-time value of a graph: a tensor, a number, None for what is undefined, or lists of those."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from anabranch.ir.types import ListType, TensorType, Type


def leaves(value: Any) -> Iterator[Any]:
    """Its tensors, or arrays, in order."""
    if type(value) is list:
        for item in value:
            if type(item) is list:
                yield from leaves(item)
            elif item is not None and not isinstance(item, (int, float)):
                yield item
    elif value is not None and not isinstance(value, (int, float)):
        yield value


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """The value with each tensor changed, in new lists."""
    if type(value) is list:
        return [mapped(change, item) for item in value]
    return value if value is None or isinstance(value, (int, float)) else change(value)


def all_leaves(value: Any) -> list[Any]:
    """`leaves`, with the numbers and Nones too. It may be the given list itself."""
    if type(value) is not list:
        return [value]
    return [leaf for item in value for leaf in all_leaves(item)] if list in map(type, value) else value


def map_all(change: Callable[[Any], Any], value: Any) -> Any:
    """`mapped`, with the numbers and Nones changed too."""
    if type(value) is not list:
        return change(value)
    return [map_all(change, item) if type(item) is list else change(item) for item in value]


def map_typed(change: Callable[[Any, TensorType], Any], value: Any, type_: Type) -> Any:
    """`mapped`, for a change that needs each tensor's type. Native code has a number for an undefined one of rank 0."""
    if value is not None and isinstance(type_, ListType):
        return [map_typed(change, item, type_.item) for item in value]
    if value is None or not isinstance(type_, TensorType):
        return value
    return None if isinstance(value, (int, float)) else change(value, type_)


def filled(value: Any, type_: Type, zeros: Callable[[TensorType], Any]) -> Any:
    """The value with an empty list, or what `zeros` gives, for each list or tensor that is undefined."""
    if isinstance(type_, ListType):
        return [filled(item, type_.item, zeros) for item in value or ()]
    return zeros(type_) if value is None and isinstance(type_, TensorType) else value
