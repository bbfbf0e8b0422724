"""Calls of outside functions under `functools.lru_cache`.

The cache stays Python's own: the guards call the function, and its result is an outside value like any other. They may
do so only if the call is a hit, or if eager would certainly make it before doing anything else. For any other miss the
graph itself calls the function, if and when it gets there. If the result is used, the next capture finds the entry.

One kind of call goes past the cache, so that sizes stay free: that of a function which only computes Python values
from run-time numbers. The cache could give no other answer.
"""

from __future__ import annotations

import functools
import gc
import inspect
import reprlib
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins import registry
from anabranch.capture.interpreter import calls, constants
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import COPIED, MISSING, Text, is_number, is_tensor
from anabranch.capture.plan import Plan
from anabranch.capture.prelude import caches as prelude
from anabranch.capture.python.examples import example_of
from anabranch.capture.python.marked import ResultUnknown, marked_for
from anabranch.capture.python.modes import Modes
from anabranch.capture.python.results import Result
from anabranch.capture.python.running import CALL
from anabranch.capture.world.outside import Source
from anabranch.errors import CaptureError, raised_by
from anabranch.guards import Predicate
from anabranch.ir import BOOL, Node, Value, ops
from anabranch.ir.interface import patterns as p

if TYPE_CHECKING:
    from anabranch.capture.driver import Captured
    from anabranch.capture.interpreter.machine import Machine

CACHED = type(functools.cache(len))


def _entry(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[Any, Any], Any]:
    """The dict in which CPython keeps the cache, and its key for this call. No public way looks without calling."""
    parts = gc.get_referents(function)
    table = [part for part in parts if type(part) is dict and part is not vars(function)][-1]
    separator = [part for part in parts if type(part) is object][-1]
    key = (*args, separator, *(part for pair in kwargs.items() for part in pair)) if kwargs else args
    if function.cache_parameters()["typed"]:
        return table, (*key, *map(type, args), *map(type, kwargs.values()))
    return table, key[0] if len(key) == 1 and type(key[0]) in (int, str) else key


def _real(m: Machine, value: Any) -> Any:
    value = m.identities.as_given(m.concrete(value))
    given = m.outside.by_value.get(value) if is_tensor(value) else None
    if given is not None and isinstance(given.example, torch.Tensor) and not m.plan.portable:
        return m.identities.fix(value)
    return constants.real(m, value, insist=True, objects=True)


def _shows_outside(node: Node) -> bool:
    if node.op is not ops.write:
        return node.has_effect and node.op is not ops.check and not node.regions
    target = node.operands[0]
    while target.node is not None and target.node.op.view:
        target = target.node.operands[0]
    return target.node is None


def _leaves(m: Machine, value: Any) -> list[Any]:
    value = m.concrete(value)
    return [leaf for part in value for leaf in _leaves(m, part)] if isinstance(value, tuple) else [value]


def _reads_a_setting(reads: list[tuple[Any, Any, Any]]) -> bool:
    """Whether a global, a closure variable or a class's attribute was read that is not code, and so may change."""
    own = {id(cell) for function in registry.SUBSTITUTES.values() for cell in function.__closure__ or ()}
    for owner, _, value in reads:
        if type(owner) is dict:
            is_scope = "__builtins__" in owner and not str(owner.get("__name__")).startswith("anabranch.")
        else:
            is_scope = isinstance(owner, (types.CellType, type)) and id(owner) not in own
        is_code = inspect.isroutine(value) or isinstance(value, (type, types.ModuleType, property))
        if is_scope and not is_code and value is not MISSING:
            return True
    return False


def _recomputed(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """How the function itself ends, or None if that might not be what the cache says.

    It may read only its arguments, code and what other caches gave, and may neither make a tensor nor have an effect.
    """
    given = _leaves(m, (*args, *kwargs.values()))
    objects = [x for x in given if not (is_number(x) or constants.is_frozen(x) or id(x) in m.cached)]
    if objects or not any(type(x) is Value and x.constant is None for x in given):
        return None
    start, outer, work = m.checkpoint(), m.heap.reads, m.work
    reads = m.heap.reads = []
    try:
        outcome = m.run(lambda: calls.call(m, function.__wrapped__, args, kwargs))
    except Refusal:
        outcome = None
    finally:
        m.heap.reads = outer
    nodes = [node for top in start.scopes[-1][0].nodes[start.nodes :] for node in top.walk()]
    if (
        outcome is None
        or m.heap.changes(start.heap)
        or _reads_a_setting(reads)
        or any(_shows_outside(node) or any(x.is_tensor for x in node.results) for node in nodes)
    ):
        m.restore(start)
        m.work = work
        return None
    if outer is not None:
        outer += reads
    describer = m.describer(start.heap)
    describer.state({"result": m.partition(outcome, "normal")[1]})
    for made in describer.opened:  # A change would have reached the cache. With known numbers, it does.
        m.heap.put((id(made), COPIED), True)
    m.wants_constants = True
    return outcome


def call(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (outcome := _recomputed(m, function, args, kwargs)) is not None:
        return m.resume(outcome)
    try:
        given = tuple(_real(m, arg) for arg in args)
        named = {name: _real(m, arg) for name, arg in kwargs.items()}
    except constants.NotConstant:  # What the call has made is a key that the cache cannot have, unless it is text.
        if any(type(x) is Text for x in _leaves(m, (*args, *kwargs.values()))):
            return _call_with_text(m, function, args, kwargs)
        return calls.call(m, function.__wrapped__, args, kwargs)
    if function.cache_parameters()["maxsize"] == 0:
        return calls.call(m, function.__wrapped__, args, kwargs)
    table, key = _entry(function, given, named)
    try:
        is_hit = key in table
    except TypeError as error:
        m.throw(TypeError, *error.args)
    name, bound = calls.name_of(function), _in_present_modes(m, functools.partial(function, *given, **named))
    label = f"{name}({', '.join(map(reprlib.repr, (*given, *named.values())))})"
    is_certain = len(m.scopes) == 1
    is_first = is_certain and not m.boundary.writes and not any(_shows_outside(node) for node in m.region.walk())
    if m.plan.on_trial and not is_hit:
        if function in m.plan.on_trial:
            raise Refusal(f"`{name}` calls itself")
        return calls.call(m, function.__wrapped__, args, kwargs)
    if _is_discarded(m) and not (is_hit or is_first or m.plan.portable):
        return _fill_unless_cached(m, function, m.outside.call(_is_cached, table, key, label=label), given, named)
    if not (is_first or (is_certain and m.plan.portable)):
        if is_certain and not is_hit:
            raise ResultUnknown(name)
        entry, predicate = m.outside.guards.constant(table).entry(key), Predicate.IS_NOT if is_hit else Predicate.IS
        m.outside.guards.add(entry, predicate, MISSING, label, "has entered or left its cache", at_entry=True)
        if not is_hit:
            return _miss(m, function, key, given, named)
    try:
        result = bound()
    except Exception as error:
        m.outside.guard(m.outside.call(raised_by, bound, label=label), Predicate.IS, type(error))
        m.throw(type(error), *error.args)
    m.cached[id(result)] = result
    return m.outside.adopt(result, m.outside.call(bound, label=label))


def _in_present_modes(m: Machine, call: Callable[[], Any]) -> Callable[[], Any]:
    """The guards run in the modes of the caller."""
    modes, grad = Modes.now(m, with_weights=False), m.decide(m.heap.read(m.ambient, "grad"))
    usual = intrinsics.get_autocast(), None, torch.is_grad_enabled()
    if (modes.autocast, modes.inference, grad) == usual and not modes.attention:
        return call

    def in_modes() -> Any:
        with modes.entered(), torch.set_grad_enabled(grad):
            return call()

    return in_modes


def _call_with_text(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Only a run can tell if the cache has the key, so Python is asked, unless the call gives the same either way."""
    start, is_discarded = m.checkpoint(), _is_discarded(m)
    if not is_discarded:
        outcome = m.run(lambda: calls.call(m, function.__wrapped__, args, kwargs))
        nodes = (node for top in start.scopes[-1][0].nodes[start.nodes :] for node in top.walk())
        if not (m.heap.changes(start.heap) or any(map(_shows_outside, nodes))):
            return m.resume(outcome)
        m.restore(start)
    return calls.call(m, prelude.fill if is_discarded else prelude.ask, (marked_for(function), *args), kwargs)


def _is_discarded(m: Machine) -> bool:
    return m.discarded is not None and m.calling is m.discarded


def _is_cached(table: dict[Any, Any], key: Any) -> bool:
    """When a call begins. Midway the answer is always no, so that filling the cache counts as no change of an input."""
    return CALL.get() is None and key in table


def _fill_unless_cached(m: Machine, function: Any, source: Source, args: Any, kwargs: dict[str, Any]) -> None:
    """A call for its effect, such as a warning that is given once. One graph serves before and after."""
    if len(m.module.functions) > 1:  # A gradient, for one, may not call Python.
        m.plan.unfilled = calls.name_of(function)
    marked, is_cached = marked_for(function), m.outside.add_input(BOOL, source, False)
    m.fork(is_cached, lambda: None, lambda: calls.call(m, prelude.fill, (marked, *args), kwargs))


def _trial(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured | None:
    """A capture of the function alone, which shows what it does without running it."""
    from anabranch.capture.driver import capture_call

    try:
        plan = Plan(on_trial=(function,))
        return capture_call(functools.partial(function.__wrapped__, *args, **kwargs), (), {}, plan)
    except (CaptureError, ResultUnknown):
        return None


def _miss(m: Machine, function: Any, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = calls.name_of(function)
    trial = _trial(function, args, kwargs)
    nodes = list(trial.module.walk()) if trial else []
    is_pure = trial and not trial.state and not any(_shows_outside(node) for node in nodes)
    if m.plan.portable:
        if trial is None:
            raise Refusal(f"`{name}` cannot be captured, and its cache lacks this call", "call it once beforehand")
        if is_pure:
            return calls.call(m, function.__wrapped__, args, kwargs)
        memo = m.plan.memos.setdefault((function, key), types.SimpleNamespace(is_filled=False, value=None))
        return calls.call(m, prelude.once, (memo, function.__wrapped__, *args), kwargs)
    m.plan.unfilled = name
    marked = marked_for(function)
    if is_pure:
        value = calls.call(m, function.__wrapped__, args, kwargs)
        return m.each(calls.call(m, prelude.fill, (marked, *args), kwargs), lambda _: value)
    if trial is None or not all(map(_is_plain, p.walk(trial.signature.result))):
        raise ResultUnknown(name)
    example = p.build(trial.signature.result, [example_of(m, x) for x in trial.module.main.results])
    marked.note(Result([example]))
    return calls.call(m, prelude.ask, (marked, *args), kwargs)


def _is_plain(pattern: p.Pattern) -> bool:
    """Whether a copy of such a value is as good as the value."""
    if isinstance(pattern, p.Const):
        return constants.is_frozen(pattern.value)
    return isinstance(pattern, p.Leaf) or (isinstance(pattern, p.Object) and pattern.cls.base_class is tuple)
