"""Resolves names as Python does: locals, cells, globals, builtins."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any

from anabranch.capture.interpreter.values import CONTENTS, DEAD, MISSING, Choice

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def _place(m: Machine, name: str) -> tuple[Any, Any]:
    frame = m.frame
    if name in frame.code.bits:
        return frame, name
    cell = m.heap.read(frame, name)
    if cell is MISSING:
        m.outside.source(frame.globals, "")
        return frame.globals, (name,)
    if type(cell) is Choice:
        cell = m.operation(lambda: m.concrete(cell))
    return cell, CONTENTS


def present(m: Machine, value: Any, otherwise: Any) -> Any:
    """`value`, or what `otherwise()` gives on the paths where it is missing."""
    value = m.refine(value) if type(value) is Choice else value
    if value is MISSING or value is DEAD:
        return otherwise()
    if type(value) is Choice:
        for guard, option in value.options:
            if option is MISSING:
                return m.fork(guard, otherwise, lambda: m.refine(value))
    return value


def load(m: Machine, name: str) -> Any:
    owner, key = _place(m, name)

    def missing() -> Any:
        if type(key) is not tuple:
            local = key is not CONTENTS or m.frame.code.owns(name)
            kind, what = (UnboundLocalError, "local") if local else (NameError, "free")
            m.throw(kind, f"cannot access {what} variable '{name}' where it is not associated with a value")
        if m.frame.code.is_internal:
            return getattr(builtins, name)
        m.outside.source(vars(builtins), "")
        found = m.heap.read(vars(builtins), key)
        return m.throw(NameError, f"name '{name}' is not defined") if found is MISSING else found

    return present(m, m.heap.read(owner, key), missing)


def store(m: Machine, name: str, value: Any) -> None:
    m.heap.write(*_place(m, name), value)
