"""The hash table behind a dict whose keys are known only at run time."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from anabranch.capture.intrinsics import address, code_points, default_of, require, sift
from anabranch.capture.prelude.iterables import NOTHING, equal

_PRIME = 2**31 - 1


def quick_hash(key: Any) -> int:
    """Equal for equal keys, and small enough that no step needs more than 64 bits."""
    if isinstance(key, (np.integer, np.floating, np.bool_)):
        key = key.item()
    if isinstance(key, int):
        return key % _PRIME
    if isinstance(key, float):
        require(key == key, "NaN is a key of a dict whose keys are known only at run time")
        return int(key % _PRIME) + int(key % 1 * 2**30) if math.isfinite(key) else 0
    if isinstance(key, (list, dict, set)):
        raise TypeError(f"unhashable type: '{type(key).__name__}'")
    if key is not None and not isinstance(key, (tuple, str)):
        return (address(key) if type(key).__hash__ is object.__hash__ else hash(key)) % _PRIME
    mixed = 7
    for part in code_points(key) if isinstance(key, str) else key or ():
        mixed = (mixed * 1_000_003 + quick_hash(part)) % _PRIME
    return mixed


class Table:
    """Entries in the order of insertion, chained by hash. A deleted entry keeps its row until the buckets are full."""

    def __init__(self) -> None:
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.present: list[bool] = []
        self.hashes: list[int] = []
        self.links: list[int] = []  # The next row of the same bucket, or -1.
        self.buckets = [-1]
        self.count = 0

    def find(self, key: Any) -> int:
        hashed = quick_hash(key)
        if not self.keys:
            return -1
        row = self.buckets[hashed % len(self.buckets)]
        while row >= 0 and not (self.hashes[row] == hashed and equal(self.keys[row], key)):
            row = self.links[row]
        return row

    def contains(self, key: Any) -> bool:
        return self.find(key) >= 0

    def get(self, key: Any, default: Any = None) -> Any:
        row = self.find(key)
        return self.values[row] if row >= 0 else default

    def item(self, owner: Any, key: Any) -> Any:
        if (row := self.find(key)) < 0:
            if not hasattr(type(owner), "__missing__"):
                raise KeyError(key)
            if type(owner) is not collections.defaultdict or owner.default_factory is None:
                return owner.__missing__(key)
            self.set(key, default_of(owner))
            row = self.find(key)
        return self.values[row]  # Read once the paths have met, so that a list can still be changed.

    def set(self, key: Any, value: Any) -> None:
        if (row := self.find(key)) >= 0:
            self.values[row] = value
            return
        self.keys.append(key)
        self.values.append(value)
        self.present.append(True)
        self.hashes.append(quick_hash(key))
        self.links.append(-1)
        self.count += 1
        first = len(self.links) - 1
        if len(self.links) > len(self.buckets):
            if self.count < len(self.links):
                sift(self.present, self.keys, self.values, self.hashes, self.links)
            self.buckets.clear()
            self.buckets.extend([-1] * (4 * len(self.links) + 1))
            first = 0
        for row in range(first, len(self.links)):
            if self.present[row]:
                bucket = self.hashes[row] % len(self.buckets)
                self.links[row], self.buckets[bucket] = self.buckets[bucket], row

    def pop(self, key: Any, default: Any = NOTHING) -> Any:
        if (row := self.find(key)) < 0:
            if default is NOTHING:
                raise KeyError(key)
            return default
        bucket = self.hashes[row] % len(self.buckets)
        if (before := self.buckets[bucket]) == row:
            self.buckets[bucket] = self.links[row]
        else:
            while self.links[before] != row:
                before = self.links[before]
            self.links[before] = self.links[row]
        self.present[row] = False
        self.count -= 1
        return self.values[row]

    def delete(self, key: Any) -> None:
        self.pop(key)

    def length(self) -> int:
        return self.count

    def iterate(self, kind: str, is_ordered: bool) -> Iterator[Any]:
        return self._entries(kind, is_ordered, self.count, len(self.keys))

    def _entries(self, kind: str, is_ordered: bool, count: int, rows: int) -> Iterator[Any]:
        for row in range(rows + 1):
            if self.count != count and not is_ordered:
                raise RuntimeError("dictionary changed size during iteration")
            require(self.count == count and len(self.keys) == rows, "a dict's keys change while it is iterated")
            if row < rows and self.present[row]:
                key = self.keys[row]
                yield key if kind == "keys" else self.values[row] if kind == "values" else (key, self.values[row])
