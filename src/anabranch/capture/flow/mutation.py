"""Dicts, sets and deques that change while they are iterated, which Python answers with a `RuntimeError`.

A container has a version from its first iteration on. Each change of its keys or of its length advances that.
"""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.values import MISSING, VERSION, Attributes, Record, take_apart
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


class Watched(Record):
    """Parts: a source for a cursor, the container that it comes from, and that one's version and length then.

    Label: the kind of the source, so that after a join a loop still knows its items on each path.
    """


def _owner(container: Any) -> Any:
    return container.parts[0] if type(container) is Attributes else container


def _version(m: Machine, container: Any) -> Any:
    owner = _owner(container)
    if m.heap.row(owner):
        return m.heap.read(owner, VERSION)
    m.heap.objects[id(owner)] = owner
    return m.heap.fields.setdefault(id(owner), {}).get(VERSION, MISSING)


def watch(m: Machine, source: Any, container: Any, length: Any) -> Watched:
    if row := m.heap.row(_owner(container)):
        row[0].require_keys([VERSION])
    elif not is_watched(m, container):
        m.heap.fields[id(_owner(container))][VERSION] = 0
    split = take_apart(source)
    return Watched(source, container, _version(m, container), length, label=split and (split[0], len(split[1])))


def is_watched(m: Machine, container: Any) -> bool:
    return _version(m, container) is not MISSING


def advance(m: Machine, container: Any, changes: Any = True) -> None:
    if changes is not False and is_watched(m, container):
        owner, version = _owner(container), _version(m, container) + ops.apply("int", changes)
        m.heap.write(owner, VERSION, version) if m.heap.row(owner) else m.heap.put((id(owner), VERSION), version)


def has_changed(m: Machine, watched: Watched) -> Any:
    _, container, version, _ = watched.parts
    now = m.concrete(_version(m, m.concrete(container)))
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
