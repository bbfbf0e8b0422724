"""CPython's hashes and its layout of sets, from which the order of a set's members follows. No step needs 64 bits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from anabranch.capture.builtins.registry import replaces
from anabranch.capture.intrinsics import address, refuse, require
from anabranch.capture.prelude.iterables import equal
from anabranch.capture.prelude.tables import quick_hash

_MODULUS, _HALF = 2**61 - 1, 2**32 - 1
_FREE, _DELETED = -1, -2
_SMALLEST, _NEIGHBOURS = 8, 9  # The slots of a new set, and how many after the first are tried before a jump.


def _signed(half: int) -> int:
    return ((half & _HALF) ^ 2**31) - 2**31


def _halves(factor: int) -> tuple[int, int]:
    return _signed((factor - _signed(factor)) >> 32), _signed(factor)


_FIRST, _SECOND, _SEED = _halves(11400714785074694791), _halves(14029467366897019727), 2870177450012600261


def _times(high: int, low: int, factor: tuple[int, int]) -> tuple[int, int]:
    product = low * factor[1]
    return ((product >> 32) + (low * factor[0] & _HALF) + (high * factor[1] & _HALF)) & _HALF, product & _HALF


def _plus(high: int, low: int, other_high: int, other_low: int) -> tuple[int, int]:
    total = low + other_low
    return (high + other_high + (total >> 32)) & _HALF, total & _HALF


def _of_tuple(parts: Any, is_exact: bool) -> int:
    high, low = _SEED >> 32, _SEED & _HALF
    for part in parts:
        lane = _hash(part, is_exact)
        high, low = _plus(high, low, *_times(lane >> 32 & _HALF, lane & _HALF, _SECOND))
        high, low = _times((high & 1) << 31 | low >> 1, (low & 1) << 31 | high >> 1, _FIRST)
    end = len(parts) ^ _SEED ^ 3527539
    high, low = _plus(high, low, end >> 32, end & _HALF)
    hashed = _signed(high) * 2**32 + low
    return hashed + (hashed == -1) * 1546275797


def _of_float(size: float) -> int:
    require(size == size, "NaN is hashed at run time")
    if math.isinf(size):
        return 314159
    power = 0
    while size % 1 or size >= 2.0**53:
        size, power = (size * 2, power - 1) if size % 1 else (size / 2, power + 1)
    kept = 61 - power % 61
    return (int(size) & (1 << kept) - 1) << 61 - kept | int(size) >> kept


def _hash(key: Any, is_exact: bool) -> int:
    """`hash(key)`. Unless `is_exact`, a string has another hash, which a run can work out."""
    if isinstance(key, (int, float)):
        hashed = (abs(key) % _MODULUS if isinstance(key, int) else _of_float(abs(key))) * (1 - 2 * (key < 0))
        return hashed - (hashed == -1)
    if key is None:
        return hash(None)
    if type(key).__hash__ is None:
        raise TypeError(f"unhashable type: '{type(key).__name__}'")
    if isinstance(key, tuple) and type(key).__hash__ is tuple.__hash__:
        return _of_tuple(key, is_exact)
    if isinstance(key, str) and not is_exact:
        return quick_hash(key)
    if type(key).__hash__ is object.__hash__:
        return address(key) >> 4
    if isinstance(key, torch.Tensor):
        refuse("a tensor is hashed among values that are known only at run time")
    found = key.__hash__()
    return found - (found == -1)


replaces(hash)(lambda key: _hash(key, True))


def _has_exact_hash(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(_has_exact_hash(part) for part in key)
    return not isinstance(key, str)


class Slots:
    """Where in a set's table each member is. The members are the items of a list, which the methods are given."""

    def __init__(self) -> None:
        self.rows = [_FREE] * _SMALLEST  # For each slot, the position of its member.
        self.slots: list[int] = []  # For each member.
        self.hashes: list[int] = []
        self.fill = 0  # How many slots are not free.
        self.finger = 0  # Where `pop` goes on.
        self.is_exact = True  # Whether CPython's table is the same.

    def _probe(self, members: Any, value: Any, hashed: int) -> int:
        """The slot that has the value, or that would get it. Without `members`, the value is known to be new."""
        mask = len(self.rows) - 1
        start = slot = hashed & mask
        rest, vacant = hashed, -1
        while (row := self.rows[slot]) != _FREE:
            if members is not None:
                if row == _DELETED:
                    vacant = slot
                elif self.hashes[row] == hashed and equal(list.__getitem__(members, row), value):
                    return slot
            if (slot < start + _NEIGHBOURS) & (start + _NEIGHBOURS <= mask):
                slot += 1
            else:
                rest = rest >> 5 & 2**59 - 1
                start = slot = start * 5 + 1 + rest & mask
        return slot if vacant < 0 else vacant

    def has(self, members: Any, value: Any) -> bool:
        return self.rows[self._probe(members, value, _hash(value, False))] >= 0

    def _place(self, members: Any, value: Any, hashed: int, slot: int) -> None:
        self.fill += self.rows[slot] == _FREE
        self.rows[slot] = len(self.slots)
        self.slots.append(slot)
        self.hashes.append(hashed)
        list.append(members, value)

    def add(self, members: Any, value: Any) -> None:
        hashed = _hash(value, False)
        slot = self._probe(members, value, hashed)
        if self.rows[slot] < 0:
            self._place(members, value, hashed, slot)
            self.is_exact &= _has_exact_hash(value)
            if self._is_full(0):
                self._grow()

    def discard(self, members: Any, value: Any) -> bool:
        slot = self._probe(members, value, _hash(value, False))
        is_there = self.rows[slot] >= 0
        if is_there:
            self._vacate(members, slot)
        return is_there

    def _vacate(self, members: Any, slot: int) -> None:
        row = self.rows[slot]
        self.rows[self.slots[-1]] = row
        self.rows[slot] = _DELETED
        for items in (members, self.slots, self.hashes):
            list.__setitem__(items, row, list.__getitem__(items, -1))
            list.pop(items)

    def pop(self, members: Any) -> Any:
        self._require_order()
        slot = self.finger & len(self.rows) - 1
        while self.rows[slot] < 0:
            slot = (slot + 1) % len(self.rows)
        value, self.finger = list.__getitem__(members, self.rows[slot]), slot + 1
        self._vacate(members, slot)
        return value

    def clear(self, members: Any) -> None:
        for items in (members, self.slots, self.hashes):
            list.clear(items)
        self._empty(0)
        self.fill, self.is_exact = 0, True

    def _is_full(self, more: int) -> bool:
        return (self.fill + more) * 5 >= (len(self.rows) - 1) * 3

    def _empty(self, more_than: int) -> None:
        self.rows.clear()
        self.rows.extend([_FREE] * _SMALLEST)
        while len(self.rows) <= more_than:
            self.rows.extend(self.rows)

    def _grow(self) -> None:
        self._resize(len(self.slots) * (4 - 2 * (len(self.slots) > 50_000)))

    def _resize(self, more_than: int) -> None:
        order = self.rows[:]
        self._empty(more_than)
        for row in order:
            if row >= 0:
                slot = self.slots[row] = self._probe(None, None, self.hashes[row])
                self.rows[slot] = row
        self.fill = len(self.slots)

    def reserve(self, count: int) -> None:
        if self._is_full(count):
            self._resize((len(self.slots) + count) * 2)

    def tidy(self) -> None:
        if self.fill - len(self.slots) > (len(self.rows) - 1) // 4:
            self._grow()

    def fits(self, other: Slots) -> bool:
        """Whether the other's members would be copied slot for slot."""
        return (self.fill == 0) & (len(self.rows) == len(other.rows)) & (other.fill == len(other.slots))

    def copy(self, members: Any, other: Slots, others: Any) -> None:
        for mine, theirs in ((self.rows, other.rows), (self.slots, other.slots), (self.hashes, other.hashes)):
            mine.clear()
            mine.extend(theirs)
        list.clear(members)
        list.extend(members, list.__iter__(others))
        self.fill, self.is_exact = other.fill, other.is_exact

    def in_order(self, members: Any) -> list[Any]:
        return [list.__getitem__(members, row) for row in self.rows if row >= 0]

    def _require_order(self) -> None:
        require(self.is_exact | (len(self.slots) < 2), "the order of this set of run-time values is not known")

    def iterate(self, members: Any) -> Iterator[Any]:
        return self._walk(members, len(self.slots))

    def _walk(self, members: Any, count: int) -> Iterator[Any]:
        slot = 0
        while True:
            if len(self.slots) != count:
                raise RuntimeError("Set changed size during iteration")
            while slot < len(self.rows) and self.rows[slot] < 0:
                slot += 1
            if slot >= len(self.rows):
                return
            self._require_order()
            slot += 1
            yield list.__getitem__(members, self.rows[slot - 1])
