"""The built-in functions over iterables, and `itertools`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import methods, replaces
from anabranch.capture.interpreter.values import DictView

NOTHING = object()


def first_items(iterator: Any, count: int) -> list[Any]:
    items = []
    for item in iterator:
        items.append(item)
        if len(items) == count:
            break
    return items


def collect(iterator: Any) -> list[Any]:
    items = []
    for item in iterator:
        items.append(item)
    return items


def stored(items: Any) -> Any:
    """The items as the built-in methods see them, whatever a subclass overrides."""
    if intrinsics.has_class(items, (list, tuple, deque)) or not isinstance(items, (list, tuple, deque)):
        return items
    return tuple(tuple.__iter__(items)) if isinstance(items, tuple) else list(list.__iter__(items))  # type: ignore[arg-type]


def equal(a: Any, b: Any) -> bool:
    """How containers compare their items."""
    if intrinsics.has_class(a, (int, str, tuple)):  # These equal themselves, and `is` would cost a branch.
        return bool(a == b)
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and intrinsics.may_be_same(a, b):
        cause = "whether two tensors of a container are one is known only at run time"
        intrinsics.require(a.numel() == 1, cause)
        intrinsics.require(bool(a == a) or bool((b == b).all()), cause)
    if isinstance(a, float) and isinstance(b, float) and not intrinsics.certainly_same(a, b):
        intrinsics.require((a == a) | (b == b), intrinsics.TWO_NANS)
    if isinstance(a, (torch.Tensor, np.generic, float, list, dict)):
        return intrinsics.certainly_same(a, b) or bool(a == b)
    return a is b or bool(a == b)


@replaces(tuple.__contains__, list.__contains__, DictView.__contains__, range.__contains__)
def contains(items: Any, wanted: Any) -> bool:
    for item in stored(items):
        if equal(item, wanted):
            return True
    return False


def by_position(sequence: Any) -> Any:
    """The items that `reversed` finds, which does not use `__iter__`."""
    return stored(sequence) if isinstance(sequence, (list, deque)) else [sequence[at] for at in range(len(sequence))]


def by_index(sequence: Any) -> Iterator[Any]:
    position = 0
    while True:
        try:
            item = sequence[position]
        except IndexError:
            return
        yield item
        position += 1


@replaces(iter)
def _until(function: Any, sentinel: Any) -> Iterator[Any]:
    while not equal(item := function(), sentinel):
        yield item


def zip_iterators(iterators: tuple[Any, ...], strict: bool) -> Iterator[Any]:
    while iterators:
        row: tuple[Any, ...] = ()
        for iterator in iterators:
            item = next(iterator, NOTHING)
            if item is NOTHING:
                if strict and (row or any(next(other, NOTHING) is not NOTHING for other in iterators[1:])):
                    raise ValueError("zip() arguments have different lengths")
                return
            row += (item,)
        yield row


def count_items(iterator: Any, count: int) -> Iterator[Any]:
    for item in iterator:
        yield count, item
        count += 1


@replaces(map)
def _map(function: Any, *iterables: Any, **options: Any) -> Iterator[Any]:
    if options and sys.version_info < (3, 14):
        raise TypeError("map() takes no keyword arguments")
    return (function(*row) for row in zip(*iterables, **options))  # noqa: B905


@replaces(itertools.starmap)
def _starmap(function: Any, rows: Any) -> Iterator[Any]:
    return (function(*row) for row in rows)


@replaces(filter)
def _filter(function: Any, items: Any) -> Iterator[Any]:
    return (item for item in items if (item if function is None else function(item)))


def _plain_sum(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def _compensated_sum(items: Any, /, start: Any = 0) -> Any:
    """Neumaier's summation for as long as Python uses it: from the first float, up to an item that is no number."""
    if type(start) not in (int, float):
        return _plain_sum(items, start)
    items, total, lost = iter(items), start, 0.0
    for item in items:
        if not isinstance(item, int) and type(item) is not float:
            return _plain_sum(items, _corrected(total, lost) + item)
        rounded = total + item
        if type(total) is float and type(item) in _COMPENSATED_ITEMS:
            lost += (total - rounded) + item if abs(total) >= abs(float(item)) else (item - rounded) + total
        total = rounded
    return _corrected(total, lost)


def _corrected(total: Any, lost: float) -> Any:
    return total + lost if type(total) is float and lost != 0 and math.isfinite(lost) else total


_COMPENSATED_ITEMS = (float, int, bool) if sys.version_info >= (3, 14) else (float,)
replaces(sum)(_compensated_sum if sys.version_info >= (3, 12) else _plain_sum)


@replaces(math.prod)
def _prod(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@replaces(any)
def _any(items: Any) -> bool:
    for item in items:
        if item:
            return True
    return False


@replaces(all)
def _all(items: Any) -> bool:
    for item in items:
        if not item:
            return False
    return True


def _extreme(name: str, beats: Any, values: tuple[Any, ...], key: Any, default: Any) -> Any:
    if len(values) != 1 and (not values or default is not NOTHING):
        raise TypeError(f"{name}() takes one iterable, or several values and no default")
    items = iter(values[0] if len(values) == 1 else values)
    best = next(items, NOTHING)
    if best is NOTHING:
        if default is NOTHING:
            raise ValueError(f"{name}() arg is an empty sequence")
        return default
    record = best if key is None else key(best)
    for item in items:
        score = item if key is None else key(item)
        if beats(score, record):
            best, record = item, score
    return best


@replaces(min)
def _min(*values: Any, key: Any = None, default: Any = NOTHING) -> Any:
    return _extreme("min", operator.lt, values, key, default)


@replaces(max)
def _max(*values: Any, key: Any = None, default: Any = NOTHING) -> Any:
    return _extreme("max", operator.gt, values, key, default)


@replaces(sorted)
def _sorted(values: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    """A stable insertion sort, by bisection."""
    items: list[Any] = []
    scores: list[Any] = []
    for item in list.__iter__(values) if type(values) is set and key is None else values:  # type: ignore[arg-type]
        score = item if key is None else key(item)
        if key is None and intrinsics.is_items_view(values) and intrinsics.has_class(item[0], (int, str)):
            score = item[:1]  # No other key equals it, so the value is never compared.
        if isinstance(score, float):
            intrinsics.require(score == score, "where sorting leaves a NaN is not known")
        low, high = 0, len(items)
        while low < high:
            middle = (low + high) // 2
            if scores[middle] < score if reverse else score < scores[middle]:
                high = middle
            else:
                low = middle + 1
        items.insert(low, item)
        scores.insert(low, score)
    return items


@replaces(functools.reduce)
def _reduce(function: Any, values: Any, /, initial: Any = NOTHING) -> Any:
    items, total = iter(values), initial
    if total is NOTHING:
        total = next(items, NOTHING)
        if total is NOTHING:
            raise TypeError("reduce() of empty iterable with no initial value")
    for item in items:
        total = function(total, item)
    return total


@replaces(itertools.chain)
def _chain(*iterables: Any) -> Iterator[Any]:
    return flattened(iterables)


def flattened(iterables: Any) -> Iterator[Any]:
    for items in iterables:
        yield from items


@replaces(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


@replaces(itertools.repeat)
def _repeat(item: Any, times: Any = None) -> Iterator[Any]:
    for _ in itertools.count() if times is None else range(times):
        yield item


@replaces(itertools.cycle)
def _cycle(values: Any) -> Iterator[Any]:
    return _cycle_lazily(iter(values))


def _cycle_lazily(values: Any) -> Iterator[Any]:
    items = []
    for item in values:
        items.append(item)
        yield item
    yield from _round_and_round(items)


def _round_and_round(items: list[Any]) -> Iterator[Any]:
    position = 0
    while items:
        yield items[position % len(items)]
        position += 1


@replaces(itertools.islice)
def _islice(values: Any, *bounds: Any) -> Iterator[Any]:
    window = slice(*bounds)
    start, step = 0 if window.start is None else window.start, 1 if window.step is None else window.step
    if start < 0 or step < 1 or (window.stop is not None and window.stop < 0):
        raise ValueError("the bounds of islice() must not be negative, and its step must be positive")
    return _window(iter(values), start, None if window.stop is None else max(start, window.stop), step)


def _window(items: Any, start: int, stop: int | None, step: int) -> Iterator[Any]:
    position = 0
    while stop is None or position < stop:
        item = next(items, NOTHING)
        if item is NOTHING:
            return
        if position >= start and (position - start) % step == 0:
            yield item
        position += 1


@replaces(itertools.accumulate)
def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    return _totals(iter(iterable), operator.add if func is None else func, initial)


def _totals(items: Any, func: Any, initial: Any) -> Iterator[Any]:
    total = next(items, NOTHING) if initial is None else initial
    if total is not NOTHING:
        yield total
        for item in items:
            total = func(total, item)
            yield total


@replaces(itertools.tee)
def _tee(values: Any, n: int = 2, /) -> tuple[Iterator[Any], ...]:
    if n < 0:
        raise ValueError("n must be >= 0")
    items = iter(values)
    seen: list[Any] = []
    return tuple([_replay(items, seen) for _ in range(n)])


def _replay(items: Any, seen: list[Any]) -> Iterator[Any]:
    position = 0
    while True:
        if position == len(seen):
            if (item := next(items, NOTHING)) is NOTHING:
                return
            seen.append(item)
        yield seen[position]
        position += 1


def _pairwise(items: Any) -> Iterator[Any]:
    previous = next(items, NOTHING)
    if previous is not NOTHING:
        for item in items:
            yield previous, item
            previous = item


@replaces(*methods("batched", itertools))
def _batched(iterable: Any, n: int, *, strict: bool = False) -> Iterator[Any]:
    if n < 1:
        raise ValueError("n must be at least one")
    return _batches(iter(iterable), n, strict)


def _batches(items: Any, n: int, strict: bool) -> Iterator[Any]:
    while batch := list(itertools.islice(items, n)):
        if strict and len(batch) < n:
            raise ValueError("batched(): incomplete batch")
        yield tuple(batch)


def _takewhile(test: Any, items: Any) -> Iterator[Any]:
    for item in items:
        if not test(item):
            return
        yield item


class _Groups:
    def __init__(self, iterable: Any, key: Any = None) -> None:
        self.items, self.key = iter(iterable), key
        self.waiting: Any = None  # The key and the item that were read last, until the item is given.
        self.wanted: Any = NOTHING
        self.count = 0  # Of the groups so far. The iterator of an earlier one has ended.

    def __iter__(self) -> _Groups:
        return self

    def __next__(self) -> tuple[Any, Iterator[Any]]:
        self.count += 1
        while self._peek():
            if self.wanted is NOTHING or not equal(self.wanted, self.waiting[0]):
                self.wanted = self.waiting[0]
                return self.wanted, self._group(self.count)
            self.waiting = None
        raise StopIteration

    def _peek(self) -> bool:
        if self.waiting is None and (item := next(self.items, NOTHING)) is not NOTHING:
            self.waiting = item if self.key is None else self.key(item), item
        return self.waiting is not None

    def _group(self, count: int) -> Iterator[Any]:
        while self.count == count and self._peek() and equal(self.wanted, self.waiting[0]):
            item, self.waiting = self.waiting[1], None
            yield item


replaces(itertools.groupby)(lambda iterable, key=None: _Groups(iterable, key))


@replaces(itertools.zip_longest)
def _zip_longest(*iterables: Any, fillvalue: Any = None) -> Any:
    return _zip_longest_lazily(tuple([iter(items) for items in iterables]), fillvalue)


def _zip_longest_lazily(iterators: tuple[Any, ...], fill: Any) -> Iterator[Any]:
    while True:
        row: tuple[Any, ...] = ()
        ended = 0
        for iterator in iterators:
            item = next(iterator, NOTHING)
            ended += item is NOTHING
            row += (fill if item is NOTHING else item,)
        if ended == len(iterators):
            return
        yield row


@replaces(itertools.product)
def _product(*iterables: Any, repeat: int = 1) -> Any:
    rows: list[tuple[Any, ...]] = [()]
    for items in [list(values) for values in iterables] * repeat:
        rows = [(*row, item) for row in rows for item in items]
    return iter(rows)


def _selections(values: Any, length: Any, gap: Any) -> Any:
    """Tuples of items, in the order of their positions. Those rise by at least `gap` or, with None, only differ."""
    items = list(values)
    if length is not None and length < 0:
        raise ValueError("r must be non-negative")
    columns = (None,) * (len(items) if length is None else length)
    found, places, place = [], [], 0  # type: ignore[var-annotated]
    while True:
        is_whole = len(places) == len(columns)
        if is_whole:
            found.append(tuple([items[places[column]] for column, _ in enumerate(columns)]))
        if is_whole or place >= len(items):
            if not places:
                return iter(found)
            place = places.pop() + 1
        elif gap is None and place in places:
            place += 1
        else:
            places.append(place)
            place = 0 if gap is None else place + gap


replaces(itertools.combinations)(lambda iterable, r: _selections(iterable, r, 1))
replaces(itertools.combinations_with_replacement)(lambda iterable, r: _selections(iterable, r, 0))
replaces(itertools.permutations)(lambda iterable, r=None: _selections(iterable, r, None))


@replaces(itertools.compress)
def _compress(data: Any, selectors: Any) -> Iterator[Any]:
    return (item for item, is_kept in zip(data, selectors, strict=False) if is_kept)


@replaces(itertools.filterfalse)
def _filterfalse(test: Any, items: Any) -> Iterator[Any]:
    return (item for item in items if not (item if test is None else test(item)))


def _dropwhile(test: Any, items: Any) -> Iterator[Any]:
    dropping = True
    for item in items:
        dropping = dropping and bool(test(item))
        if not dropping:
            yield item


# These call `iter` when they are made, and not with the first item.
replaces(itertools.pairwise)(lambda values: _pairwise(iter(values)))
replaces(itertools.takewhile)(lambda test, values: _takewhile(test, iter(values)))
replaces(itertools.dropwhile)(lambda test, values: _dropwhile(test, iter(values)))


def transposed(rows: Any, strict: bool = False) -> Any:
    """`zip(*rows)`, for a list of run-time length."""
    if not rows:
        return iter(())
    first = rows[0]
    if first is None:  # A slot of a buffer that has yet to be filled.
        raise TypeError("'NoneType' object is not iterable")
    if not isinstance(first, (tuple, list, torch.Tensor)):
        intrinsics.refuse("`zip(*rows)` on a list of run-time length needs rows that are tuples, lists or tensors")
    width = len(first)
    for row in rows:
        if len(row) != width:
            if strict:
                raise ValueError("zip() arguments have different lengths")
            width = min(width, len(row))
    places = [place for place, _ in enumerate(first) if place < width]
    return iter([tuple([row[place] for row in rows]) for place in places])
