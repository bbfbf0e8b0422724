"""The forms of what an `ab.eager` function has returned. The graph gets a copy of each result."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from anabranch import torchlib
from anabranch.capture.flow import abstract
from anabranch.capture.interpreter.heap import blank
from anabranch.capture.interpreter.values import ITEMS, ORDER, Array, Order, class_of
from anabranch.capture.world import texts
from anabranch.ir import types
from anabranch.ir.interface import ndarrays

MAX_FORMS = 16


def _is_record(value: Any) -> bool:
    cls = type(value)
    has_fields = dataclasses.is_dataclass(cls) or issubclass(cls, (SimpleNamespace, dict))
    is_plain = not (hasattr(cls, "__slots__") or hasattr(cls, "__del__") or issubclass(cls, torch.nn.Module))
    return has_fields and is_plain and bool(cls.__dictoffset__)


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(dict.__getitem__(holder, key) if isinstance(holder, dict) else holder[key])


_ALONE = _references([[]], 0)


class Result:
    """One result, given in a list that holds the caller's only reference to it."""

    def __init__(self, box: list[Any]) -> None:
        self.is_kept = False  # Whether Python has another name for a list or a dict in it.
        self.records: set[int] = set()  # The ids of the records that nothing else refers to. Others are constants.
        self.leaves: list[Any] = []
        self._visit(box, 0, False)
        self.value = box[0]

    def _visit(self, holder: Any, key: Any, is_kept: bool) -> None:
        is_kept = is_kept or _references(holder, key) > _ALONE
        value = dict.__getitem__(holder, key) if isinstance(holder, dict) else holder[key]
        if _is_record(value) and not is_kept:
            self.records.add(id(value))
        elif type(value) in (list, dict):
            self.is_kept |= is_kept
        elif not isinstance(value, tuple):
            return self.leaves.append(value)
        for inner, keys in _holders(value):
            for each in keys:
                self._visit(inner, each, is_kept)

    def shape(self, any_string: bool) -> abstract.AbstractValue:
        return self._shape(self.value, any_string)

    def _shape(self, value: Any, any_string: bool) -> abstract.AbstractValue:
        inner = functools.partial(self._shape, any_string=any_string)
        if isinstance(value, torch.Tensor):
            return abstract.Leaf(types.erase(torchlib.type_of(value)))
        if ndarrays.fits(value):
            kind: Any = Array, type(value)
            return abstract.Parts(kind, (inner(ndarrays.to_tensor(value)),))
        if type_ := abstract.number_type(value):
            return abstract.Leaf(type_)
        if isinstance(value, tuple):
            return abstract.Parts(class_of(value), tuple(map(inner, value)))
        if type(value) is list:
            contents = abstract.Many(abstract.Unifier().item(*map(inner, value)))
            return abstract.Parts((list, None, (ITEMS,)), (contents,), [], (ITEMS,))
        if type(value) is not dict and id(value) not in self.records:
            return texts.ANY_STRING if any_string and type(value) is str else abstract.Same(value)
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

    def __init__(self, any_string: bool) -> None:
        self.any_string = any_string  # Otherwise each string is a constant.
        self.shape: abstract.AbstractValue = None
        self.is_kept = False  # A change of the graph's copy would then be lost.
        self.revision = 0

    def add(self, result: Result) -> None:
        before = abstract.outline(self.shape), self.is_kept
        if len(abstract.alternatives(self.shape)) < MAX_FORMS and (self.any_string or self.revision < MAX_FORMS):
            self.shape = abstract.Unifier(0)(self.shape, result.shape(self.any_string))
        self.is_kept |= result.is_kept
        self.revision += before != (abstract.outline(self.shape), self.is_kept)
