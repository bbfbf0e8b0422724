"""What an `ab.eager` function has a way to: it may change that, or find it out of date."""

from __future__ import annotations

import ast
import collections
import gc
import logging
import math
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from anabranch.capture.interpreter import authorship
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import MISSING
from anabranch.capture.python.marked import is_plain
from anabranch.capture.python.running import Call, Runner
from anabranch.capture.pytorch.identity import written_values
from anabranch.capture.syntax import source
from anabranch.ir import Node
from anabranch.ir.interface import patterns as p
from anabranch.torchlib import private
from anabranch.torchlib.arguments import values_in

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, logging.Filterer)
_CONTAINERS = (list, tuple, dict, set, collections.deque)
_FEW_STEPS, _BYTES_FOR_A_STEP = 200, 10_000  # A step takes about as long as two checksums of so many bytes.
_USED: weakref.WeakKeyDictionary[types.CodeType, dict[int, list[str] | None]] = weakref.WeakKeyDictionary()


class _Slot(NamedTuple):
    """One global or attribute, without the others of its owner."""

    key: tuple[int, Any]
    contents: Any


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from names_in(inner) if isinstance(inner, types.CodeType) else ()


def _next_to(value: Any) -> list[Any]:
    """Of the globals and the attributes of modules, only those that the program's own functions name."""
    if isinstance(value, types.FunctionType):
        names = list(names_in(value.__code__)) if authorship.is_own(value) else []
        scopes, slots = [value.__globals__], []
        for scope in scopes:
            named = [_Slot((id(scope), (name,)), scope[name]) for name in names if name in scope]
            slots += named
            modules = (x.contents for x in named if type(x.contents) is types.ModuleType)
            inner = [vars(x) for x in modules if not authorship.is_library(x.__name__)]
            scopes += [each for each in inner if all(each is not known for known in scopes)]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *slots]
    if isinstance(value, _Slot):
        return [value.contents]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if authorship.is_own(value) else []
    return [] if isinstance(value, (types.ModuleType, types.FrameType, torch.Tensor)) else gc.get_referents(value)


def reachable(roots: Iterable[Any], most: float = math.inf) -> dict[Any, Any]:
    """The objects by their ids, and single slots by their keys. Empty if that takes more than `most` steps."""
    found: dict[Any, Any] = {}
    pending, steps = list(roots), 0
    while pending:
        value = pending.pop()
        key = value.key if isinstance(value, _Slot) else id(value)
        if key not in found:
            found[key] = value
            if (steps := steps + 1 + (len(value) if type(value) in _CONTAINERS else 0)) > most:
                return {}
            pending += _next_to(value)
    return found


def _attributes_used(function: Any, place: int) -> list[str] | None:
    """The names that a function reads from its parameter, or None if it may do anything else with it."""
    if type(function) is not types.FunctionType or place >= function.__code__.co_argcount:
        return None
    known = _USED.setdefault(function.__code__, {})
    if place not in known:
        known[place] = _attributes_in_source(function, place)
    return known[place]


def _attributes_in_source(function: types.FunctionType, place: int) -> list[str] | None:
    try:
        nodes = list(ast.walk(source.find(function.__code__, function.__globals__)[0]))
    except Refusal:
        return None
    names = [node for node in nodes if isinstance(node, ast.Name)]
    uses = [node for node in names if node.id in (function.__code__.co_varnames[place], "super", "locals", "vars")]
    reads = [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.value in uses]
    return reads if len(reads) == len(uses) else None


def _parts_used(function: Any, place: int, given: Any) -> list[Any]:
    """As much of an argument as the function can get at: its plain attributes, if it only names those."""
    if (names := _attributes_used(function, place)) is None or not type(given).__dictoffset__:
        return [given]
    own = vars(given)
    tables = [own, *(own[name] for name in private.MODULE_TABLES if isinstance(given, torch.nn.Module))]
    if any(hasattr(type(given), name) or all(name not in table for table in tables) for name in names):
        return [given]
    entries = [_Slot((id(table), (name,)), table[name]) for name in names for table in tables if name in table]
    return [*entries, *(_Slot((id(given), name), None) for name in names)]


def _roots(runner: Runner) -> list[Any]:
    function: Any = runner.marked.function
    given: list[p.Pattern] = list(p.children(p.children(runner.call)[0]))
    if isinstance(function, types.MethodType):
        given, function = [p.Const(function.__self__), *given], function.__func__
    direct = [
        part for at, x in enumerate(given) if isinstance(x, p.Const) for part in _parts_used(function, at, x.value)
    ]
    nested = [x for x in (*given, *p.children(runner.call)[1:]) if not isinstance(x, p.Const)]
    return [function, *direct, *(part.value for x in nested for part in p.walk(x) if isinstance(part, p.Const))]


def _memory(x: Any) -> tuple[int, int]:
    """The addresses of all that a tensor or an array may be a view of."""
    if isinstance(x, np.ndarray):
        return (
            _memory(x.base)
            if isinstance(x.base, (np.ndarray, torch.Tensor))
            else (x.ctypes.data, x.ctypes.data + x.nbytes)
        )
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def in_reach(runner: Runner, under_way: Call) -> tuple[list[torch.Tensor], bool]:
    """The inputs that the function has a way to now, and whether it has one to the state."""
    inputs = list(values_in(under_way.inputs, torch.Tensor))
    found = reachable(_roots(runner), _FEW_STEPS + sum(x.nbytes for x in inputs) / _BYTES_FOR_A_STEP)
    if not found:  # To watch all is quicker than to find out.
        return inputs, True
    arrays = (x for x in found.values() if isinstance(x, np.ndarray) or (torch.is_tensor(x) and is_plain(x)))
    spans = set(map(_memory, arrays))

    def is_reached(x: torch.Tensor) -> bool:
        start, end = _memory(x)
        return any(start < other_end and other_start < end for other_start, other_end in spans)

    slots = (
        (id(owner), write.key)
        for each in under_way.writers
        for owner, write in zip(each.objects, each.writes, strict=False)
    )
    return list(filter(is_reached, inputs)) if spans else [], any(slot in found or slot[0] in found for slot in slots)


def has_program_in_reach(m: Machine, roots: Iterable[Any]) -> bool:
    """Whether these lead to data that the program reads or writes."""
    found = reachable(roots)
    if any(id(given.example) in found for given in m.outside.inputs if given.value.is_tensor):
        return True
    for identity, fields in m.heap.fields.items():
        is_code = isinstance(m.heap.objects.get(identity), _CODE)
        for key, value in fields.items() if identity not in m.heap.born and not is_code else ():
            is_data = (identity, key) in m.plan.state or not (value is MISSING or isinstance(value, _CODE))
            if is_data and (identity in found or (identity, key) in found):
                return True
    return False


def require_no_swap_in_reach(m: Machine, runner: Runner) -> None:
    swapped = {key for slot, old in m.swapped.items() if m.heap.get(slot) is not old for key in (slot, slot[0])}
    if swapped and not swapped.isdisjoint(reachable(_roots(runner))):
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
        for key in changed.keys() & reachable(_roots(runner)).keys():
            m.location, name = node.location, runner.marked.name
            cause = f"`{name}` can reach `{changed[key].label}`, which a `Program` changes only in its own copy"
            raise Refusal(cause, "use `ab.jit`, or give the function what it needs as tensors and numbers")


def require_texts_without_state(m: Machine) -> None:
    """Once the graph is whole. A `__repr__` that is left to Python sees none of the call's changes."""
    for cls, location in m.shown_later.items():
        found = reachable([cls.__repr__]).keys() | set(map(id, cls.__mro__))
        if any(slot in found or slot[0] in found for slot in m.plan.state):
            m.location = location
            raise Refusal(f"`{cls.__name__}.__repr__` may read what the call changes", "print the items one by one")
