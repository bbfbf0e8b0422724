"""Calls that are made at capture time: listed pure functions, on arguments that are known."""

from __future__ import annotations

import array
import collections.abc
import dataclasses
import decimal
import enum
import fractions
import functools
import inspect
import re
import types
import weakref
from collections.abc import Callable, ItemsView, Iterator, Sequence, ValuesView
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.arrays import dispatch as arrays
from anabranch.capture.arrays import foreign, held
from anabranch.capture.builtins import dicts, lists, reflection, registry, sets
from anabranch.capture.flow import iteration, pinning
from anabranch.capture.interpreter import authorship, calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    ITEMS,
    MISSING,
    Items,
    Method,
    OpenTuple,
    Text,
    class_of,
    is_stand_in,
    put_together,
    take_apart,
)
from anabranch.capture.pytorch import tensors
from anabranch.ir import Value
from anabranch.ir.interface import patterns
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_PLAIN = (int, float, bool, str, bytes, complex, type(None), range, type(...), type(NotImplemented))
_FROZEN = (
    *_PLAIN,
    *(frozenset, re.Pattern, re.Match, fractions.Fraction, decimal.Decimal, dataclasses.Field),
    *(
        inspect.Signature,
        inspect.Parameter,
        types.CodeType,
        types.MappingProxyType,
        types.GenericAlias,
        types.UnionType,
    ),
    *(torch.dtype, torch.device, torch.finfo, torch.iinfo, torch.layout, torch.memory_format, private.AttentionKernel),
    *(np.generic, np.dtype, np.ndarray, np.finfo, np.iinfo, *private.NAMESPACES),
)
_HOLDERS = (enum.Enum, types.MappingProxyType, dataclasses.Field, inspect.Parameter)  # They may hold what can change.
_PURE_MODULES = (
    *("math", "cmath", "fractions", "decimal", "statistics", "numpy"),
    *("re", "string", "textwrap", "keyword", "unicodedata", "json"),
    *("typing", "enum", "abc", "_abc", "platform", "packaging"),
)
# What in those modules, or among the methods of frozen classes, has an effect or reads one.
_IMPURE = re.compile(
    r"random|load$|save|dump$|file|fromregex|fromtxt|loadtxt|memmap|^set|^put|^place|copyto|fill|resize|^sort$|partition$"
    r"|^empty|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)__|^register|^cast$|^at$"
    r"|^errstate$|^__init__$|^__setstate__$"
)


class NotConstant(Exception):
    pass


def is_frozen(value: Any) -> bool:
    """Whether Python itself can be trusted with every operation on this value."""
    cls = type(value)
    if cls in _PLAIN:
        return True
    if isinstance(value, enum.Enum) or cls is Value:
        return False
    return isinstance(value, _FROZEN) or (
        cls.__module__.partition(".")[0] in ("typing", "packaging") and cls is not type
    )


def is_pure(function: Any) -> bool:
    cls = type(function)
    if id(function) in registry.INSPECTORS or cls is enum.EnumMeta:
        return True
    if not isinstance(function, type) and authorship.is_own(function.__func__ if cls is types.MethodType else function):
        return False
    if cls is np.ufunc or cls is np.vectorize:
        return cls is np.ufunc or id(function.pyfunc) in registry.PURE or is_pure(function.pyfunc)
    name = (
        getattr(function, "__name__", None)
        if cls is types.FunctionType or not cls.__dictoffset__ or cls is type
        else None
    )
    if cls.__module__ == "numpy":
        name = getattr(function, "__name__", None)
    if cls is not type and name in ("__enter__", "__exit__"):
        return False
    if not isinstance(name, str):
        return isinstance(function, type) and issubclass(function, _FROZEN)
    owner = getattr(function, "__self__", None)
    if cls is types.MethodType:
        return is_frozen(owner) and not (type(owner) is inspect.Signature and "bind" in name)  # That holds any values.
    module = getattr(function, "__module__", None) or ""
    if owner is not None and not isinstance(owner, types.ModuleType):
        home: Any = owner if isinstance(owner, type) else type(owner)
    else:
        home = function if isinstance(function, type) else getattr(function, "__objclass__", None)
    if home is not None and issubclass(home, _FROZEN) and not issubclass(home, private.NAMESPACES):
        return not issubclass(home, (np.ndarray, np.void)) or not _IMPURE.search(name)
    if (
        module.partition(".")[0] not in _PURE_MODULES
        or ".random" in module
        or (home is not None and home is not function)
    ):
        return False
    return not _IMPURE.search(name) or (module.startswith("numpy") and name in ("sort", "partition", "argpartition"))


def is_known_by_identity(function: Any) -> bool:
    """Whether capture treats a call of this as a whole, and does not read the code and the attributes that make it."""
    if not callable(function) or isinstance(function, (types.MethodType, functools.partial, weakref.ref)):
        return False
    if type(function) is not types.FunctionType and type(type(function).__call__) is not types.FunctionType:
        return True
    is_listed = any(id(function) in table for table in (registry.PURE, registry.BUILTINS, registry.SUBSTITUTES))
    return is_listed or is_pure(function) or torchlib.is_operator(function) or bool(torchlib.substitute(function))


def _changeable_in(value: Any, depth: int = 3) -> Iterator[Any]:
    if type(value) in (list, set, dict, np.ndarray):
        yield value
    if depth and isinstance(value, (tuple, list, dict, ValuesView, ItemsView, Iterator)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _changeable_in(part, depth - 1)


def _may_hold(value: Any) -> bool:
    if isinstance(value, _HOLDERS) or (is_frozen(value) and authorship.is_own(type(value))):
        return True
    return type(value) is np.ndarray and value.dtype.hasobject


def _is_one_of_few(text: Text) -> bool:
    """Whether a string that is made at run time has few enough forms for a path each."""
    fixed = (part.value for part in patterns.walk(text.label) if isinstance(part, patterns.Const))
    varying = (part for part in text.parts if type(part) not in _PLAIN)
    has_few = all(type(part) is Value and part.is_scalar and pinning.has_few_values(part) for part in varying)
    return has_few and all(map(is_frozen, fixed))


class _Converter:
    """Between interpreter values and the real objects that a pure function takes and gives.

    `real` lets no stand-in through, so whatever such a function raises, it would raise in the eager program too.
    """

    def __init__(self, m: Machine, insist: bool, objects: bool, function: Any = None) -> None:
        self.m, self.insist, self.objects, self.function = m, insist, objects, function
        self.originals: dict[int, tuple[Any, Any]] = {}
        self.copies: dict[int, Any] = {}  # The reverse, so that a container with two names stays one.
        self.kept: dict[int, Any] = {}  # The objects in a result that were there before the call.

    def find_kept(self, holders: Sequence[Any], again: Callable[[], Any]) -> None:
        """What an enum, a field or their like only hands on is the same object the second time."""
        if any(map(_may_hold, holders)):
            self.kept = {id(x): x for x in _changeable_in(again())}

    def real(self, value: Any) -> Any:
        m = self.m
        if type(value) in _PLAIN:
            return value
        value = m.concrete(value) if self.insist else m.refine(value)
        if isinstance(value, Value):
            if value.is_scalar and (self.insist or value.constant is not None):
                return m.pin(value)
            raise NotConstant
        if type(value) is Method and self.objects:
            function, owner = (m.concrete(part) if self.insist else part for part in value.parts)
            m.outside.identify(function)
            return types.MethodType(self.real(function), self.real(owner) if is_stand_in(owner) else owner)
        if self.insist and type(value) is Text and _is_one_of_few(value):
            return patterns.build(value.label, list(map(self.real, value.parts)))
        if self.insist and type(value) is OpenTuple:
            return self.real(lists.static_items(m, value))
        if self.insist and iteration.is_iterator(value):
            return iter(self.real(iteration.as_tuple(m, value)))
        if is_stand_in(value) or self._has_interpreted_methods(value):
            raise NotConstant
        if split := take_apart(value):
            made = put_together(split[0], map(self.real, split[1]))
            return torch.Size(made) if type(made) is torchlib.Size else made
        if type(value) in (list, set, dict, collections.OrderedDict):
            if id(value) in self.copies:
                return self.copies[id(value)]
            made = self._container(value)
            made = sets.as_played(m, value, made) if type(value) is set else made
            self.originals[id(made)], self.copies[id(value)] = (made, value), made
            return made
        if is_frozen(value) or isinstance(value, (type, enum.Enum)) or is_pure(value):
            return value
        if not self.objects or m.heap.is_fresh(value):
            raise NotConstant
        m.outside.identify(value)
        return value

    def _has_interpreted_methods(self, value: Any) -> bool:
        """Whether this is a class that the program defined, or an instance of one. Python could not call into it."""
        if isinstance(value, type) and self.objects:
            return False
        classes = (value if isinstance(value, type) else type(value)).__mro__
        return any(is_stand_in(x) for cls in classes if self.m.heap.is_fresh(cls) for x in vars(cls).values())

    def _container(self, value: Any) -> Any:
        m = self.m
        if isinstance(value, dict):
            if not self.insist:
                raise NotConstant
            return type(value)((self.real(key), self.real(item)) for key, item in dicts.entries(m, value).items())
        items: Any = lists.static_items(m, value) if self.insist else m.refine(m.heap.read(value, ITEMS))
        if not self.insist and type(items) is not Items:
            raise NotConstant
        return type(value)(map(self.real, items if self.insist else items.parts))

    def _is_new(self, value: Any) -> bool:
        """Whether eager would make this changeable object again at each call."""
        outside = self.m.outside
        if not isinstance(value, np.ndarray):
            return type(value) is self.function and not (is_frozen(value) or isinstance(value, (type, enum.Enum)))
        given = (x for x in outside.constant_arrays if id(x) not in outside.computed)
        return not any(np.may_share_memory(value, x) for x in given)

    def adopt(self, value: Any) -> Any:
        m, cls = self.m, type(value)
        if cls in _PLAIN:
            return value
        if id(value) in self.originals:
            return self.originals[id(value)][1]
        if id(value) in self.kept and not m.heap.is_fresh(value):
            return m.outside.adopt(value, m.outside.constant(value, cls.__name__))
        if isinstance(value, tuple):
            return put_together(class_of(value), map(self.adopt, value))
        if cls in (list, set):
            return (lists.new if cls is list else sets.new)(m, list(map(self.adopt, value)))
        if cls in (dict, collections.OrderedDict):
            made = dicts.new(m, {key: self.adopt(item) for key, item in value.items()})
            return made if cls is dict else calls.call(m, cls, (made,))
        if held.is_needed(m, value):
            return held.of_constant(m, value)
        if self._is_new(value):
            m.outside.computed[id(value)] = value
        if isinstance(value, np.ndarray) and m.plan.numpy.holds_all_arrays:
            m.outside.constant_arrays.append(value)
        if isinstance(value, torch.Tensor):
            return tensors.outside_tensor(m, value)
        if isinstance(value, collections.abc.Iterator):
            return iteration.iterator(m, tuple(map(self.adopt, value)))
        if isinstance(value, (collections.abc.MappingView, array.array)):
            return tuple(map(self.adopt, value))  # type: ignore[arg-type]
        return value


def real(m: Machine, value: Any, insist: bool = False, objects: bool = False) -> Any:
    """The real object for a value that is known. With `insist`, inside an operation, run-time numbers are pinned.

    With `objects`, any outside object counts as known.
    """
    return _Converter(m, insist, objects).real(value)


def known(m: Machine, value: Any, what: str) -> Any:
    try:
        return real(m, value, True)
    except NotConstant:
        raise Refusal(f"{what} must be known at capture time", "use a constant here") from None


def adopt(m: Machine, value: Any) -> Any:
    return _Converter(m, False, False).adopt(value)


def attribute(m: Machine, owner: Any, name: str) -> Any:
    """Of a frozen value."""
    converter = _Converter(m, False, False)
    converter.find_kept([owner], lambda: getattr(owner, name, None))
    return converter.adopt(getattr(owner, name, MISSING))


def compute(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any], insist: bool = False) -> Any:
    """The result, or MISSING if an argument is not known and `insist` is false."""
    if insist and arrays.takes(m, function, args):
        found = compute(m, function, args, kwargs)
        return arrays.call(m, function, args, kwargs) if found is MISSING else found
    converter = _Converter(m, insist, id(function) in registry.INSPECTORS, function)
    try:
        given, named = [converter.real(arg) for arg in args], {key: converter.real(arg) for key, arg in kwargs.items()}
    except NotConstant:
        if not insist:
            return MISSING
        name = getattr(function, "__qualname__", getattr(function, "__name__", "this function"))
        raise Refusal(
            f"`{name}` can only be computed at capture time, and an argument is known only at run time"
        ) from None
    if (place := arrays.output_place(function, given, named)) is not None:
        held.writable(m, named[place] if place == "out" else given[place])
    if m.outside.meets_numpy and foreign.writes_to_an_array(function, given, named):
        held.writable(m, None)
    try:
        result = function(*given, **named)
        if isinstance(result, collections.abc.Iterator):
            result = iter(tuple(result))
        if type(result) not in _PLAIN:
            converter.find_kept([*given[:1], getattr(function, "__self__", None)], lambda: function(*given, **named))
    except (MemoryError, RecursionError):
        raise Refusal("a value is too large to be computed at capture time") from None
    except Exception as error:
        m.throw(type(error), *error.args)
    reflection.guard_answer(m, function, given, named, result)
    return converter.adopt(result)
