"""Run-time lookups in long tables of constants, such as a vocabulary. A tensor holds the table."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.builtins import lists
from anabranch.capture.flow import abstract
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.values import MISSING, Text
from anabranch.ir import INT, Value, ops, structure
from anabranch.ir.interface.patterns import SPELT

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

MAX_COMPARED_KEYS = 48  # With more, a key is searched for.


def _table(numbers: Sequence[Any]) -> Value:
    return torchlib.constant(torch.from_numpy(np.array(numbers)))


def _entry(table: Value, position: Any) -> Value:
    return ops.item(ops.select(table, position, axis=0))


def _as_list(table: Value, start: Any, count: Any, item: Any) -> Value:
    def append(at: Value, made: Value) -> list[Value]:
        return [ops.list_append(made, _entry(table, start + at))]

    return structure.count_up(count, [ops.list_new(item=item)], append)[0]


def _are_many_numbers(items: Sequence[Any]) -> bool:
    kinds = set(map(abstract.number_type, items)) if len(items) > abstract.MAX_ALTERNATIVES else {None}
    return len(kinds) == 1 and None not in kinds


def column(items: Sequence[Any]) -> Value | None:
    """A graph list of these, if they are many known numbers."""
    return _as_list(_table(items), 0, len(items), abstract.number_type(items[0])) if _are_many_numbers(items) else None


def pick(m: Machine, items: Sequence[Any], position: Value) -> Any:
    """`items[position]` among many known numbers or strings. MISSING for other items."""
    if _are_many_numbers(items):
        return m.emit(lambda: _entry(_table(items), position))
    if len(items) <= abstract.MAX_ALTERNATIVES or any(type(item) is not str for item in items):
        return MISSING
    lengths, codes = list(map(len, items)), [*map(ord, "".join(items)), 0]
    count = m.emit(lambda: _entry(_table(lengths), position))
    start = _entry(_table([*itertools.accumulate(lengths[:-1], initial=0)]), position)
    return Text(_as_list(_table(codes), start, count, INT), label=SPELT)


def can_search(key: Any, keys: Sequence[Any]) -> bool:
    is_int = type(key) is Value and key.is_scalar and key.type.kind is int
    return is_int and len(keys) > MAX_COMPARED_KEYS and all(type(x) is int and abs(x) < 2**62 for x in keys)


def search(m: Machine, key: Value, keys: Sequence[int], value_of: Callable[[int], Any]) -> Any:
    """The value for a run-time key, which is MISSING on the paths where there is none."""
    ordered = tuple(sorted(keys))
    if ordered[-1] - ordered[0] == len(ordered) - 1:
        is_found = (key >= ordered[0]) & (key <= ordered[-1])
        position = ops.apply("where", is_found, key, ordered[0]) - ordered[0]
    else:
        position = ops.apply("minimum", calls.call(m, bisect.bisect_left, (ordered, key)), len(ordered) - 1)
        is_found = key.eq(lists.pick(m, ordered, position))
    values = list(map(value_of, ordered))
    return m.fork(is_found, lambda: lists.pick(m, values, position), lambda: MISSING)
