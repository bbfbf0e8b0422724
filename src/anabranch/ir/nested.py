"""Walks the run-time value of a graph: a tensor, a number, None for what is undefined, or lists of those."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def leaves(value: Any) -> Iterator[Any]:
    """Its tensors, or arrays, in order."""
    if type(value) is list:
        for item in value:
            yield from leaves(item)
    elif value is not None and not isinstance(value, (int, float)):
        yield value


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """The value with each tensor changed, in new lists."""
    if type(value) is list:
        return [mapped(change, item) for item in value]
    return value if value is None or isinstance(value, (int, float)) else change(value)
