"""Hooks that a call registers on outside modules and optimisers, and removes again.

Their entries are in the heap alone. They are no state, since a function that the call defines cannot leave the graph.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import MISSING, options_of
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


class HookKey:
    """Stands for the number of a hook."""


builtin(intrinsics.new_hook_key)(lambda m: HookKey())


def set_entry(m: Machine, table: Any, key: HookKey, value: Any) -> None:
    if m.heap.peek(table, (key,)) is MISSING and (id(table), (key,)) in m.hooks and value is not MISSING:
        raise Refusal("a hook is put before others", "register the hooks in their order")
    m.hooks.setdefault((id(table), (key,)), m.location)
    m.heap.put((id(table), (key,)), value)


def require_removed(m: Machine, when: str) -> None:
    """Only the graph knows of these hooks, so none may be left when Python takes over."""
    here = m.location
    for slot, location in m.hooks.items():
        m.location = location
        for condition, value in options_of(m.refine(m.heap.get(slot))):
            if value is not MISSING:
                cause = f"a hook that is registered here is still in place when {when}"
                m.require(ops.apply("not", condition), cause, "remove it before that, or register it outside")
    m.location = here
