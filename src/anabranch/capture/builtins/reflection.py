"""Guards for answers that Python gives at capture time, and that depend on more than the arguments' values."""

from __future__ import annotations

import abc
import decimal
import enum
import functools
import inspect
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.capture.builtins import registry
from anabranch.capture.interpreter import authorship
from anabranch.guards import Predicate
from anabranch.ir.interface.slots import read_slot

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_READERS_OF_FUNCTIONS = (inspect.signature, inspect.getfullargspec, inspect.unwrap)
_SIGNATURE_SLOTS = ("__code__", "__defaults__", "__signature__", "__wrapped__")


def guard_subclass(m: Machine, cls: Any, classes: Any) -> None:
    """A class can get other bases, and an abstract one can register it."""
    if not isinstance(cls, type) or m.heap.is_fresh(cls):
        return
    m.outside.guard_bases(cls)
    for base in classes if isinstance(classes, tuple) else (classes,):
        if isinstance(base, abc.ABCMeta) and not m.heap.is_fresh(base) and not issubclass(cls, base):
            m.outside.answer(issubclass, cls, base)


def _decimal_settings() -> tuple[Any, ...]:
    context = decimal.getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax


def _calls_back(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether code of the program may have had a say, as in `"%s" % member` or `json.dumps(x, cls=Encoder)`."""
    if id(function) in registry.INSPECTORS or isinstance(function, enum.EnumMeta):
        return False
    given = [part for arg in args for part in (arg if type(arg) in (tuple, list) else [arg])]
    return any(map(authorship.has_special_methods, given)) or any(map(authorship.is_own, kwargs.values()))


def guard_answer(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    """After a pure function has been called on real objects."""
    if type(result) in (str, int, float, bool) and result == result and _calls_back(function, args, kwargs):
        m.outside.answer(functools.partial(function, **kwargs) if kwargs else function, *args)
    if type(result) is str and any(isinstance(x, np.ndarray) for x in (*args, getattr(function, "__self__", None))):
        m.outside.answer(np.get_printoptions)
    if type(result) is decimal.Decimal:
        m.outside.answer(_decimal_settings)
    elif not args or m.heap.is_fresh(first := args[0]):
        return
    elif function is issubclass:
        guard_subclass(m, *args)
    elif function is dir or function is type.__subclasses__ or function is type.mro:
        m.outside.answer(function, first)
    elif isinstance(function, enum.EnumMeta) and isinstance(result, function) and result.value != first:
        m.outside.answer(function, first)  # It came from `_missing_`.
    elif any(function is reader for reader in _READERS_OF_FUNCTIONS):
        inner = first.__func__ if type(first) is types.MethodType else first
        for name in _SIGNATURE_SLOTS if type(inner) is types.FunctionType else ():
            m.heap.read(inner, name)
            m.outside.guard(m.outside.slot_source(inner, name), Predicate.IS, read_slot(inner, name))
