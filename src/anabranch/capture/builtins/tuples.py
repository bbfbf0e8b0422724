"""Tuples and `torch.Size`. A tuple of run-time length is an `OpenTuple`, whose contents are a list's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from anabranch import torchlib
from anabranch.capture.builtins import lists, numbers
from anabranch.capture.builtins.registry import builtin, methods
from anabranch.capture.flow import iteration, loops
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import ITEMS, Items, OpenTuple, class_of, put_together
from anabranch.capture.plan import site_of
from anabranch.ir import Value, ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


@builtin(*methods("__mul__", tuple, torch.Size), *methods("__rmul__", tuple, torch.Size))
def _repeat(m: Machine, owner: Any, count: Any) -> Any:
    count = numbers.index(m, m.concrete(count))
    if type(owner) is OpenTuple:
        return _tuple(m, calls.call(m, list.__mul__, (lists.from_values(m, owner), count)))
    return _like(owner, tuple(owner) * (m.pin(count) if isinstance(count, Value) else count))


def _like(model: tuple[Any, ...], items: Iterable[Any]) -> Any:
    return torchlib.Size(items) if class_of(model) is torch.Size else tuple(items)


@builtin(*methods("__getitem__", tuple, torch.Size))
def _tuple_get(m: Machine, owner: Any, key: Any) -> Any:
    key = m.concrete(key)
    if type(owner) is OpenTuple:
        return lists.get(m, owner, key)
    if type(key) is slice:
        return _like(owner, tuple(owner)[lists.pinned_slice(m, lists.slice_bounds(m, key))])
    return lists.pick(m, owner, numbers.index(m, key))


def _joined(m: Machine, first: Any, second: Any) -> Any:
    made = lists.from_values(m, first)
    calls.call(m, list.extend, (made, second))
    return _tuple(m, made)


@builtin(*methods("__add__", tuple, torch.Size))
def _tuple_add(m: Machine, owner: Any, other: Any) -> Any:
    other = m.concrete(other)
    if not issubclass(class_of(other), tuple):
        return NotImplemented
    if OpenTuple in (type(owner), type(other)):
        return _joined(m, owner, other)
    if type(owner) is tuple and lists.are_alike([*owner, *other]):
        if m.loops and site_of(m.location) in m.plan.open_tuples:
            return _open(m, lists.as_rows(m, Items(*owner, *other)))
        loops.note_tuple(m, len(owner) + len(other))
    return _like(other if class_of(other) is torch.Size else owner, (*owner, *other))


builtin(*methods("__radd__", torch.Size))(
    lambda m, owner, other: _tuple_add(m, other, owner) if isinstance(other, tuple) else NotImplemented
)
builtin(tuple.__len__)(lambda m, owner: lists.length(m, owner) if type(owner) is OpenTuple else len(owner))
builtin(torch.Size.numel)(lambda m, owner: ops.product(owner))


@builtin(tuple.__new__, torch.Size.__new__)
def _new_tuple(m: Machine, cls: type, values: Any = ()) -> Any:
    items = m.concrete(iteration.as_tuple(m, values))
    return put_together(cls, [numbers.index(m, m.concrete(x)) for x in items] if cls is torch.Size else items)


@builtin(tuple)
def _tuple(m: Machine, values: Any = ()) -> Any:
    values = m.concrete(values)
    if type(values) is tuple:
        return values
    found = lists.contents(m, values if type(values) is list else m.concrete(lists.from_values(m, values)))
    if isinstance(found, Items):
        return found.parts
    return _open(m, found)


def _open(m: Machine, rows: Any) -> Any:
    if lists.holds_lists(rows):
        raise Refusal("a tuple of run-time length holds lists", "keep them in a list")
    return m.heap.new(OpenTuple, {ITEMS: rows})


builtin(torch.Size)(lambda m, values=(): _new_tuple(m, torch.Size, values))
