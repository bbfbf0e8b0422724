"""Sets, held as lists without repeats, so that run-time numbers can be members too."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from anabranch.capture.builtins import dicts, lists
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import ITEMS, Choice, Items, Record, is_tensor
from anabranch.capture.pytorch.identity import Address
from anabranch.ir import Value

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def _is_known(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_known, value))
    return is_tensor(value) or not isinstance(value, (Value, Choice, Record))


def _members(m: Machine, owner: Any) -> tuple[Any, ...] | None:
    found = lists.contents(m, owner)
    return found.parts if isinstance(found, Items) and all(map(_is_known, found.parts)) else None


def new(m: Machine, items: Iterable[Any]) -> Any:
    made = m.heap.new(set, {ITEMS: Items()})
    for value in items:
        calls.call(m, set.add, (made, value))
    return made


def in_order(m: Machine, owner: Any) -> tuple[Any, ...]:
    members = _members(m, owner)
    if members is None:
        raise Refusal("the order of a set of run-time values is not known", "use `sorted`, or a list")
    return tuple(set(members)) if m.heap.is_fresh(owner) else members


@builtin(set.__contains__)
def _contains(m: Machine, owner: Any, value: Any) -> Any:
    members, value = _members(m, owner), m.concrete(value)
    if members is None or not _is_known(value):
        if is_tensor(value):
            raise Refusal("a tensor is looked for in a set of run-time values", "use `int(x)` or `float(x)`")
        return DECLINED
    for member in members if not m.outside.is_fixed(value) else ():
        m.outside.identify(member)
    key, keys = dicts.hashable(m, value), {m.identities.canonical(member) for member in members}
    m.identities.look_up(key, keys)
    return key in keys or (type(key) is Address and not m.heap.is_fresh(owner) and int(key) in keys)
