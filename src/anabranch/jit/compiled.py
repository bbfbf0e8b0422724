"""`ab.jit`, and the function and the module that it returns."""

from __future__ import annotations

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from anabranch import settings
from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import replaces
from anabranch.capture.interpreter.heap import blank
from anabranch.execution.choice import check_backend
from anabranch.execution.entry import Callee
from anabranch.jit.arguments import is_intercepted
from anabranch.jit.dispatcher import Dispatcher
from anabranch.jit.methods import MethodDispatcher, RunsAsPython
from anabranch.torchlib import private
from anabranch.transforms import functorch  # noqa: F401


class _Compiled(Callee):
    __wrapped__: Any
    _dispatcher: Dispatcher

    @property
    def captures(self) -> int:
        """How many graphs have been made."""
        return self._dispatcher.captures

    @property
    def recaptures(self) -> list[str]:
        """Why each graph after the first was made."""
        return list(self._dispatcher.recaptures)


private.hide_from_dynamo(Callee.__call__)


@replaces(Callee.__call__)
def _inside_another(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(compiled, _Compiled):
        intrinsics.refuse("a `Program` is called inside code that is being captured")
    return compiled.__wrapped__(*args, **kwargs)


class CompiledFunction(_Compiled):
    __qualname__: str

    def __init__(self, function: Callable[..., Any], backend: str, fallback: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._dispatcher = Dispatcher(function, backend, fallback)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        dispatcher = self._dispatcher
        found: Any = getattr(self.__wrapped__, "__globals__", {})
        for name in getattr(self, "__qualname__", "").split("."):
            found = found.get(name) if isinstance(found, dict) else getattr(found, name, None)
        return (
            self.__qualname__
            if found is self
            else (CompiledFunction, (self.__wrapped__, dispatcher.backend, dispatcher.fallback))
        )


class CompiledMethod(_Compiled):
    """Stands for a function of a module's class, and is bound to the compiled module in its place."""

    def __init__(self, function: Callable[..., Any], dispatcher: Dispatcher) -> None:
        functools.update_wrapper(self, function, updated=())
        self._dispatcher = dispatcher

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if original(module) is self._dispatcher.target.__self__:
            try:
                if self.__name__ == "forward" and _is_only_forward(original(module), self.__wrapped__):
                    return module(*args, **kwargs)
                result = super().__call__(*args, **kwargs)
                return module if result is original(module) else result
            except RunsAsPython:
                pass
        return self.__wrapped__(module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> Any:
        return original, (self.__wrapped__,)


private.hide_from_dynamo(CompiledMethod.__call__)
replaces(CompiledMethod.__call__)(_inside_another)


def _is_only_forward(module: nn.Module, function: Any) -> bool:
    """Whether a call of the module is a call of this function and no more, so that one capture serves both."""
    is_forward = getattr(module.forward, "__func__", None) is function
    return is_forward and not is_intercepted(module)


class CompiledModule(_Compiled):
    """An instance of a subclass of the module's class, with the module's own attributes.

    Its methods are bound to it, so that where one runs as Python, the calls of `self` inside are compiled.
    """

    __wrapped__: nn.Module
    _methods: dict[Any, CompiledMethod]

    def __new__(cls, module: nn.Module, backend: str, fallback: bool) -> CompiledModule:
        made = blank(_subclass(type(module)))
        own = {"__wrapped__": module, "_dispatcher": Dispatcher(module, backend, fallback), "_methods": {}}
        for name, value in (own | {"__dict__": vars(module)}).items():
            object.__setattr__(made, name, value)
        return made

    def __init__(self, module: nn.Module, backend: str, fallback: bool) -> None:
        """The module is initialised already."""

    def __init_subclass__(cls) -> None:
        """The module's class, which may keep a registry, does not hear of the subclass."""

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        module = object.__getattribute__(self, "__wrapped__")
        if name == "__new__":  # For a replica, which is not compiled.
            return lambda cls, /, *args, **kwargs: module.__new__(type(module), *args, **kwargs)
        found = getattr(module, name)
        if type(found) is types.MethodType and found.__self__ is module:
            return types.MethodType(_stand_in(self, name, found), self)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __del__(self) -> None:
        """The module's own finaliser is not for this object."""

    @property
    def captures(self) -> int:
        return self._dispatcher.captures + sum(method.captures for method in list(self._methods.values()))

    @property
    def recaptures(self) -> list[str]:
        methods = list(self._methods.values())
        return [*self._dispatcher.recaptures, *(reason for method in methods for reason in method.recaptures)]

    @property
    def eager_methods(self) -> dict[str, str]:
        """The methods of which some call has run as Python, each with the latest reason."""
        found = [(method.__name__, method._dispatcher) for method in list(self._methods.values())]
        return {name: why for name, x in found if isinstance(x, MethodDispatcher) for why in x.declined.values()}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return CompiledModule, (self.__wrapped__, self._dispatcher.backend, self._dispatcher.fallback)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        return CompiledModule(
            copy.deepcopy(self.__wrapped__, memo), self._dispatcher.backend, self._dispatcher.fallback
        )

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"


_SLOTS = ("__wrapped__", "_dispatcher", "_methods")
_OWN = {*_SLOTS, "captures", "recaptures", "eager_methods", "__call__", "__setattr__", "__delattr__"}
_OWN |= {"__reduce_ex__", "__deepcopy__", "__repr__"}
_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


@replaces(CompiledModule.__getattribute__)
def _attribute_inside_another(compiled: CompiledModule, name: str) -> Any:
    if name in _SLOTS or name == "__call__":
        return object.__getattribute__(compiled, name)
    return getattr(object.__getattribute__(compiled, "__wrapped__"), name)


def _subclass(base: type) -> type:
    def plain_instance(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return base(*args, **kwargs)

    def fill(namespace: dict[str, Any]) -> None:
        namespace.update(__slots__=_SLOTS, __new__=plain_instance, __doc__=base.__doc__)
        namespace.update(__module__=base.__module__, __qualname__=base.__qualname__)

    if (found := _subclasses.get(base)) is None:
        found = _subclasses[base] = types.new_class(base.__name__, (CompiledModule, base), exec_body=fill)
    return found


def _stand_in(compiled: CompiledModule, name: str, method: types.MethodType) -> Any:
    """Private methods and those that every module has are left as they are."""
    function, own = method.__func__, compiled._dispatcher
    if name != "forward" and (name.startswith("_") or hasattr(nn.Module, name) or not inspect.isfunction(function)):
        return function
    if function not in compiled._methods:
        is_forward = name == "forward"
        dispatcher = (
            Dispatcher(method, own.backend, own.fallback) if is_forward else MethodDispatcher(method, own.backend)
        )
        compiled._methods.setdefault(function, CompiledMethod(function, dispatcher))
    return compiled._methods[function]


def original(target: Any) -> Any:
    """The target without a `jit` around it."""
    if isinstance(target, types.MethodType):
        function, owner = original(target.__func__), original(target.__self__)
        return target if function is target.__func__ and owner is target.__self__ else types.MethodType(function, owner)
    return target.__wrapped__ if isinstance(target, _Compiled) else target


def wrap(target: Any = None, *, backend: str, fallback: bool) -> Any:
    check_backend(backend)
    if target is None:
        return functools.partial(wrap, backend=backend, fallback=fallback)
    if isinstance(target, type) or not callable(target):
        raise TypeError(f"jit takes a function, a method or an instance of a module, not {target!r}")
    if settings.is_disabled():
        return target
    target = original(target)
    return (CompiledModule if isinstance(target, nn.Module) else CompiledFunction)(target, backend, fallback)
