"""Attribute access, by Python's rules for descriptors, instances and classes."""

from __future__ import annotations

import enum
import functools
import sys
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch.capture import prelude
from anabranch.capture.arrays import dispatch as arrays
from anabranch.capture.builtins import dicts, messages, registry
from anabranch.capture.flow import failures
from anabranch.capture.interpreter import authorship, calls, constants, variables
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    MISSING,
    Array,
    Attributes,
    Choice,
    Closure,
    Frame,
    Method,
    Range,
    Record,
    Super,
    Unknown,
    class_of,
    is_heap_type,
    is_stand_in,
    is_tensor,
)
from anabranch.capture.pytorch import tensors
from anabranch.ir import Value

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_METHODS = (
    types.FunctionType,
    Closure,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    type(functools.cache(len)),
    type(vars(torch.jit.ScriptFunction)["__call__"]),  # A method of a class that is written in C++.
)
_FOREIGN: Any = (threading.local, *weakref.ProxyTypes)  # Their attributes are not where they seem to be.
_KNOWN_METACLASSES = ("abc", "enum", "typing", "typing_extensions", "torch")
_NO_INSTANCE = MISSING


def lookup(m: Machine, cls: type, name: str, after: type | None = None) -> Any:
    """A class's attribute, unbound. With `after`, the search starts behind that base, as for `super`."""
    order = cls.__mro__
    if not m.heap.is_fresh(cls):
        m.outside.guard_bases(cls)
    for base in order if after is None else order[order.index(after) + 1 :]:
        if not is_heap_type(base):
            if name in base.__dict__:
                return base.__dict__[name]
        elif type(found := m.heap.read(base, name)) is Choice:  # The program sets it, so the class may not have it yet.
            return variables.present(m, found, functools.partial(lookup, m, cls, name, base))
        elif found is not MISSING:
            return found
    return MISSING


def _descriptor_method(m: Machine, value: Any, name: str) -> Any:
    cls = type(value)
    return MISSING if isinstance(value, (Value, Record, Choice)) or not hasattr(cls, name) else lookup(m, cls, name)


def bind(m: Machine, found: Any, instance: Any, cls: type) -> Any:
    """`found.__get__(instance, cls)`; the instance is MISSING for access through the class."""
    kind = type(found)
    if kind in _METHODS:
        return found if instance is _NO_INSTANCE else Method(found, instance)
    if kind is staticmethod or kind is classmethod:
        return found.__func__ if kind is staticmethod else Method(found.__func__, cls)
    if kind is types.ClassMethodDescriptorType and found in prelude.library.CLASS_METHODS:
        return Method(prelude.library.CLASS_METHODS[found], cls)
    if kind is types.ClassMethodDescriptorType and id(found) in registry.BUILTINS:
        return Method(found, cls)
    getter = _descriptor_method(m, found, "__get__")
    if getter is MISSING:
        return found
    is_python = isinstance(getter, (types.FunctionType, Closure)) or id(getter) in registry.SUBSTITUTES
    if is_python and kind is not functools.cached_property:
        return calls.call(m, getter, (found, None if instance is _NO_INSTANCE else instance, cls))
    if instance is _NO_INSTANCE or kind is types.ClassMethodDescriptorType:
        return found.__get__(None, cls)
    if isinstance(found, property):
        return calls.call(m, found.fget, (instance,))
    if kind is functools.cached_property:
        value = calls.call(m, found.func, (instance,))
        dicts.store(m, namespace(m, instance), found.attrname, value)
        return value
    if isinstance(instance, (tuple, slice, type)):
        return found.__get__(instance, cls)
    if kind in _SLOTS and (not is_stand_in(instance) or cls is torch.Generator):
        value = m.heap.read(instance, found.__name__)
        return _blank_slot(found, instance) if value is MISSING and m.heap.is_fresh(instance) else value
    if id(found) in registry.BUILTINS or id(found) in registry.SUBSTITUTES:  # A method that Cython has compiled.
        return Method(found, instance)
    raise Refusal(f"the attribute `{getattr(found, '__name__', found)}` of a `{cls.__name__}` is not Python code")


def _blank_slot(slot: Any, instance: Any) -> Any:
    try:
        return slot.__get__(instance)
    except (AttributeError, TypeError):
        return MISSING


def _is_built_in(method: Any, name: str) -> bool:
    """A class may put another built-in method in its place, as in `__setattr__ = dict.__setitem__`."""
    return type(method) is types.WrapperDescriptorType and method.__name__ == name


def _is_own_namespace(m: Machine, owner: Any) -> bool:
    """Whether the attributes of a dict are its entries, after `self.__dict__ = self`."""
    if not isinstance(owner, dict) or m.heap.is_fresh(owner) or not type(owner).__dictoffset__:
        return False
    return m.outside.is_own_namespace(owner)


def namespace(m: Machine, owner: Any) -> Any:
    """`vars(owner)`."""
    return owner if _is_own_namespace(m, owner) else Attributes(owner)


def is_written_in_python(m: Machine, owner: Any, name: str) -> bool:
    """Whether the class has such a method or property."""
    return is_heap_type(type(owner)) and type(lookup(m, type(owner), name)) in (types.FunctionType, property)


def _is_data_descriptor(found: Any) -> bool:
    return hasattr(type(found), "__set__")


def generic(m: Machine, owner: Any, name: str) -> Any:
    """`object.__getattribute__`, giving MISSING where that would raise at once."""
    cls = class_of(owner)
    if name in ("__class__", "__dict__"):
        return cls if name == "__class__" else namespace(m, owner) if cls.__dictoffset__ else MISSING
    found = lookup(m, cls, name)
    if found is MISSING and (cls, name) in m.lost_attributes:
        raise Refusal(f"the graph holds the items of a `{cls.__name__}` from an `ab.eager` function, but not `{name}`")
    if _is_data_descriptor(found) or not cls.__dictoffset__ or isinstance(owner, (Record, tuple)):
        return bind(m, found, owner, cls)
    return variables.present(m, dicts.fetch(m, namespace(m, owner), name), lambda: bind(m, found, owner, cls))


def _of_instance(m: Machine, owner: Any, name: str) -> Any:
    cls = class_of(owner)
    getter, fallback = lookup(m, cls, "__getattribute__"), lookup(m, cls, "__getattr__")
    overridden = not _is_built_in(getter, "__getattribute__")

    def first() -> Any:
        return calls.call(m, getter, (owner, name)) if overridden else generic(m, owner, name)

    if isinstance(owner, _FOREIGN) and lookup(m, cls, name) is MISSING:
        return m.outside.adopt(getattr(owner, name, MISSING), m.outside.source(owner).attribute(name))
    if fallback is MISSING:
        return first()
    runs_code = overridden or _is_data_descriptor(lookup(m, cls, name))
    found = failures.recover(m, first, AttributeError, lambda error: MISSING) if runs_code else first()
    return variables.present(m, found, lambda: calls.call(m, fallback, (owner, name)))


def of_metaclass(m: Machine, cls: Any, name: str) -> Any:
    """A special method that a program's own metaclass has, or MISSING. Capture knows those of Python and PyTorch."""
    found = lookup(m, type(cls), name) if isinstance(cls, type) else MISSING
    if type(found) is types.FunctionType and found.__module__.partition(".")[0] in _KNOWN_METACLASSES:
        return MISSING
    return found if isinstance(found, (types.FunctionType, Closure)) else MISSING


def _of_class(m: Machine, cls: type, name: str) -> Any:
    meta = lookup(m, type(cls), name)
    if name == "__dict__" and is_heap_type(cls):
        return Attributes(cls)
    if name in ("__name__", "__qualname__", "__mro__", "__bases__") and is_heap_type(cls) and not m.heap.is_fresh(cls):
        return m.outside.adopt(getattr(cls, name), m.outside.source(cls).attribute(name))
    if type(meta) in _SLOTS or isinstance(cls, enum.EnumMeta):
        return getattr(cls, name, MISSING)
    if not _is_data_descriptor(meta) and (found := lookup(m, cls, name)) is not MISSING:
        return bind(m, found, _NO_INSTANCE, cls)
    if meta is MISSING and (fallback := of_metaclass(m, cls, "__getattr__")) is not MISSING:
        return calls.call(m, fallback, (cls, name))
    return bind(m, meta, cls, type(cls))


def _of_module(m: Machine, module: types.ModuleType, name: str) -> Any:
    if module is sys and name in messages.STREAMS:
        return messages.STREAMS[name]
    scope = vars(module)
    m.outside.source(scope, module.__name__)
    if name in scope or name in m.key_order.get(id(scope), ()):
        return m.heap.read(scope, (name,))
    source = m.outside.constant(module, module.__name__).attribute(name)
    value = getattr(module, name, MISSING)
    return value if name in ("__dict__", "__class__") else m.outside.adopt(value, source)


def _of_closure(m: Machine, function: Closure, name: str) -> Any:
    if name == "__dict__":
        return Attributes(function)
    own = {
        "__name__": function.code.name,
        "__qualname__": function.code.name,
        "__module__": function.globals.get("__name__"),
    }
    default = own.get(name, None if name in ("__doc__", "__defaults__", "__kwdefaults__") else MISSING)
    if name in ("__call__", "__class__"):
        return function if name == "__call__" else types.FunctionType
    if default is MISSING and name in dir(types.FunctionType):
        raise Refusal(f"`{name}` of a function that the captured code defines is not available")
    return variables.present(m, m.heap.read(function, name), lambda: default)


def _of_super(m: Machine, proxy: Super, name: str) -> Any:
    after, owner = proxy.parts
    through_class = isinstance(owner, type) and issubclass(owner, after)
    cls = owner if through_class else class_of(owner)
    return bind(m, lookup(m, cls, name, after), _NO_INSTANCE if through_class else owner, cls)


def _attribute(m: Machine, owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is Choice:
        return m.each(owner, lambda option: get(m, option, name))
    if is_tensor(owner):
        return tensors.attribute(m, owner, name)
    if name == "flat" and class_of(owner) is np.ndarray:
        return calls.call(m, prelude.ndarrays.Flat, (owner,))
    if kind is Array:
        return m.operation(lambda: arrays.attribute(m, owner, name))
    if isinstance(owner, (int, float, str)) and is_written_in_python(m, owner, name):
        return bind(m, lookup(m, kind, name), owner, kind)
    if constants.is_frozen(owner) and authorship.defines(owner, name) and name not in getattr(owner, "__dict__", ()):
        if type(found := lookup(m, kind, name)) not in _SLOTS:
            return bind(m, found, owner, kind)
    if constants.is_frozen(owner) or (isinstance(owner, enum.Enum) and name in ("name", "value")):
        if kind is str and name in ("join", "format"):
            return Method(getattr(str, name), owner)
        return constants.attribute(m, owner, name)
    if isinstance(owner, types.ModuleType):
        return _of_module(m, owner, name)
    if isinstance(owner, type):
        return _of_class(m, owner, name)
    if kind is Super:
        return _of_super(m, owner, name)
    if kind is Closure:
        return _of_closure(m, owner, name)
    fields = ("__func__", "__self__") if kind is Method else ("start", "stop", "step")
    if kind in (Method, Range) and name in fields:
        return owner.parts[fields.index(name)]
    if kind is Method and name != "__class__":
        return _attribute(m, owner.parts[0], name)
    if kind is Unknown:
        m.lacks(owner)
    if kind is Frame or kind is Value:
        return generic(m, owner, name)
    if kind in (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType):
        return getattr(owner, name, MISSING)
    return _of_instance(m, owner, name)


def absent(m: Machine, owner: Any, name: str) -> Any:
    what = (
        f"module '{owner.__name__}'" if isinstance(owner, types.ModuleType) else f"'{class_of(owner).__name__}' object"
    )
    m.throw(AttributeError, f"{what} has no attribute '{name}'")


def get(m: Machine, owner: Any, name: str) -> Any:
    return variables.present(m, _attribute(m, owner, name), lambda: absent(m, owner, name))


def find(m: Machine, owner: Any, name: str) -> Any:
    """The attribute, which is MISSING on the paths where there is none."""
    return m.each(
        owner, lambda o: failures.recover(m, lambda: _attribute(m, o, name), AttributeError, lambda e: MISSING)
    )


def assign(m: Machine, owner: Any, name: str, value: Any) -> None:
    """Set an attribute or, to MISSING, delete it."""
    if type(owner) is Choice:
        return m.each(owner, lambda option: assign(m, option, name, value))
    if is_tensor(owner):
        return tensors.assign(m, owner, name, value)
    if class_of(owner) is np.ndarray:
        raise Refusal(f"`{name}` of a NumPy array is set", "make a new array, as with `reshape`")
    if isinstance(owner, types.ModuleType):
        m.outside.source(vars(owner), owner.__name__)
        return dicts.store(m, vars(owner), name, value)
    method = "__delattr__" if value is MISSING else "__setattr__"
    if isinstance(owner, (Closure, type)) and of_metaclass(m, owner, method) is MISSING:
        return m.heap.write(owner, name, value)
    setter = lookup(m, class_of(owner), method)
    if _is_built_in(setter, method):
        return generic_assign(m, owner, name, value)
    calls.call(m, setter, (owner, name) if value is MISSING else (owner, name, value))


def generic_assign(m: Machine, owner: Any, name: str, value: Any = MISSING) -> None:
    cls = class_of(owner)
    found, given = lookup(m, cls, name), (owner,) if value is MISSING else (owner, value)
    is_by_value = isinstance(owner, (tuple, Record)) or constants.is_frozen(owner)
    is_open = is_by_value and cls.__dictoffset__ and not _is_data_descriptor(found)
    if name in ("__class__", "__dict__") or isinstance(owner, _FOREIGN) or is_open:
        raise Refusal(f"`{name}` of a `{cls.__name__}` is set")
    if isinstance(found, property):
        if (function := found.fdel if value is MISSING else found.fset) is None:
            m.throw(AttributeError, f"property '{name}' of '{cls.__name__}' object has no setter")
        calls.call(m, function, given)
    elif is_by_value or isinstance(owner, Value):
        m.throw(AttributeError, f"cannot set the attribute '{name}' of a '{cls.__name__}' object")
    elif type(found) in _SLOTS:
        m.heap.write(owner, name, value)
    elif _is_data_descriptor(found):
        calls.call(m, lookup(m, type(found), "__delete__" if value is MISSING else "__set__"), (found, *given))
    elif not cls.__dictoffset__:
        absent(m, owner, name)
    else:
        if value is MISSING:
            variables.present(m, dicts.fetch(m, namespace(m, owner), name), lambda: absent(m, owner, name))
        dicts.store(m, namespace(m, owner), name, value)
