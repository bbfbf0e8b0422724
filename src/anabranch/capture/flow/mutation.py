"""Dicts, sets and deques that change while they are iterated, which Python answers with a `RuntimeError`.

A container has a version from its first iteration on. Each change of its keys or of its length advances that.
"""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.values import VERSION, Attributes, Record, take_apart
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


class Watched(Record):
    """Parts: a source for a cursor, the container that it comes from, and that one's version and length then.

    Label: the kind of the source, so that after a join a loop still knows its items on each path.
    """


def _fields(m: Machine, container: Any) -> tuple[int, dict[Any, Any]]:
    owner = container.parts[0] if type(container) is Attributes else container
    m.heap.objects[id(owner)] = owner
    return id(owner), m.heap.fields.setdefault(id(owner), {})


def watch(m: Machine, source: Any, container: Any, length: Any) -> Watched:
    version, split = _fields(m, container)[1].setdefault(VERSION, 0), take_apart(source)
    return Watched(source, container, version, length, label=split and (split[0], len(split[1])))


def is_watched(m: Machine, container: Any) -> bool:
    return VERSION in _fields(m, container)[1]


def advance(m: Machine, container: Any, changes: Any = True) -> None:
    owner, fields = _fields(m, container)
    if VERSION in fields and changes is not False:
        m.heap.put((owner, VERSION), fields[VERSION] + ops.apply("int", changes))


def has_changed(m: Machine, watched: Watched) -> Any:
    _, container, version, _ = watched.parts
    now = m.concrete(_fields(m, m.concrete(container))[1][VERSION])
    return now is not version and ops.apply("ne", now, version)


def complain(m: Machine, watched: Watched, position: Any) -> None:
    """Do what the next step of an iterator does once its container has changed."""
    _, container, _, length = map(m.concrete, watched.parts)
    if isinstance(container, collections.deque):
        m.throw(RuntimeError, "deque mutated during iteration")
    if isinstance(container, collections.OrderedDict):
        if m.decide(ops.apply("lt", position, length)):
            m.throw(RuntimeError, "OrderedDict mutated during iteration")
        return
    if m.decide(ops.apply("ne", calls.call(m, len, (container,)), length)):
        name = "Set" if isinstance(container, set) else "dictionary"
        m.throw(RuntimeError, f"{name} changed size during iteration")
    m.require(False, "the keys of a dict or set are replaced while it is iterated", "iterate over `list(...)` of it")
