"""Keyword arguments that only some paths pass, as after `if mask is not None: inputs["mask"] = mask`.

Making the call once for each set of keywords would put a whole model in the graph twice. Instead such a keyword has a
value that is MISSING on the other paths, and Python functions bind it so. All of them in one call share one condition.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from anabranch import torchlib
from anabranch.capture.builtins import dicts, registry
from anabranch.capture.interpreter import attributes, calls, constants
from anabranch.capture.interpreter.values import MISSING, ORDER, Choice, Closure, Method, Order, choose
from anabranch.ir import ops
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

Keywords = dict[str, Any]


def _absence(value: Any) -> Any:
    """The condition under which a keyword is not passed, or None if it always is."""
    if type(value) is not Choice:
        return None
    return next((when for when, option in value.options if option is MISSING), None)


def _condition(keywords: Keywords) -> Any:
    return next((when for value in keywords.values() if (when := _absence(value)) is not None), None)


def _certain(keywords: Keywords) -> Keywords:
    return {name: value for name, value in keywords.items() if _absence(value) is None}


def settle(m: Machine, keywords: Keywords, use: Callable[[Keywords], Any]) -> Any:
    """`use` of the keywords that are passed, on each path."""
    if (condition := _condition(keywords)) is None:
        return use(keywords)
    return m.fork(
        condition, lambda: use(_certain(keywords)), lambda: use({name: m.refine(x) for name, x in keywords.items()})
    )


def _with_optional_entries(m: Machine, mapping: Any) -> Keywords | None:
    """The entries of a dict that has some further keys under one condition."""
    orders = m.refine(m.heap.read(mapping, ORDER)) if type(mapping) is dict and m.heap.is_fresh(mapping) else None
    if type(orders) is not Choice or len(orders.options) != 2:
        return None
    fewer, more = sorted((order.keys for _, order in orders.options), key=len)
    found = {key: m.refine(dicts.fetch(m, mapping, key)) for key in more}
    conditions = {_absence(value) for value in found.values()} - {None}
    return found if len(conditions) == 1 and tuple(_certain(found)) == fewer else None


def spread(m: Machine, keywords: Keywords, mapping: Any, use: Callable[[Keywords], Any]) -> Any:
    """`use` of the keywords together with `**mapping`."""
    found = None if _condition(keywords) is not None else _with_optional_entries(m, m.refine(mapping))
    if found is not None:
        return join(m, keywords, found, use)
    return dicts.with_entries(m, mapping, lambda more: join(m, keywords, more, use))


def join(m: Machine, first: Keywords, second: Keywords, use: Callable[[Keywords], Any]) -> Any:
    for name in first.keys() & second.keys():
        if _absence(first[name]) is not None:
            return settle(m, first, lambda passed: join(m, passed, second, use))
        if _absence(second[name]) is not None:
            return settle(m, second, lambda passed: join(m, first, passed, use))
        m.throw(TypeError, f"got multiple values for keyword argument '{name}'")
    return use(first | second)


def as_dict(m: Machine, keywords: Keywords) -> Any:
    """What a `**kwargs` parameter receives."""
    made = dicts.new(m, keywords)
    if (condition := _condition(keywords)) is not None:
        fewer, more = Order(tuple(_certain(keywords))), Order(tuple(keywords))
        m.heap.fields[id(made)][ORDER] = choose([(condition, fewer), (ops.apply("not", condition), more)])
    return made


def _is_interpreted(m: Machine, function: Any) -> bool:
    if type(function) is Method:
        return _is_interpreted(m, function.parts[0])
    if isinstance(function, nn.Module):
        return _is_interpreted(m, attributes.lookup(m, type(function), "__call__"))
    if function is private.MODULE_CALL or function is private.MODULE_CALL_BODY:
        return True
    if type(function) is not types.FunctionType:
        return type(function) is Closure
    tables = registry.PURE, registry.BUILTINS, registry.SUBSTITUTES
    is_special = constants.is_pure(function) or torchlib.is_operator(function) or torchlib.substitute(function)
    return not is_special and not any(id(function) in table for table in tables)


def call(m: Machine, function: Any, args: Sequence[Any], keywords: Keywords) -> Any:
    if _condition(keywords) is None or _is_interpreted(m, function):
        return calls.call(m, function, args, keywords)
    return settle(m, keywords, lambda passed: calls.call(m, function, args, passed))
