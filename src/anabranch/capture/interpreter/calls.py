"""Calls: which callables are builtins, which are computed at once, which go to torchlib, and which are interpreted."""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from anabranch import torchlib
from anabranch.capture.builtins import bars, caches, numbers, registry, tables
from anabranch.capture.flow import dropping, generators, recursion
from anabranch.capture.flow.paths import normal
from anabranch.capture.interpreter import attributes, authorship, constants, definitions, statements
from anabranch.capture.interpreter.heap import blank
from anabranch.capture.interpreter.signals import ForeignCall, Refusal
from anabranch.capture.interpreter.values import (
    CONTENTS,
    ITEMS,
    MISSING,
    ORDER,
    Choice,
    Closure,
    Frame,
    Items,
    Method,
    Order,
    Status,
    Unknown,
    class_of,
    options_of,
)
from anabranch.capture.pytorch import ambient, scripts, tensors
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def call(m: Machine, function: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None) -> Any:
    kwargs, cls = kwargs or {}, type(function)
    if cls is Method:
        return m.each(function.parts[1], lambda owner: call(m, function.parts[0], (owner, *args), kwargs))
    if args and type(args[0]) is Choice and cls in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return m.each(args[0], lambda owner: call(m, function, (owner, *args[1:]), kwargs))
    if cls is Choice:
        return m.each(function, lambda option: call(m, option, args, kwargs))
    if cls is Closure:
        return recursion.invoke(m, function, args, kwargs)
    if cls is Unknown:
        m.lacks(function)
    if (other := torchlib.substitute(function)) and not any(a.function is other for a in m.activations):
        return call(m, other, args, kwargs)
    if cls is caches.CACHED:
        return m.operation(lambda: caches.call(m, function, args, kwargs))
    if (id(function) in registry.PURE or constants.is_pure(function)) and not _may_call_back(function, args):
        found = constants.compute(m, function, args, kwargs)
        if found is not MISSING:
            return found
    if (model := registry.BUILTINS.get(id(function))) and _accepts(model, len(args) + 1, tuple(kwargs)):
        found = m.operation(lambda: model(m, *args, **kwargs))
        if not any(option is registry.DECLINED for _, option in options_of(found)):
            return found
        return m.each(found, lambda x: _call_unmodelled(m, function, args, kwargs) if x is registry.DECLINED else x)
    return _call_unmodelled(m, function, args, kwargs)


def _may_call_back(function: Any, args: Sequence[Any]) -> bool:
    """Then the model of the function goes first, and interprets the special method."""
    return id(function) in registry.BUILTINS and bool(args) and authorship.has_special_methods(args[0])


def _call_unmodelled(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (other := registry.SUBSTITUTES.get(id(function))) and _accepts(other, len(args), tuple(kwargs)):
        return recursion.invoke(m, other, args, kwargs)
    if stand_in := bars.stand_in(m, function) or scripts.stand_in(m, function):
        return stand_in(*args, **kwargs)
    if torchlib.defines(function):
        return tensors.dispatch(m, function, args, kwargs)
    if isinstance(function, enum.EnumMeta) and len(args) == 1:
        return m.operation(lambda: numbers.enum_member(m, function, args[0]))
    if id(function) in registry.PURE or constants.is_pure(function):
        return m.operation(lambda: constants.compute(m, function, args, kwargs, insist=True))
    is_covered = other or id(function) in registry.BUILTINS
    if is_covered and not isinstance(function, (type, types.FunctionType)) and not torchlib.is_operator(function):
        raise Refusal(f"`{name_of(function)}` is not supported with these arguments")
    if type(function) is types.FunctionType and (maker := registry.MAKERS.get(id(function.__code__))):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        named = {
            name: m.heap.read(cells[name], CONTENTS) for name in inspect.signature(maker).parameters if name in cells
        }
        return call(m, call(m, maker, (), named), args, kwargs)
    if type(function) is types.FunctionType:
        return recursion.invoke(m, private.without_tracking(function), args, kwargs)
    if isinstance(function, type):
        return _instantiate(m, function, args, kwargs)
    if private.is_setting(function):
        return m.operation(lambda: ambient.setting(m, function, *args))
    if torchlib.is_operator(function):
        return tensors.dispatch(m, function, args, kwargs)
    return _call_object(m, function, args, kwargs)


@functools.cache
def _accepts(stand_in: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    """Whether a builtin or a substitute has these parameters. If not, the function that it stands for still may."""
    try:
        inspect.signature(stand_in).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _call_object(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(function, types.MethodType):
        return call(m, function.__func__, (function.__self__, *args), kwargs)
    if isinstance(function, (types.BuiltinMethodType, types.MethodWrapperType)):
        unbound = getattr(type(function.__self__), function.__name__, None)
        if isinstance(function.__self__, type) and unbound is None:  # A class method, such as `Function.apply`.
            unbound = inspect.getattr_static(function.__self__, function.__name__, None)
        if id(unbound) in registry.BUILTINS or id(unbound) in registry.SUBSTITUTES:
            return call(m, unbound, (function.__self__, *args), kwargs)
    method = attributes.lookup(m, class_of(function), "__call__")
    if method is MISSING:
        m.throw(TypeError, f"'{class_of(function).__name__}' object is not callable")
    if isinstance(method, types.WrapperDescriptorType) and id(method) not in registry.BUILTINS | registry.SUBSTITUTES:
        raise ForeignCall(f"`{name_of(function)}` is not Python code, and is not known to be free of effects")
    return call(m, attributes.bind(m, method, function, class_of(function)), args, kwargs)


def name_of(function: Any) -> str:
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", type(function).__name__)
    return f"{module}.{name}" if module and module != "builtins" else name


def _instantiate(m: Machine, cls: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    maker = attributes.lookup(m, type(cls), "__call__")
    if maker is not type.__dict__["__call__"]:
        return call(m, attributes.bind(m, maker, cls, type(cls)), args, kwargs)
    return construct(m, cls, *args, **kwargs)


def construct(m: Machine, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`type.__call__`."""
    new = attributes.lookup(m, cls, "__new__")
    if isinstance(new, (staticmethod, Closure)) or id(new) in registry.BUILTINS:
        made = call(m, attributes.bind(m, new, MISSING, cls), (cls, *args), kwargs)
    else:
        made = allocate(m, cls, *args)

    def initialise(made: Any) -> Any:
        initialiser = attributes.lookup(m, cls, "__init__")
        if issubclass(class_of(made), cls) and initialiser is not object.__init__:
            call(m, initialiser, (made, *args), kwargs)
        elif new is object.__new__ and (args or kwargs):
            m.throw(TypeError, f"{cls.__name__}() takes no arguments")
        return made

    return m.each(made, initialise)


def allocate(m: Machine, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(cls, "__abstractmethods__", None):
        m.throw(TypeError, f"Can't instantiate abstract class {cls.__name__}")
    if hasattr(cls, "__del__"):
        raise Refusal(f"objects of class `{cls.__name__}` have a finaliser, which a graph would never run")
    if cls is OSError and len(args) > 1:  # The number of the error picks a subclass.
        cls = type(OSError(constants.known(m, args[0], "the number of an `OSError`"), ""))
    made = m.heap.add(blank(cls))
    if issubclass(cls, BaseException):
        m.heap.write(made, "args", args)
    elif issubclass(cls, (list, set, collections.deque)):
        m.heap.write(made, ITEMS, Items())
    elif issubclass(cls, dict):
        m.heap.write(made, ORDER, Order(()))
    if issubclass(cls, (dict, set)):
        tables.begin(m, made)
    m.pools.allocated(made)
    return made


def _returned(status: Status) -> Status:
    return normal(status.parts[0]) if status.label == "return" else status


def interpret(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a Python function's body in line."""
    before = m.heap.now()
    frame = definitions.new_frame(m, function, args, kwargs)
    m.temporaries = set()
    if frame.code.is_generator:
        return generators.start(m, frame)
    result = m.resume(definitions.within(m, frame, functools.partial(_body, m, frame)))
    if dropping.any_wait(m):
        dropping.release(m, before, [frame], dropping.held(m, before, result))
    return result


def _body(m: Machine, frame: Frame) -> Any:
    return m.run(lambda: statements.block(m, frame.code.node.body), 0, _returned)


def method(m: Machine, owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return call(m, attributes.get(m, owner, name), args, kwargs)
