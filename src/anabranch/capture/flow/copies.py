"""The identity of objects that the graph holds by value: in lists of run-time length, and in recursive calls.

Several objects of the interpreter may then stand for one of the program's. Where that could show, capture starts again
and gives each new object of the class a serial number, which travels with its copies. `is` compares the numbers, and
the result of a call has one object for each. An object that changes needs more: see `pools.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from anabranch.capture.flow import abstract, pools
from anabranch.capture.interpreter.heap import SERIAL, Moment, class_name
from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.interpreter.values import COPIED, ITEMS, MISSING, Entity, Member, OpenTuple, Rows, options_of
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def is_copy(m: Machine, value: Any) -> bool:
    """Whether another object of the interpreter may stand for the same one."""
    if not m.heap.is_fresh(value):
        return False
    contents = options_of(m.refine(m.heap.get((id(value), ITEMS))))
    return m.refine(m.heap.get((id(value), COPIED))) is not MISSING or any(type(x) is Member for _, x in contents)


def classes_in(item: abstract.AbstractValue) -> set[type]:
    """Of the mutable objects in the items of a graph list."""
    models = (getattr(part, "model", None) for part in abstract.walk(item))
    return {type(model) for model in models if model is not None} - {OpenTuple}


def note_doubling(m: Machine, classes: Iterable[type]) -> None:
    """Objects of these classes that are in one row of a graph list go into another."""
    for cls in classes:
        m.doubled[cls] = m.doubled.get(cls, False) or not m.frame.code.is_internal


def _number(m: Machine, classes: set[type]) -> None:
    if new := {class_name(cls) for cls in classes if not issubclass(cls, Entity)} - m.plan.numbered:
        m.plan.numbered |= new
        raise Restart


def identical(m: Machine, left: Any, right: Any) -> Any:
    """`left is right`, for two objects of the interpreter."""
    if type(left) is type(right):
        m.boundary.compares_held |= any(m.heap.born.get(id(value)) == 0 for value in (left, right))
    are_alike = type(left) is type(right) and m.heap.is_fresh(left) and m.heap.is_fresh(right)
    if are_alike and (one := m.heap.row(left)) and (other := m.heap.row(right)):
        return one[0] is other[0] and ops.apply("eq", one[1], other[1])
    if not are_alike or m.heap.row(left) or m.heap.row(right) or not (is_copy(m, left) or is_copy(m, right)):
        return False
    _number(m, {type(left)})
    first, second = (m.heap.get((id(value), SERIAL)) for value in (left, right))
    if first is MISSING or second is MISSING:
        raise _unknown(left)
    return ops.apply("eq", first, second)


def require_original(m: Machine, value: Any) -> None:
    """The program takes the object's `id` or its hash."""
    if is_copy(m, value):
        m.pools.request([value])
        raise _unknown(value)


def _unknown(value: Any) -> Refusal:
    cause = f"which `{type(value).__name__}` this is, is known only at run time"
    return Refusal(cause, "tell the objects apart by a position or by a field")


def _holders(m: Machine, roots: list[Any]) -> tuple[Counter[type], Counter[type]]:
    """For each class, how many copies and how many graph lists of such objects the roots reach."""
    describer = m.describer(Moment(0, -1))
    describer.count(roots)
    copies, lists = Counter[type](), Counter[type]()
    for field in pools.reached(describer):
        lists.update(classes_in(field.item) if type(field) is Rows else ())
    for made in (m.heap.objects[key] for key in describer.references):
        copies[type(made)] += is_copy(m, made)
        rows = [x for _, x in options_of(m.refine(m.heap.get((id(made), ITEMS)))) if type(x) is Rows]
        lists.update({cls for each in rows for cls in classes_in(each.item)})
    return +copies, lists


def may_be_held_elsewhere(m: Machine, item: abstract.AbstractValue) -> bool:
    """Whether an item that leaves a graph list may have copies, which would miss its changes.

    A list that is itself an item is left out: its copies are windows, which notice that it has gone.
    """
    options = abstract.alternatives(item)
    inner = [part for x in options for part in (x.parts if type(getattr(x, "model", None)) is list else [x])]
    classes = {cls for part in inner for cls in classes_in(part)}
    return bool(classes) and bool(classes & m.doubled.keys() or classes & _holders(m, list(m.roots))[0].keys())


def before_leaving(m: Machine, values: list[Any]) -> None:
    """These values leave the call. Have the objects numbered that may be in two places among them."""
    copies, lists = _holders(m, values)
    twice = {cls for cls, count in (copies + lists).items() if count > 1 and (copies[cls] or cls in m.doubled)}
    _number(m, twice | {cls for cls in lists if m.doubled.get(cls)})
