"""The common paths through `nn.Module`, with fewer guards than interpreting them would take."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from anabranch.capture import prelude
from anabranch.capture.builtins import dicts, lists, numbers
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.flow import iteration
from anabranch.capture.interpreter import attributes, calls, keywords, operators, variables
from anabranch.capture.interpreter.values import MISSING, Method, View
from anabranch.guards import Predicate
from anabranch.ir import Value
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def _has_hooks(m: Machine, module: nn.Module) -> bool:
    outside, shared = m.outside, [private.MODULE_GLOBALS[f"_global{name}"] for name in private.HOOK_TABLES]
    if any(table or id(table) in m.key_order for table in shared):
        return True
    for table in shared:
        outside.guard(outside.constant(table, "the global hooks of modules"), Predicate.EMPTY)
    touched = any(name in m.heap.fields.get(id(module), ()) for name in private.HOOK_TABLES)
    if touched or any(vars(module)[name] for name in private.HOOK_TABLES):
        return any(m.decide(operators.truth(m, m.heap.read(module, name))) for name in private.HOOK_TABLES)
    space = outside.namespace(module)
    for name in private.HOOK_TABLES:
        if m.plan.tracks_gradients or "backward" not in name:
            outside.guard(space.step(space.path.entry(name)), Predicate.EMPTY, problem="has a new hook")
    return False


@builtin(private.MODULE_CALL)
def _call(m: Machine, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    body = attributes.get(m, module, private.MODULE_CALL_BODY.__name__)
    if type(body) is Method and body.parts[0] is private.MODULE_CALL_BODY and body.parts[1] is module:
        return _call_body(m, module, *args, **kwargs)
    return keywords.call(m, body, args, kwargs)


@builtin(private.MODULE_CALL_BODY)
def _call_body(m: Machine, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _has_hooks(m, module):
        return DECLINED
    return keywords.call(m, attributes.get(m, module, "forward"), args, kwargs)


@builtin(nn.Module.__getattr__)
def _getattr(m: Machine, module: nn.Module, name: str) -> Any:
    # A name is in one table only, so the table that has it now is the only one to guard.
    tables = [table for table in private.MODULE_TABLES if name in vars(module).get(table, ())] or private.MODULE_TABLES
    return _search(m, module, name, tables)


def _search(m: Machine, module: nn.Module, name: str, tables: Sequence[str]) -> Any:
    if not tables:
        return attributes.absent(m, module, name)
    table = m.concrete(m.heap.read(module, tables[0]))
    found = MISSING if table is MISSING else dicts.fetch(m, table, name)
    return variables.present(m, found, lambda: _search(m, module, name, tables[1:]))


@builtin(nn.ModuleList.__getitem__, nn.Sequential.__getitem__)
def _child(m: Machine, module: nn.Module, key: Any) -> Any:
    key = m.concrete(key)
    if not isinstance(key, (int, Value)):
        return DECLINED
    children = m.concrete(
        iteration.as_tuple(m, View(attributes.get(m, module, private.MODULE_TABLES[2]), label="values"))
    )
    return lists.pick(m, children, numbers.index(m, key), "module")


@builtin(nn.ParameterList.__getitem__)
def _parameter(m: Machine, module: nn.Module, key: Any) -> Any:
    key = m.concrete(key)
    return (
        lists.pick(m, m.concrete(iteration.as_tuple(m, module)), numbers.index(m, key))
        if isinstance(key, Value)
        else DECLINED
    )


@builtin(weakref.ref)
def _reference_to_weight(m: Machine, weight: Any) -> Any:
    """A recurrent layer only asks whether these are still its weights, so it does no harm that they stay alive."""
    is_recurrent = m.frame.globals.get("__name__") == nn.RNNBase.__module__
    return calls.call(m, prelude.pytorch.Reference, (weight,)) if is_recurrent else DECLINED
