"""Dicts and sets whose keys are known only at run time.

Such a dict holds a `prelude.tables.Table`, and no entries of its own. Such a set holds `prelude.hashing.Slots`. That is
decided when it is made. When another meets such a key, capture notes the line that made it, and starts again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from anabranch.capture import prelude
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.interpreter.values import MISSING, ORDER, TABLE, Order
from anabranch.capture.plan import site_of

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def begin(m: Machine, made: Any) -> Any:
    """Hears of each new, empty dict or set that the program itself can fill."""
    origin = m.heap.origins[id(made)] = site_of(m.location), type(made)
    if origin in m.plan.tables:
        m.heap.write(
            made, TABLE, calls.call(m, prelude.hashing.Slots if isinstance(made, set) else prelude.tables.Table)
        )
    elif isinstance(made, set):
        m.heap.write(made, ORDER, Order(()))
    return made


def table_of(m: Machine, owner: Any) -> Any:
    """The table, or None."""
    found = m.concrete(m.heap.read(owner, TABLE)) if m.heap.is_fresh(owner) else MISSING
    return None if found is MISSING else found


def needs_table(m: Machine, *owners: Any) -> None:
    """Start again with tables for those of these that can have one."""
    origins = {origin for owner in owners if (origin := m.heap.origins.get(id(owner)))} - m.plan.tables
    if m.plan.allows_tables and origins:
        m.plan.tables |= origins
        raise Restart


def require_none(m: Machine, owner: Any) -> None:
    if table_of(m, owner) is not None:
        raise Refusal("this needs the keys of a dict, and they are known only at run time", "loop over its items")


def or_method(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a model of a dict's method: where the dict has a table, that one's method is called instead."""

    def decorate(model: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(model)
        def either(m: Machine, owner: Any, *args: Any, **kwargs: Any) -> Any:
            table = table_of(m, owner)
            return model(m, owner, *args, **kwargs) if table is None else calls.method(m, table, name, *args, **kwargs)

        return either

    return decorate
