"""Refuses an `ab.eager` function that could find real objects out of date, since only the graph has the changes."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch.capture.interpreter import authorship
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.python.running import Runner
from anabranch.capture.pytorch.identity import written_values
from anabranch.ir import Node
from anabranch.ir.interface import patterns as p

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


def _next_to(value: Any) -> list[Any]:
    """Of the globals, only those that the program's own functions name."""
    if isinstance(value, types.FunctionType):
        names = list(_names(value.__code__)) if authorship.is_own(value) else []
        slots = [_Global(value.__globals__, name) for name in names if name in value.__globals__]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *slots]
    if isinstance(value, _Global):
        return [value.scope[value.name]]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if authorship.is_own(value) else []
    return [] if isinstance(value, (types.ModuleType, types.FrameType, torch.Tensor)) else gc.get_referents(value)


class _Global:
    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self.scope, self.name = scope, name


def _reachable(roots: Iterable[Any]) -> dict[Any, Any]:
    """The objects by their ids, and the global variables by their slots."""
    found: dict[Any, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        key = (id(value.scope), (value.name,)) if isinstance(value, _Global) else id(value)
        if key not in found:
            found[key] = value
            pending += _next_to(value)
    return found


def _roots(runner: Runner) -> list[Any]:
    return [runner.marked.function, *(part.value for part in p.walk(runner.call) if isinstance(part, p.Const))]


def has_tensors_in_reach(m: Machine, runner: Runner) -> bool:
    """Any tensor or array may be a view of an input, and a module of the program may hold one."""
    found = _reachable(_roots(runner))
    has_state = any(slot in found or slot[0] in found for slot in m.plan.state)
    has_module = any(type(x) is types.ModuleType and not authorship.is_library(x.__name__) for x in found.values())
    return has_state or has_module or any(isinstance(x, (torch.Tensor, np.ndarray)) for x in found.values())


def require_no_swap_in_reach(m: Machine, runner: Runner) -> None:
    swapped = {slot[0] for slot, old in m.swapped.items() if m.heap.get(slot) is not old}
    if swapped and not swapped.isdisjoint(_reachable(_roots(runner))):
        cause = f"`{runner.marked.name}` can reach a module whose tensors `functional_call` replaces"
        raise Refusal(cause, "pass it those tensors as arguments")


def require_no_state_in_reach(m: Machine, runners: dict[Node, Runner]) -> None:
    """Once the graph of a `Program` is whole. That keeps its state to itself."""
    written = written_values(m.module)
    inputs = (x for x in m.outside.inputs if x.value in written and not x.source.argument)
    changed: dict[Any, Any] = {id(x.example): x.source for x in inputs}
    for slot, (owner, _) in m.plan.state.items():
        if not m.outside.is_argument(owner):
            changed[slot] = changed[id(owner)] = m.outside.slot_source(owner, slot[1])
    for node, runner in runners.items() if changed else ():
        for key in changed.keys() & _reachable(_roots(runner)).keys():
            m.location, name = node.location, runner.marked.name
            cause = f"`{name}` can reach `{changed[key].label}`, which a `Program` changes only in its own copy"
            raise Refusal(cause, "use `ab.jit`, or give the function what it needs as tensors and numbers")
