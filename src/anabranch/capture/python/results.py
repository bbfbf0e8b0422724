"""The forms of what an `ab.eager` function has returned. The graph gets a copy of each result."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
import typing
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from anabranch.capture.arrays import foreign
from anabranch.capture.flow import abstract
from anabranch.capture.interpreter import constants
from anabranch.capture.interpreter.heap import blank
from anabranch.capture.interpreter.values import ITEMS, ORDER, Order, Unknown, class_of, is_heap_type
from anabranch.capture.world import texts

MAX_FORMS = 16
MAX_EXACT_FORMS = 4  # Results that keep changing are no constants.
SHORT = 16  # The most items of a list whose length may be a constant.
_BASES = (object, dict, collections.OrderedDict, SimpleNamespace, typing.Generic)


def _is_record(value: Any) -> bool:
    cls = type(value)
    has_fields = dataclasses.is_dataclass(cls) or issubclass(cls, (SimpleNamespace, dict, collections.UserDict))
    if not (has_fields and cls.__dictoffset__) or hasattr(cls, "__del__") or issubclass(cls, torch.nn.Module):
        return False
    return all(base in _BASES or (is_heap_type(base) and not vars(base).get("__slots__")) for base in cls.__mro__)


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(dict.__getitem__(holder, key) if isinstance(holder, dict) else holder[key])


_ALONE = _references([[]], 0)


class Result:
    """One result, given in a list that holds the caller's only reference to it."""

    def __init__(self, box: list[Any]) -> None:
        self.is_kept = False  # Whether Python has another name for a list or a dict in it.
        self.is_all_kept = False  # The same for one that is inside no other.
        self.records: set[int] = set()  # The ids of the records that nothing else refers to. Others are constants.
        self.others: set[int] = set()  # The same for objects of other kinds, which a graph cannot hold.
        self.lost: set[tuple[type, str]] = set()  # The attributes of tuples, which a graph cannot hold either.
        self.leaves: list[Any] = []
        self.has_dead_end = False  # Whether its history leads to one: see `histories`.
        self._visit(box, 0, False)
        self.value = box[0]

    def _visit(self, holder: Any, key: Any, is_kept: bool, is_inner: bool = False) -> None:
        is_kept = is_kept or _references(holder, key) > _ALONE
        value = dict.__getitem__(holder, key) if isinstance(holder, dict) else holder[key]
        if _is_record(value) and not is_kept:
            self.records.add(id(value))
        elif type(value) in (list, dict):
            self.is_kept |= is_kept
            self.is_all_kept |= is_kept and not is_inner
        elif isinstance(value, tuple):
            self.lost.update((type(value), name) for name in getattr(value, "__dict__", ()))
        else:
            self.others.update([] if is_kept or constants.is_frozen(value) else [id(value)])
            return self.leaves.append(value)
        for inner, keys in _holders(value):
            for each in keys:
                self._visit(inner, each, is_kept, is_inner or not isinstance(value, tuple))

    def shape(self, is_exact: bool) -> abstract.AbstractValue:
        return self._shape(self.value, is_exact)

    def _shape(self, value: Any, is_exact: bool) -> abstract.AbstractValue:
        inner = functools.partial(self._shape, is_exact=is_exact)
        if shape := foreign.shape_of_numbers(value):
            return shape
        if isinstance(value, tuple):
            return abstract.Parts(class_of(value), tuple(map(inner, value)))
        if type(value) is list:
            items, is_fixed = tuple(map(inner, value)), is_exact and len(value) <= SHORT
            contents = (
                abstract.Parts(abstract.ITEMS_KIND, items)
                if is_fixed
                else abstract.Many(abstract.Unifier().item(*items))
            )
            return abstract.Parts((list, None, (ITEMS,)), (contents,), [], (ITEMS,))
        if not is_exact and type(value) is str:
            return texts.ANY_STRING
        if not is_exact and id(value) in self.others:
            cause = f"an `ab.eager` function returns a new `{type(value).__name__}`, which a graph cannot hold"
            return abstract.Same(Unknown(cause))
        if type(value) is not dict and id(value) not in self.records:
            return abstract.Same(value)
        fields: dict[Any, abstract.AbstractValue] = {}
        if isinstance(value, dict):
            fields[ORDER] = abstract.Same(Order(tuple(value)))
            fields |= {(key,): inner(dict.__getitem__(value, key)) for key in value}
        if type(value) is not dict:
            fields |= {name: inner(item) for name, item in vars(value).items()}
        keys = tuple(fields)
        name: Any = type(value), None, keys
        return abstract.Parts(name, tuple(fields.values()), blank(type(value)), keys)


def _holders(value: Any) -> Iterator[tuple[Any, Any]]:
    """The containers of its parts, each with its keys."""
    if isinstance(value, (list, tuple, dict)):
        yield value, list(value) if isinstance(value, dict) else range(len(value))
    if _is_record(value):
        yield vars(value), list(vars(value))


class Forms:
    """The form of all results so far. A graph that was made for it reads `revision`."""

    def __init__(self, is_exact: bool) -> None:
        self.is_exact = is_exact  # Then strings, other objects and the lengths of short lists are constants.
        self.shape: abstract.AbstractValue = None
        self.is_kept = self.is_all_kept = False  # A change of the graph's copy would then be lost.
        self.lost: set[tuple[type, str]] = set()
        self.revision = 0
        self._last: Any = None  # The outline of the last result, which the next one usually has too.

    def add(self, result: Result) -> None:
        kept = self.is_kept or result.is_kept, self.is_all_kept or result.is_all_kept
        self.revision += kept != (self.is_kept, self.is_all_kept)
        self.is_kept, self.is_all_kept = kept
        self.lost |= result.lost
        if self.is_exact and self.revision > MAX_EXACT_FORMS:
            return
        shape = result.shape(self.is_exact)
        if abstract.outline(shape) != self._last and len(abstract.alternatives(self.shape)) < MAX_FORMS:
            before, self._last = abstract.outline(self.shape), abstract.outline(shape)
            self.shape = abstract.Unifier(lengths=int(self.is_exact))(self.shape, shape)
            self.revision += before != abstract.outline(self.shape)
