"""Finds out whether an `ab.eager` function has changed an object of which the graph has its own version."""

from __future__ import annotations

import collections
import ctypes
import sys
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch

from anabranch.ir.interface import matching, ndarrays
from anabranch.ir.interface import patterns as p
from anabranch.torchlib import private
from anabranch.torchlib.arguments import values_in
from anabranch.torchlib.fallback import INTEGERS

SMALL = 2**14  # Bytes.
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_PLAIN = (tuple, frozenset, range)
_ATOMS = (int, float, bool, str, type(None))


def constants_in(pattern: p.Pattern) -> set[int]:
    return {id(part.value) for part in p.walk(pattern) if isinstance(part, p.Const)}


def _parts(value: Any) -> list[Any]:
    found = [*vars(value), *vars(value).values()] if type(value).__dictoffset__ else []
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    found += [getattr(value, name, None) for name in slots if not name.startswith("__")]
    if isinstance(value, dict):
        return [*found, *dict.keys(value), *dict.values(value)]
    return [*found, *value] if isinstance(value, _SEQUENCES) else found


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is int and a == b)


def _checksum(x: Any) -> int:
    """That of a large tensor only sums its bits, which is as fast as memory can be read."""
    if isinstance(x, np.ndarray):
        return zlib.crc32(x.tobytes())
    x = x.detach().resolve_conj().resolve_neg()
    if x.nbytes > SMALL and not x.is_complex():
        return int(x.view(INTEGERS[x.itemsize]).sum(dtype=INTEGERS[x.itemsize]))
    x = x.cpu().contiguous()
    return zlib.crc32(ctypes.string_at(x.data_ptr(), x.nbytes))  # `x.numpy()` would forbid resizing it.


class Watch:
    """The contents of some values now. Objects whose ids are `closed` are not the graph's own, and are not opened.

    A write through `.data` or NumPy leaves a tensor's version alone, and is found only if it `reads_tensors`.
    """

    def __init__(self, values: Iterable[Any], closed: Collection[int] = (), *, reads_tensors: bool = False) -> None:
        self.objects: dict[int, tuple[Any, list[Any]]] = {}
        arrays, pending = [], list(values)
        while pending:
            value = pending.pop()
            if isinstance(value, (torch.Tensor, np.ndarray)):
                arrays += [value] if torch.is_tensor(value) or id(value) not in closed else []
            elif not (type(value) in _ATOMS or id(value) in closed or id(value) in self.objects):
                self.objects[id(value)] = value, _parts(value)
                pending += self.objects[id(value)][1]
        self.versions = [(x, private.version(x)) for x in arrays if isinstance(x, torch.Tensor)]
        self.checksums = [(x, _checksum(x)) for x in arrays if reads_tensors and not getattr(x, "is_meta", False)]

    def references(self) -> list[int]:
        """How many names each changeable object has."""
        return [sys.getrefcount(value) for value, _ in self.objects.values() if type(value) not in _PLAIN]

    def has_changed_objects(self) -> bool:
        pairs = ((_parts(value), before) for value, before in self.objects.values())
        return any(len(now) != len(before) or not all(map(_is_same, now, before)) for now, before in pairs)

    def has_changed(self) -> bool:
        if self.has_changed_objects() or any(private.version(x) != version for x, version in self.versions):
            return True
        return any(_checksum(x) != checksum for x, checksum in self.checksums)


class Survey:
    """All that the graph has read from outside, as `guards.python.surveyor` finds it now."""

    def __init__(self, look: Callable[[], list[Any]]) -> None:
        self.look, self.found = look, look()
        self.tensors = Watch(values_in(self.found, torch.Tensor))

    def has_changed(self) -> bool:
        return self.tensors.has_changed() or not _is_alike(self.found, self.look())


def _is_alike(a: Any, b: Any) -> bool:
    """A path may make a new list, or a new tensor for an array, each time that it is followed."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, torch.Tensor):
        return ndarrays.original(a) is ndarrays.original(b)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_is_alike, a, b))
    return matching.same(a, b)
