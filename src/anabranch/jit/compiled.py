"""`ab.jit`, and the function and the module that it returns."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from anabranch import settings
from anabranch.capture.models.registry import replaces
from anabranch.execution.choice import check_backend
from anabranch.jit import transforms  # noqa: F401
from anabranch.jit.dispatcher import Dispatcher
from anabranch.torchlib import private


class _Compiled:
    __wrapped__: Any
    _dispatcher: Dispatcher

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._dispatcher
        entry = dispatcher.newest
        # The commonest call takes as few Python frames as it can: each costs a fifth of a tiny eager operation.
        if entry is not None and not kwargs and type(found := entry.enter(args, kwargs)) is tuple:
            if entry.attempt is not None and (row := entry.attempt(found[0])) is not None:
                return row[0] if entry.gives_first else entry.build(row, found[1])
            return entry(found[0], found[1], args, kwargs)
        return dispatcher.call(args, kwargs)

    @property
    def captures(self) -> int:
        """How many graphs have been made."""
        return self._dispatcher.captures

    @property
    def recaptures(self) -> list[str]:
        """Why each graph after the first was made."""
        return list(self._dispatcher.recaptures)


private.hide_from_dynamo(_Compiled.__call__)


@replaces(_Compiled.__call__)
def _inside_another(compiled: _Compiled, /, *args: Any, **kwargs: Any) -> Any:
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


class CompiledModule(_Compiled, nn.Module):
    """Shares the parameters, buffers, children and hooks of the module that it wraps; attributes pass through."""

    __wrapped__: nn.Module

    def __init__(self, module: nn.Module, backend: str, fallback: bool) -> None:
        # `nn.Module.__init__` is not called: every table that it would make is found on the wrapped module.
        vars(self).update(__wrapped__=module, _dispatcher=Dispatcher(module, backend, fallback))

    forward = _Compiled.__call__

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def train(self, mode: bool = True) -> CompiledModule:
        self.__wrapped__.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.load_state_dict(*args, **kwargs)

    def __reduce__(self) -> Any:
        return CompiledModule, (self.__wrapped__, self._dispatcher.backend, self._dispatcher.fallback)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        return CompiledModule(
            copy.deepcopy(self.__wrapped__, memo), self._dispatcher.backend, self._dispatcher.fallback
        )

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"


def original(target: Any) -> Any:
    """The target without a `jit` around it."""
    if isinstance(target, types.MethodType) and isinstance(target.__func__, CompiledFunction):
        return types.MethodType(target.__func__.__wrapped__, target.__self__)
    return target.__wrapped__ if isinstance(target, (CompiledFunction, CompiledModule)) else target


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
